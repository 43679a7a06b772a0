// Chooses the delta rule's kernels.
#include "kernels/delta_rule/delta_rule.h"

void delta_forward_gpu(delta_job *job) {
  (void)job;
  tide_fail("no GPU kernel takes these arguments");
}

void delta_backward_gpu(const delta_job *job, delta_grads *grads) {
  (void)job, (void)grads;
  tide_fail("no GPU kernel takes these arguments");
}
