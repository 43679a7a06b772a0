// A thread for each packed token, which bisects the offsets.
#include "kernels/common/device.cuh"
#include "kernels/rotary/params.h"

KERNEL(packed_positions, positions_params, ROTARY_THREADS) { find_position(&p, global_thread()); }
