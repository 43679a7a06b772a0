// Checks cross-entropy's targets, with a thread for each.
#include "kernels/common/device.cuh"
#include "kernels/cross_entropy/params.h"

KERNEL(check_targets, target_params, TARGET_THREADS) {
  i64 i = global_thread();
  if (i < p.loss.rows) p.ids[i] = int(counted_target(&p.loss, load_one<TARGET, i64>(p.loss.targets.data, i)));
}
