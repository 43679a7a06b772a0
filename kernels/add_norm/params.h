#pragma once
#include "kernels/common/philox.h"

// The gradients that are summed down the columns. The parallel form has no column scale, so the two use one place.
// With neither, the sums of x's gradient may have it.
enum { WEIGHT_GRAD, BIAS_GRAD, WEIGHT2_GRAD, BIAS2_GRAD, COLUMN_SCALE_GRAD = WEIGHT2_GRAD, X_GRAD_SUMS = WEIGHT2_GRAD };

// Tensors are [rows,columns] with dense rows, and NULL where absent. With a map, x or y has its own number of rows.
typedef struct {
  tide_strided x, residual, sum, y; // backward writes the gradients of x and the residual, and reads that of y
  tide_strided grad_sum;
  const void *weight, *bias;
  void *statistics; // [rows,2]: the mean, and 1 over the standard deviation
  void *partials;   // [gradients,blocks,columns]: each block's part of those gradients
  int64_t rows, columns;
  double eps;
  tide_dropout dropout; // counts x's elements, and then x2's
  tide_strided x2, y2;  // the parallel form's, used as x and y are
  tide_strided saved_x; // x itself, for the gradient of the column scale
  const void *weight2, *bias2, *column_scale;
  const void *row_scales;                  // one for each row of x, in the statistics' dtype
  double row_scale;                        // of every row, if there are no row_scales
  const int64_t *input_rows, *output_rows; // [rows], already checked: a row of x or y, or -1
} add_norm_params;
