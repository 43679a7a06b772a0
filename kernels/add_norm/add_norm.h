#ifndef TIDE_ADD_NORM_H
#define TIDE_ADD_NORM_H

#include "kernels/common/host.h"

// The fields are those of add_norm_params. A missing tensor has no storage.
typedef struct {
  tide_tensor x, residual, sum, y, grad_sum, weight, bias, statistics, partials;
  bool centred; // LayerNorm subtracts the mean, and RMSNorm does not
  tide_dtype sum_dtype;
  double eps;
  tide_dropout dropout;
} add_norm_job;

void tide_add_norm_forward_cpu(const add_norm_job *job);
void tide_add_norm_backward_cpu(add_norm_job *job); // makes the partials

#endif
