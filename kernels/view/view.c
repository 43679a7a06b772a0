// Ops that give another view of the same storage.
#include "kernels/elementwise/copy.h"

typedef struct {
  const tide_tensor *x;
  tide_integers shape, dims, strides;
  int64_t dim, other, first, count, step, offset;
} view_args;

// Copies where no view has the shape. One size may be -1, for whatever is left.
static void reshape(const view_args *a, tide_tensor *results) {
  tide_integers shape = a->shape;
  int open = -1;
  for (int axis = 0; axis < shape.count && open < 0; axis++)
    if (shape.at[axis] == -1) shape.at[open = axis] = 1;
  tide_check_shape(shape.count, shape.at);
  int64_t count = tide_count(a->x), given = 1;
  for (int axis = 0; axis < shape.count; axis++) given *= shape.at[axis];
  if (open < 0 ? given != count : given == 0 || count % given != 0)
    tide_fail("shape %s does not fit the %" PRId64 " elements of x %s",
              tide_sizes_text(a->shape.count, a->shape.at).chars, count, TIDE_SHAPE_TEXT(a->x));
  if (open >= 0) shape.at[open] = count / given;
  results[0] = tide_reshape(a->x, shape.count, shape.at);
}
TIDE_OP(reshape, view_args, TIDE_ARG(x), TIDE_ARG(shape))

static void transpose(const view_args *a, tide_tensor *results) {
  results[0] = tide_transpose(a->x, tide_axis(a->x, "dim", a->dim), tide_axis(a->x, "other", a->other));
}
TIDE_OP(transpose, view_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -2), TIDE_OPTIONAL(other, .fallback = -1))

static void permute(const view_args *a, tide_tensor *results) {
  const tide_tensor *x = a->x;
  results[0] = *x;
  unsigned seen = 0;
  for (int axis = 0; axis < a->dims.count; axis++) {
    int source = tide_axis(x, "an entry of dims", a->dims.at[axis]);
    results[0].shape[axis] = x->shape[source];
    results[0].stride[axis] = x->stride[source];
    seen |= 1U << source;
  }
  if (a->dims.count != x->rank || seen + 1 != 1U << x->rank)
    tide_fail("dims %s must name each dimension of x %s once", tide_sizes_text(a->dims.count, a->dims.at).chars,
              TIDE_SHAPE_TEXT(x));
}
TIDE_OP(permute, view_args, TIDE_ARG(x), TIDE_ARG(dims))

// `count` entries along dim, `step` apart.
static void narrow(const view_args *a, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim);
  int64_t size = a->x->shape[axis];
  if (a->count < 0) tide_fail("count must be at least 0, got %" PRId64, a->count);
  if (a->step < 1) tide_fail("step must be at least 1, got %" PRId64, a->step);
  int64_t start = a->count == 0 && a->first == size + 1 ? size : tide_position("first", a->first, size);
  if (a->count > tide_ceil_div(size - start, a->step))
    tide_fail("%" PRId64 " entries from position %" PRId64 " pass the end of dimension %d of x %s", a->count, start + 1,
              axis + 1, TIDE_SHAPE_TEXT(a->x));
  results[0] = tide_narrow(a->x, axis, start, a->count);
  if (a->count > 1) results[0].stride[axis] *= a->step;
}
TIDE_OP(narrow, view_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_ARG(first), TIDE_ARG(count),
        TIDE_OPTIONAL(step, .fallback = 1))

static void select_one(const view_args *a, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim);
  results[0] = tide_select(a->x, axis, tide_position("position", a->first, a->x->shape[axis]));
}
TIDE_OP_NAMED("select", select_one, view_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_PARAMETER("position", first))

// A size of -1 keeps x's own.
static void expand(const view_args *a, tide_tensor *results) {
  tide_integers shape = a->shape;
  for (int back = 1; back <= shape.count && back <= a->x->rank; back++)
    if (shape.at[shape.count - back] == -1) shape.at[shape.count - back] = a->x->shape[a->x->rank - back];
  tide_check_shape(shape.count, shape.at);
  if (!tide_try_expand(a->x, shape.count, shape.at, &results[0]))
    tide_fail("x %s does not broadcast to shape %s", TIDE_SHAPE_TEXT(a->x),
              tide_sizes_text(shape.count, shape.at).chars);
}
TIDE_OP(expand, view_args, TIDE_ARG(x), TIDE_ARG(shape))

// Any geometry that stays inside x's storage, starting `offset` elements after x does.
static void as_strided(const view_args *a, tide_tensor *results) {
  tide_check_shape(a->shape.count, a->shape.at);
  if (a->strides.count != a->shape.count) tide_fail("strides must have one entry for each of shape");
  tide_tensor view = *a->x;
  view.rank = a->shape.count;
  const tide_storage *storage = view.storage;
  double room = (double)(storage->data + storage->bytes - view.data) / (double)tide_dtype_size(view.dtype);
  double last = (double)a->offset;
  bool negative = a->offset < 0;
  for (int axis = 0; axis < view.rank; axis++) {
    view.shape[axis] = a->shape.at[axis];
    view.stride[axis] = a->strides.at[axis];
    negative |= view.stride[axis] < 0;
    last += (double)(view.shape[axis] - 1) * (double)view.stride[axis];
  }
  if (negative) tide_fail("strides and offset must be at least 0");
  if (tide_count(&view) == 0)
    memset(view.stride, 0, sizeof view.stride);
  else if (last >= room)
    tide_fail("the view reaches element %.0f of storage that has %.0f", last + 1, room);
  else
    view.data = tide_element(&view, a->offset);
  results[0] = view;
}
TIDE_OP(as_strided, view_args, TIDE_ARG(x), TIDE_ARG(shape), TIDE_ARG(strides), TIDE_OPTIONAL(offset))
