// Chooses the kernel that decoding spends its time in.
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/params.h"

enum { MOST_ROWS = 2, LEAST_INPUTS = 256, MOST_SIZE = 1 << 30 };

bool tide_multiply_few_rows(const tide_tensor *a, const tide_tensor *b, const tide_tensor *bias, const tide_tensor *c) {
  int64_t rows = c->shape[1], outputs = c->shape[2], inputs = a->shape[2], width = TIDE_VECTOR_BYTES / 2;
  tide_tensor weight = tide_transpose(b, 1, 2);
  if (c->shape[0] > 1 || rows > MOST_ROWS || !tide_is_half(c->dtype) || inputs < LEAST_INPUTS ||
      tide_max(inputs, outputs) > MOST_SIZE || !tide_moves_in_vectors(a, width) ||
      !tide_moves_in_vectors(&weight, width))
    return false;
  tide_tensor added = bias ? tide_cast(bias, c->dtype) : (tide_tensor){0};
  few_rows_params p = {a->data,          weight.data,  added.data,      c->data,     a->stride[1],
                       weight.stride[1], c->stride[1], added.stride[0], (int)inputs, (int)outputs};
  int64_t row_threads = tide_power_of_two_above(inputs / width / FEW_ROWS_LOADS);
  row_threads = tide_min(FEW_ROWS_THREADS, tide_max(TIDE_WARP, row_threads));
  tide_kernel kernel = {"kernels/matmul/few_rows.cu",
                        "few_rows",
                        {TIDE_TYPE("T", c->dtype), TIDE_INT("ROWS", rows), TIDE_INT("ROW_THREADS", row_threads)},
                        .blocks = tide_ceil_div(outputs, FEW_ROWS_THREADS / row_threads),
                        .threads = FEW_ROWS_THREADS,
                        .tuned = true};
  tide_launch(&kernel, &p);
  return true;
}
