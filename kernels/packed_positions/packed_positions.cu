// A thread for each packed token, which bisects the offsets.
#include "kernels/common/device.cuh"
#include "kernels/packed_positions/params.h"

KERNEL(packed_positions, positions_params, POSITIONS_THREADS) {
  if (global_thread() < p.total) find_position(&p, global_thread());
}
