#ifndef TIDE_ADD_NORM_PARAMS_H
#define TIDE_ADD_NORM_PARAMS_H

#include "kernels/common/philox.h"

// Tensors are [rows,columns] with dense rows, and NULL where absent.
typedef struct {
  tide_strided x, residual, sum, y; // backward writes the gradients of x and the residual, and reads that of y
  tide_strided grad_sum;
  const void *weight, *bias;
  void *statistics; // [rows,2]: the mean, and 1 over the standard deviation
  void *partials;   // [2,blocks,columns]: each block's share of the weight's and the bias's gradients
  int64_t rows, columns;
  double eps;
  tide_dropout dropout;
} add_norm_params;

#endif
