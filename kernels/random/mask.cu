// A thread draws two groups of dropout's bits, and stores them as one 16-byte vector of booleans.
#include "kernels/common/device.cuh"
#include "kernels/random/mask.h"

KERNEL(dropout_mask, mask_params, MASK_THREADS) { fill_mask(&p, global_thread()); }
