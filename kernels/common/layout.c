// Brings tensors into the layouts that kernels take.
#include "kernels/common/host.h"

tide_tensor tide_zeros(tide_device device, tide_dtype dtype, int rank, const int64_t *shape) {
  tide_tensor x = tide_empty(device, dtype, rank, shape);
  tide_fill(&x, 0);
  return x;
}

tide_tensor tide_clone(const tide_tensor *x, tide_dtype dtype) {
  tide_tensor copy = tide_empty_like(x, dtype);
  tide_copy(&copy, x);
  return copy;
}

tide_tensor tide_contiguous(const tide_tensor *x) { return tide_is_contiguous(x) ? *x : tide_clone(x, x->dtype); }

tide_tensor tide_cast(const tide_tensor *x, tide_dtype dtype) { return x->dtype == dtype ? *x : tide_clone(x, dtype); }

tide_tensor tide_reshape(const tide_tensor *x, int rank, const int64_t *shape) {
  tide_tensor view;
  if (tide_try_view(x, rank, shape, &view)) return view;
  tide_tensor copy = tide_clone(x, x->dtype);
  tide_try_view(&copy, rank, shape, &view);
  return view;
}

tide_tensor tide_around(const tide_tensor *x, int axis) {
  int64_t sizes[3] = {1, 1, 1};
  for (int other = 0; other < x->rank; other++) sizes[other < axis ? 0 : other == axis ? 1 : 2] *= x->shape[other];
  return tide_reshape(x, 3, sizes);
}

tide_tensor tide_rows(const tide_tensor *x) {
  tide_tensor around = tide_around(x, x->rank - 1), rows = tide_select(&around, 2, 0);
  return rows.stride[1] == 1 || rows.shape[1] <= 1 ? rows : tide_clone(&rows, rows.dtype);
}

tide_tensor tide_with_batch(const tide_tensor *x) {
  tide_tensor view = *x;
  if (x->rank == 3) tide_try_expand(x, TIDE_SHAPE(1, x->shape[0], x->shape[1], x->shape[2]), &view);
  return view;
}

tide_strided tide_strided_of(const tide_tensor *x) {
  if (!x || !x->storage) return (tide_strided){0};
  return (tide_strided){x->data, {x->stride[0], x->stride[1], x->stride[2]}};
}

bool tide_moves_in_vectors(const tide_tensor *x, int64_t width) {
  if (!x || !x->storage) return true;
  return x->shape[x->rank - 1] % width == 0 &&
         tide_rows_aligned(x, tide_min(width * tide_dtype_size(x->dtype), TIDE_VECTOR_BYTES));
}

int64_t tide_power_of_two_above(int64_t value) {
  return value <= 1 ? 1 : INT64_C(1) << (64 - __builtin_clzll((uint64_t)value - 1));
}

int64_t tide_full_gpu_threads(void) { return tide_gpu()->multiprocessors * INT64_C(2048); }

void tide_define_more(tide_kernel *kernel, const tide_define *more) {
  tide_define *end = kernel->defines;
  while (end->name) end++;
  while (more->name) *end++ = *more++;
}
