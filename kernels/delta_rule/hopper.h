// The delta rule on sm_90a, in half precision and with at most one decay for each head.
#pragma once
#include "kernels/delta_rule/delta_rule.h"

bool delta_hopper_takes(const delta_job *job);
void delta_hopper_forward(delta_job *job);
void delta_hopper_backward(const delta_job *job, delta_grads *grads);
