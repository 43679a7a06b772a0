// The ways to run a job on the GPU, among which gpu.c chooses.
#pragma once
#include "kernels/delta_rule/delta_rule.h"

void delta_update_gpu(delta_job *job); // the forward pass of a batch with L = 1

// For sm_90a, in half precision and with at most one decay for each head.
bool delta_hopper_takes(const delta_job *job);
void delta_hopper_forward(delta_job *job);
void delta_hopper_backward(const delta_job *job, delta_grads *grads);

// For every job, on every card.
void delta_mma_forward(delta_job *job);
void delta_mma_backward(const delta_job *job, delta_grads *grads);
