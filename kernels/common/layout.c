// Describes tensors and launches to kernels. Nothing here copies.
#include "kernels/common/host.h"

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
