// Chooses the delta rule's kernels.
#include "kernels/delta_rule/gpu.h"

void delta_forward_gpu(delta_job *job) {
  const tide_sequences *all = &job->in.sequences;
  if (all->rows == 1 && !all->offsets)
    delta_update_gpu(job);
  else if (delta_hopper_takes(job))
    delta_hopper_forward(job);
  else
    delta_mma_forward(job);
}

void delta_backward_gpu(const delta_job *job, delta_grads *grads) {
  (delta_hopper_takes(job) ? delta_hopper_backward : delta_mma_backward)(job, grads);
}
