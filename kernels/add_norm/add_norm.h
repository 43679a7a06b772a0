#pragma once
#include "kernels/elementwise/copy.h"

// The fields are those of add_norm_params. A missing tensor has no storage.
typedef struct {
  tide_tensor x, residual, sum, y, grad_sum, weight, bias, statistics, partials;
  tide_tensor x2, y2, weight2, bias2;
  tide_tensor saved_x, column_scale, row_scales, input_rows, output_rows;
  int64_t rows, columns;
  bool centred; // LayerNorm subtracts the mean, and RMSNorm does not
  bool sums_x;  // the GPU's backward also sums the rows of x's gradient
  tide_dtype sum_dtype;
  double eps, row_scale;
  tide_dropout dropout;
} add_norm_job;

static inline bool add_norm_scales_rows(const add_norm_job *job) {
  return job->row_scales.storage || job->row_scale != 1;
}

// How many gradients are summed down the columns.
static inline int64_t add_norm_column_grads(const add_norm_job *job) {
  return job->weight2.storage ? 4 : job->column_scale.storage || job->sums_x ? 3 : 2;
}

// Gives `map` as dense i64, in which every entry is -1 or a row of `target` that no other names. Other entries are
// reported as faults and become -1. With `clear`, the rows that none names are set to 0; target must then be dense.
typedef enum { ADD_NORM_INPUT_MAP, ADD_NORM_OUTPUT_MAP } add_norm_map;
tide_tensor tide_add_norm_row_map(add_norm_map which, const tide_tensor *map, const tide_tensor *target, bool clear);

// Backward makes the partials.
void tide_add_norm_forward_cpu(const add_norm_job *job);
void tide_add_norm_backward_cpu(add_norm_job *job);
void tide_add_norm_gpu(add_norm_job *job, bool backward);
