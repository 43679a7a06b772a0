// The chunked kernels that take every job, on every card.
#pragma once
#include "kernels/delta_rule/delta_rule.h"

void delta_mma_forward(delta_job *job);
void delta_mma_backward(const delta_job *job, delta_grads *grads);
