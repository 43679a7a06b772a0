// A thread for each packed token, which bisects the offsets.
#include "kernels/common/device.cuh"
#include "kernels/packed_positions/params.h"

KERNEL(packed_positions, positions_params, POSITIONS_THREADS) { find_position(&p, global_thread()); }
