// No tensor is on a GPU in a build without CUDA, so there is nothing to send or to wait for.
#include "runtime/gpu.h"
#include "runtime/ranks.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

void tide_nccl_start(const tide_transfer *transfers, int64_t count, uint64_t digest) { tide_gpu(); }
void tide_nccl_await(void) {}
