// Matrices here are [batches,rows,columns], and the rows of a result c are dense.
#pragma once
#include "kernels/elementwise/copy.h"

void tide_check_linear(const tide_tensor *x, const tide_tensor *weight, const tide_tensor *bias);

// c = a b + bias, or c += a b.
void tide_multiply(tide_tensor a, tide_tensor b, const tide_tensor *bias, const tide_tensor *c, bool accumulate);
// The size at which the tensor cores run fastest on a side of such a matrix, and one matrix grown to such sizes.
int64_t tide_padded_side(const tide_tensor *like, int64_t side);
tide_tensor tide_zero_padded(const tide_tensor *x, int64_t rows, int64_t columns);

// A bias, or a copy, as an epilogue reads it: dense, aligned and of this dtype.
tide_tensor tide_aligned_bias(const tide_tensor *bias, tide_dtype dtype);

void tide_cpu_gemm(const tide_gemm *gemm); // f32 or f64, with no bias
// The GPU's c = a b + bias, if a has so few rows that reading b is all the work. False if it does not apply.
bool tide_multiply_few_rows(const tide_tensor *a, const tide_tensor *b, const tide_tensor *bias, const tide_tensor *c);
