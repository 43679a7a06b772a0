// tide's own matrix kernel, for Hopper: a product, and an epilogue of generated code on its results.
#pragma once
#include "kernels/common/host.h"
#include "kernels/matmul/product_params.h"

// Everything that is not a, b and an output may be left out.
typedef struct {
  tide_tensor a, b;      // [M,K] and [K,N], each dense along one side
  const tide_tensor *b2; // a second b, whose product the epilogue sees beside the first
  // [M,K2], [K2,N] and likewise for b2: the factors of a second term of the same sums, dense along the same sides.
  const tide_tensor *next_a, *next_b, *next_b2;
  // As epilogue.cuh describes; the text must last. With no body the product is the one output, and if that is f32, it
  // is never rounded.
  const char *entry, *body;
  // Inputs broadcast to [M,N], or repeat if their sides divide those, or are [E,1,N] for groups of rows. An output is
  // [M,N]; or [N] or [1,N], for the sums of the columns; or [M,1], for those of the rows.
  int inputs, outputs, numbers;
  const tide_tensor *operands;
  const map_number *number;
  // A bit for each output: sums that are added to it; rows that are reduced in another way.
  unsigned added, row_max, row_logsumexp;
  // In place of b2's, the body sees the product with each `swap` columns and the next in each other's places, as rotary
  // does. `swapped` has a bit for each input that it sees so.
  int64_t swap, swapped;
  // i32 [E+1]. If b is [E,K,N] they cut up a's rows; otherwise K, and the output is [E,M,N].
  const tide_tensor *offsets;
  // i32: the rows, as they lie in memory, that stand for a or for b. One that does not exist is zeros.
  const tide_tensor *a_rows, *b_rows;
  const tide_tensor *a_scale, *b_scale; // f32 scalars that multiply a product of FP8
  // f32 [M], contiguous: the sums of a's rows are added to it. For an a that is dense along M, and a plain f32 result.
  const tide_tensor *a_sums;
  // For an RMS norm between two products of few rows; contiguous f64 [parts,M]. The first product stores in `squares`
  // those of its first output, summed over each 64 columns. The second takes them as `a_squares`, and scales each row
  // of its sums by 2^16 / sqrt(the mean square + eps). So its a is the norm's input times its weight, over 2^16, which
  // keeps those sums finite.
  const tide_tensor *squares, *a_squares;
  double eps;
  bool costly;                  // the body has a special function, or as much arithmetic
  int columns, cluster, splits; // of a tile, its blocks and the depth, in place of the usual choice
} tide_product;

// Why the kernel cannot run it, or NULL. With no `operands`, they are taken to be suitable.
const char *tide_product_obstacle(const tide_product *product);
void tide_run_product(const tide_product *product);

// Whether it has no obstacle, so few rows that another kernel is faster, and an epilogue of single elements.
// tide_run_product then leaves it to tide_run_few_rows, whose epilogue sees the products rounded to `sums`.
bool tide_has_few_rows(const tide_product *product);
bool tide_suits_few_rows(const tide_product *product);
void tide_run_few_rows(const tide_product *product, tide_dtype sums);
