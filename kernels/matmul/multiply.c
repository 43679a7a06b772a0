// The product that every op with a matrix in it comes down to. Transposed and sliced views go to the library as they
// are.
#include "kernels/matmul/matmul.h"

enum { MAX_BATCHES_PER_CALL = 65535 }; // some of cuBLASLt's kernels put the batch in the grid's last dimension
enum { HALVES_IN_VECTOR = 8, LEAST_SIDE_TO_PAD = 64, PADDED_UNIT = 64 };
static const double LEAST_WORK_TO_PAD = 1e8;

// How the library can read [batches,rows,columns], after a copy if it cannot as it is.
static tide_matrix_layout layout_of(tide_tensor *x) {
  for (int dense = 2; dense >= 1; dense--) {
    int other = 3 - dense;
    int64_t leading = x->shape[other] == 1 ? x->shape[dense] : x->stride[other];
    if ((x->stride[dense] == 1 || x->shape[dense] == 1) && leading >= x->shape[dense] && leading <= INT32_MAX)
      return (tide_matrix_layout){leading, x->shape[0] == 1 ? 0 : x->stride[0], dense == 1};
  }
  *x = tide_clone(x, x->dtype);
  return layout_of(x);
}

tide_tensor tide_aligned_bias(const tide_tensor *bias, tide_dtype dtype) {
  return bias->dtype == dtype && tide_rows_aligned(bias, TIDE_VECTOR_BYTES) ? *bias : tide_clone(bias, dtype);
}

static tide_gemm gemm_of(tide_tensor a, tide_tensor b, const tide_tensor *bias, const tide_tensor *c) {
  tide_matrix_layout a_layout = layout_of(&a), b_layout = layout_of(&b);
  tide_matrix_layout c_layout = {c->shape[1] == 1 ? c->shape[2] : c->stride[1], c->shape[0] == 1 ? 0 : c->stride[0]};
  tide_gemm gemm = {a.data, b.data, .c = c->data,
                    .problem = {c->shape[1], c->shape[2], a.shape[2], c->shape[0], a.dtype, c->dtype, .a = a_layout,
                                .b = b_layout, .c = c_layout}};
  if (bias) gemm.bias = tide_aligned_bias(bias, c->dtype).data;
  return gemm;
}

int64_t tide_padded_side(const tide_tensor *like, int64_t side) {
  bool matters = like->device == TIDE_CUDA && tide_is_half(like->dtype) && side % HALVES_IN_VECTOR != 0;
  return matters ? tide_ceil_div(side, PADDED_UNIT) * PADDED_UNIT : side;
}

static bool is_column_major(const tide_tensor *x) { return x->stride[1] == 1 && x->stride[2] != 1; }

static tide_tensor corner_of(const tide_tensor *padded, const tide_tensor *x) {
  tide_tensor rows = tide_narrow(padded, 1, 0, x->shape[1]);
  return tide_narrow(&rows, 2, 0, x->shape[2]);
}

tide_tensor tide_zero_padded(const tide_tensor *x, int64_t rows, int64_t columns) {
  if (is_column_major(x)) {
    tide_tensor row_major = tide_transpose(x, 1, 2), padded = tide_zero_padded(&row_major, columns, rows);
    return tide_transpose(&padded, 1, 2);
  }
  if (rows == x->shape[1] && columns == x->shape[2]) return *x;
  tide_tensor padded = tide_zeros(x->device, x->dtype, TIDE_SHAPE(1, rows, columns)), corner = corner_of(&padded, x);
  tide_copy(&corner, x);
  return padded;
}

// The tensor cores' fast kernels need every dense side in whole vectors. With an odd vocabulary, copies are far
// cheaper.
static bool multiply_padded(const tide_tensor *a, const tide_tensor *b, const tide_tensor *bias, const tide_tensor *c,
                            bool accumulate) {
  int64_t m = c->shape[1], n = c->shape[2], k = a->shape[2];
  if (c->shape[0] > 1 || tide_min(m, tide_min(n, k)) < LEAST_SIDE_TO_PAD ||
      (double)m * (double)n * (double)k < LEAST_WORK_TO_PAD)
    return false;
  int64_t rows = is_column_major(a) ? tide_padded_side(a, m) : m, columns = tide_padded_side(a, n);
  int64_t depth = !is_column_major(a) || is_column_major(b) ? tide_padded_side(a, k) : k;
  if (rows == m && columns == n && depth == k) return false;
  bool fits = rows == m && columns == n;
  tide_tensor sums = fits || accumulate ? tide_zero_padded(c, rows, columns)
                                        : tide_empty(c->device, c->dtype, TIDE_SHAPE(1, rows, columns));
  tide_tensor added = {0};
  if (bias) {
    added = tide_reshape(bias, TIDE_SHAPE(1, 1, n));
    added = tide_zero_padded(&added, 1, columns);
    added = tide_reshape(&added, 1, &columns);
  }
  tide_multiply(tide_zero_padded(a, rows, depth), tide_zero_padded(b, depth, columns), bias ? &added : NULL, &sums,
                accumulate);
  tide_tensor corner = corner_of(&sums, c);
  if (!fits) tide_copy(c, &corner);
  return true;
}

void tide_multiply(tide_tensor a, tide_tensor b, const tide_tensor *bias, const tide_tensor *c, bool accumulate) {
  int64_t m = c->shape[1], n = c->shape[2], k = a.shape[2];
  if (tide_count(c) == 0) return;
  if (tide_max(m, tide_max(n, k)) > INT32_MAX) tide_fail("a matrix may have at most 2^31 - 1 rows and columns");
  bool on_gpu = c->device == TIDE_CUDA;
  if (!on_gpu && tide_accumulator(a.dtype) != a.dtype) {
    tide_tensor wide = accumulate ? tide_cast(c, TIDE_F32) : tide_empty_like(c, TIDE_F32);
    tide_multiply(tide_cast(&a, TIDE_F32), tide_cast(&b, TIDE_F32), bias, &wide, accumulate);
    tide_copy(c, &wide);
    return;
  }
  if (on_gpu && !accumulate && tide_multiply_few_rows(&a, &b, bias, c)) return;
  if (multiply_padded(&a, &b, bias, c, accumulate)) return;
  if (bias && !(on_gpu && c->dtype != TIDE_F64 && m > 1 && n > 1 && k > 1)) { // the library cannot add it
    tide_copy(c, bias);
    bias = NULL, accumulate = true;
  }
  if (k == 0 && !accumulate) tide_fill(c, 0);
  if (k == 0) return;

  for (int64_t first = 0; first < c->shape[0]; first += MAX_BATCHES_PER_CALL) {
    int64_t count = tide_min(MAX_BATCHES_PER_CALL, c->shape[0] - first);
    tide_tensor part = tide_narrow(c, 0, first, count);
    tide_gemm gemm = gemm_of(tide_narrow(&a, 0, first, count), tide_narrow(&b, 0, first, count), bias, &part);
    gemm.problem.accumulate = accumulate;
    (on_gpu ? tide_gpu_gemm : tide_cpu_gemm)(&gemm);
  }
}
