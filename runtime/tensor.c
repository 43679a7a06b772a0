#include "runtime/tensor.h"

#include <inttypes.h>
#include <stdio.h>

#include "runtime/plan.h"

static const int64_t MAX_ELEMENTS = INT64_C(1) << 53; // Lua's numbers count exactly up to here

tide_text tide_sizes_text(int rank, const int64_t *shape) {
  tide_text text = {"["};
  size_t used = 1;
  for (int axis = 0; axis < rank; axis++)
    used += (size_t)snprintf(text.chars + used, sizeof text.chars - used, "%s%" PRId64, axis ? "," : "", shape[axis]);
  text.chars[used] = ']';
  return text;
}

void tide_check_shape(int rank, const int64_t *shape) {
  if (rank > TIDE_MAX_RANK) tide_fail("a tensor has at most %d dimensions, not %d", TIDE_MAX_RANK, rank);
  int64_t count = 1;
  for (int axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0) tide_fail("shape %s has a negative size", tide_sizes_text(rank, shape).chars);
    if (shape[axis] > 0 && (__builtin_mul_overflow(count, shape[axis], &count) || count > MAX_ELEMENTS))
      tide_fail("shape %s is too large: a tensor has at most 2^53 elements", tide_sizes_text(rank, shape).chars);
  }
}

static void set_dense_shape(tide_tensor *x, int rank, const int64_t *shape) {
  x->rank = rank;
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; axis--) {
    x->shape[axis] = shape[axis];
    x->stride[axis] = stride;
    if (shape[axis] > 0) stride *= shape[axis];
  }
}

tide_tensor tide_empty(tide_device device, tide_dtype dtype, int rank, const int64_t *shape) {
  if ((unsigned)dtype >= TIDE_DTYPE_COUNT) tide_fail("%d is not the number of a dtype", (int)dtype);
  tide_check_shape(rank, shape);
  tide_tensor x = {.dtype = dtype, .device = device};
  set_dense_shape(&x, rank, shape);
  x.storage = tide_plan_storage(device, (size_t)(tide_count(&x) * tide_dtype_size(dtype)));
  x.data = x.storage->data;
  return x;
}

tide_tensor tide_empty_like(const tide_tensor *x, tide_dtype dtype) {
  return tide_empty(x->device, dtype, x->rank, x->shape);
}

int64_t tide_count(const tide_tensor *x) {
  int64_t count = 1;
  for (int axis = 0; axis < x->rank; axis++) count *= x->shape[axis];
  return count;
}

int64_t tide_span(const tide_tensor *x) {
  int64_t span = 1;
  for (int axis = 0; axis < x->rank; axis++) {
    if (x->shape[axis] == 0) return 0;
    span += (x->shape[axis] - 1) * x->stride[axis];
  }
  return span;
}

bool tide_is_contiguous(const tide_tensor *x) {
  int64_t stride = 1;
  for (int axis = x->rank - 1; axis >= 0; axis--) {
    if (x->shape[axis] != 1 && x->stride[axis] != stride) return tide_count(x) == 0;
    stride *= x->shape[axis];
  }
  return true;
}

bool tide_has_shape(const tide_tensor *x, int rank, const int64_t *shape) {
  if (x->rank != rank) return false;
  for (int axis = 0; axis < rank; axis++)
    if (x->shape[axis] != shape[axis]) return false;
  return true;
}

bool tide_repeats_elements(const tide_tensor *x) {
  for (int axis = 0; axis < x->rank; axis++)
    if (x->shape[axis] > 1 && x->stride[axis] == 0) return tide_count(x) > 0;
  return false;
}

bool tide_may_overlap(const tide_tensor *a, const tide_tensor *b) {
  return a->device == b->device && a->data < tide_element(b, tide_span(b)) && b->data < tide_element(a, tide_span(a));
}

bool tide_rows_aligned(const tide_tensor *x, int64_t bytes) {
  if ((uintptr_t)x->data % (uintptr_t)bytes) return false;
  for (int axis = 0; axis < x->rank; axis++) {
    if (x->shape[axis] <= 1) continue;
    if (axis == x->rank - 1 ? x->stride[axis] != 1 : x->stride[axis] * tide_dtype_size(x->dtype) % bytes) return false;
  }
  return true;
}

int64_t tide_position(const char *argument, int64_t position, int64_t count) {
  if (position == 0) tide_fail("%s is 0, but positions count from 1 (and from -1 at the end)", argument);
  if (position > count || position < -count)
    tide_fail("%s is %" PRId64 ", out of range: there %s only %" PRId64, argument, position, count == 1 ? "is" : "are",
              count);
  return position > 0 ? position - 1 : position + count;
}

int tide_axis(const tide_tensor *x, const char *argument, int64_t dim) {
  if (dim > x->rank || dim < -x->rank)
    tide_fail("%s is %" PRId64 ", but shape %s has %d dimension%s", argument, dim, TIDE_SHAPE_TEXT(x), x->rank,
              x->rank == 1 ? "" : "s");
  return (int)tide_position(argument, dim, x->rank);
}

tide_tensor tide_narrow(const tide_tensor *x, int axis, int64_t first, int64_t count) {
  tide_tensor view = *x;
  view.shape[axis] = count;
  if (tide_count(&view) > 0) view.data = tide_element(x, first * x->stride[axis]);
  return view;
}

tide_tensor tide_select(const tide_tensor *x, int axis, int64_t index) {
  tide_tensor view = tide_narrow(x, axis, index, 1);
  view.rank--;
  for (int later = axis; later < view.rank; later++) {
    view.shape[later] = x->shape[later + 1];
    view.stride[later] = x->stride[later + 1];
  }
  return view;
}

tide_tensor tide_transpose(const tide_tensor *x, int a, int b) {
  tide_tensor view = *x;
  view.shape[a] = x->shape[b], view.stride[a] = x->stride[b];
  view.shape[b] = x->shape[a], view.stride[b] = x->stride[a];
  return view;
}

// From the last axis on, each new size takes its share of a run of x's axes that are evenly spaced.
bool tide_try_view(const tide_tensor *x, int rank, const int64_t *shape, tide_tensor *view) {
  tide_tensor result = *x;
  set_dense_shape(&result, rank, shape);
  int64_t left_in_run = 1, stride = 1;
  int source = x->rank - 1;
  for (int axis = tide_is_contiguous(x) ? -1 : rank - 1; axis >= 0; axis--) {
    while (left_in_run % shape[axis] != 0) {
      while (x->shape[source] == 1) source--;
      if (left_in_run == 1) stride = x->stride[source];
      if (x->stride[source] != stride * left_in_run) return false;
      left_in_run *= x->shape[source--];
    }
    result.stride[axis] = stride;
    stride *= shape[axis];
    left_in_run /= shape[axis];
  }
  *view = result;
  return true;
}

bool tide_try_expand(const tide_tensor *x, int rank, const int64_t *shape, tide_tensor *view) {
  if (rank < x->rank) return false;
  tide_tensor result = *x;
  result.rank = rank;
  for (int axis = 0; axis < rank; axis++) {
    int source = axis - (rank - x->rank);
    bool kept = source >= 0 && x->shape[source] == shape[axis];
    if (!kept && source >= 0 && x->shape[source] != 1) return false;
    result.shape[axis] = shape[axis];
    result.stride[axis] = kept ? x->stride[source] : 0;
  }
  *view = result;
  return true;
}

bool tide_broadcast(tide_integers *shape, int rank, const int64_t *sizes) {
  tide_integers result = {rank > shape->count ? rank : shape->count, {0}};
  for (int back = 1; back <= result.count; back++) {
    int64_t a = back <= shape->count ? shape->at[shape->count - back] : 1, b = back <= rank ? sizes[rank - back] : 1;
    if (a != b && a != 1 && b != 1) return false;
    result.at[result.count - back] = a == 1 ? b : a;
  }
  *shape = result;
  return true;
}
