// For host code that chooses the tiles of a kernel with dynamic shared memory.
#pragma once
#include "kernels/common/host.h"

// Of a SharedTile in mma.cuh, whose rows are padded by a vector.
static inline int64_t tide_tile_bytes(int64_t rows, int64_t columns, int64_t element_bytes) {
  return rows * (columns * element_bytes + TIDE_VECTOR_BYTES);
}

// The launch and the kernel get the same size: the kernel has it as SHARED_BYTES, and asserts that its layout fits.
static inline void tide_give_shared(tide_kernel *kernel, int64_t bytes) {
  kernel->shared_bytes = (int)bytes;
  TIDE_DEFINE(kernel, TIDE_INT("SHARED_BYTES", bytes));
}
