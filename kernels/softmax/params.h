#ifndef TIDE_SOFTMAX_PARAMS_H
#define TIDE_SOFTMAX_PARAMS_H

#include "kernels/common/shared.h"

// In backward, x is the forward's output.
typedef struct {
  tide_strided x, grad, out;
  int64_t rows, length;
} softmax_params;

// In backward, a 0 on either side silences an infinity or NaN on the other, such as the gradient of the logarithm of a
// probability of 0, or the outputs of a row that was masked afterwards.
#define SOFTMAX_TIMES(a, b) ((a) == 0 || (b) == 0 ? 0 : (a) * (b))

#endif
