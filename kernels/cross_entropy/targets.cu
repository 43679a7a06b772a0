// Checks cross-entropy's targets, with a thread for each.
#include "kernels/common/device.cuh"
#include "kernels/cross_entropy/targets.h"

KERNEL(check_targets, target_params, TARGET_THREADS) {
  i64 i = i64(blockIdx.x) * TARGET_THREADS + threadIdx.x;
  if (i < p.count) check_target(&p, i, static_cast<const TARGET *>(p.targets)[i]);
}
