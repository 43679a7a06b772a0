// New tensors, and copies of old ones.
#include <stdio.h>

#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"

typedef struct {
  tide_integers shape;
  const tide_tensor *x;
  int dtype, device;
} create_args;

static void empty(const create_args *a, tide_tensor *results) {
  results[0] = tide_empty(a->device < 0 ? tide_default_device() : (tide_device)a->device,
                          a->dtype < 0 ? TIDE_F32 : (tide_dtype)a->dtype, a->shape.count, a->shape.at);
}
TIDE_OP(empty, create_args, TIDE_ARG(shape), TIDE_OPTIONAL(dtype, TIDE_DTYPES), TIDE_OPTIONAL(device, TIDE_DEVICES))

// A contiguous copy, with another dtype or on another device if one is given.
static void clone(const create_args *a, tide_tensor *results) {
  const tide_tensor *x = a->x;
  tide_dtype dtype = a->dtype < 0 ? x->dtype : (tide_dtype)a->dtype;
  if (a->device < 0 || a->device == (int)x->device) {
    results[0] = tide_clone(x, dtype);
    return;
  }
  // The GPU converts much faster than the host, whichever way the copy goes.
  tide_tensor source = x->device == TIDE_CUDA ? tide_cast(x, dtype) : *x;
  source = tide_contiguous(&source);
  tide_tensor moved = tide_empty(a->device, source.dtype, x->rank, x->shape);
  size_t bytes = (size_t)(tide_count(x) * tide_dtype_size(source.dtype));
  (moved.device == TIDE_CUDA ? tide_gpu_upload : tide_gpu_download)(moved.data, source.data, bytes);
  results[0] = tide_cast(&moved, dtype);
}
TIDE_OP(clone, create_args, TIDE_ARG(x), TIDE_OPTIONAL(dtype, TIDE_DTYPES), TIDE_OPTIONAL(device, TIDE_DEVICES))

typedef struct {
  const tide_tensor *x;
  int64_t dim;
} flip_args;

// No tensor has a negative stride, but a copy can read by one.
static void flip(const flip_args *a, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim);
  tide_tensor reversed = *a->x;
  if (tide_count(&reversed) > 0) {
    reversed.data = tide_element(&reversed, (reversed.shape[axis] - 1) * reversed.stride[axis]);
    reversed.stride[axis] *= -1;
  }
  results[0] = tide_clone(&reversed, reversed.dtype);
}
TIDE_OP(flip, flip_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = 1))

// Copies parts of one shape in one pass, if each is so thin that by itself it would write only bits of memory's
// sectors.
static bool interleave(const tide_tensors *parts, const tide_tensor *joined, int axis) {
  enum { SECTOR_BYTES = 32 };
  int count = (int)tide_min(parts->count, TIDE_MAX_RESULTS);
  int64_t size = parts->at[0]->shape[axis];
  if (joined->device != TIDE_CUDA || count < parts->count || tide_count(joined) == 0 ||
      size * joined->stride[axis] * tide_dtype_size(joined->dtype) >= SECTOR_BYTES)
    return false;
  tide_tensor operands[2 * TIDE_MAX_RESULTS];
  char body[TIDE_MAX_RESULTS * 40], *end = body;
  for (int k = 0; k < count; k++) {
    if (parts->at[k]->shape[axis] != size) return false;
    operands[k] = *parts->at[k], operands[count + k] = tide_narrow(joined, axis, k * size, size);
    end += sprintf(end, "OUTPUT(%d, INPUT(%d, Wide<%d>))", k, k, k);
  }
  map_plan plan = {.inputs = count, .outputs = count};
  tide_map_plan(&plan, operands);
  tide_map_gpu(&plan, "interleave", tide_intern(body), NULL);
  return true;
}

typedef struct {
  tide_tensors tensors;
  int64_t dim;
} cat_args;

static void cat(const cat_args *a, tide_tensor *results) {
  if (a->tensors.count == 0) tide_fail("tensors must hold at least one tensor");
  const tide_tensor *first = a->tensors.at[0];
  int axis = tide_axis(first, "dim", a->dim);
  tide_tensor joined = tide_narrow(first, axis, 0, 0);
  for (int64_t i = 0; i < a->tensors.count; i++) {
    const tide_tensor *x = a->tensors.at[i];
    tide_tensor expected = tide_narrow(first, axis, 0, x->rank == first->rank ? x->shape[axis] : 0);
    if (!tide_has_shape(x, expected.rank, expected.shape))
      tide_fail("tensor %" PRId64 " has shape %s, and tensor 1 has %s: they may differ only in dimension %d", i + 1,
                TIDE_SHAPE_TEXT(x), TIDE_SHAPE_TEXT(first), axis + 1);
    joined.shape[axis] += x->shape[axis];
    joined.dtype = tide_promote(joined.dtype, x->dtype);
    tide_check_shape(joined.rank, joined.shape);
  }
  results[0] = tide_empty_like(&joined, joined.dtype);
  if (interleave(&a->tensors, &results[0], axis)) return;
  for (int64_t i = 0, start = 0; i < a->tensors.count; start += a->tensors.at[i++]->shape[axis]) {
    tide_tensor part = tide_narrow(&results[0], axis, start, a->tensors.at[i]->shape[axis]);
    tide_copy(&part, a->tensors.at[i]);
  }
}
TIDE_OP(cat, cat_args, TIDE_ARG(tensors), TIDE_OPTIONAL(dim, .fallback = 1))
