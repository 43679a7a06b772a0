// Copies, and the layouts that may need one.
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"

void tide_copy(const tide_tensor *to, const tide_tensor *from) {
  tide_map(&map_copy, (tide_operand[MAP_INPUTS]){{from, 0}}, to);
}

void tide_fill(const tide_tensor *x, double value) {
  tide_map(&map_copy, (tide_operand[MAP_INPUTS]){{NULL, value}}, x);
}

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
