#ifndef TIDE_SOFTMAX_PARAMS_H
#define TIDE_SOFTMAX_PARAMS_H

#include "kernels/common/shared.h"

// In backward, x is the forward's output.
typedef struct {
  tide_strided x, grad, out;
  int64_t rows, length;
} softmax_params;

#endif
