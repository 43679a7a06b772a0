// The sums of a tensor core. A warp holds a strip of 16 rows as blocks of 8 columns. Lane l has s[block][2 r + c], the
// value in row 8 r + l / 4 and column 8 block + 2 (l % 4) + c.
#pragma once
#include "kernels/common/device.cuh"

TIDE_INLINE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
TIDE_INLINE int lane_row() { return threadIdx.x % WARP / 4; }
TIDE_INLINE int lane_column() { return threadIdx.x % 4 * 2; }

// Copies 16 bytes, or zeros without reading. The cache fetches the AHEAD bytes around them.
template <int AHEAD = 256> TIDE_INLINE void copy_async(void *to, const void *from, bool real) {
#define COPY_ASYNC(ahead)                                                                                              \
  asm volatile("cp.async.cg.shared.global.L2::" ahead " [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),     \
               "r"(real ? 16 : 0)                                                                                      \
               : "memory")
  if constexpr (AHEAD == 128) COPY_ASYNC("128B");
  if constexpr (AHEAD == 256) COPY_ASYNC("256B");
}

TIDE_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// A warp loads four quarters of 8 x 8 halves from shared memory. Each lane gives the address of one row.
template <bool TRANSPOSE> TIDE_INLINE void load_matrices(uint32_t (&to)[4], uint32_t address) {
#define LOAD_MATRICES(trans)                                                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];"                             \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                                                    \
               : "r"(address)                                                                                          \
               : "memory")
  if constexpr (TRANSPOSE) LOAD_MATRICES(".trans");
  if constexpr (!TRANSPOSE) LOAD_MATRICES("");
}

// Of one such quarter, in a warp's registers.
TIDE_INLINE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Tells the compiler that a value is the same for the whole warp, so that what follows from it stays out of the lanes'
// registers.
template <class Value> TIDE_INLINE Value uniform(Value value) { return __shfl_sync(ALL_LANES, value, 0); }

template <class Combine> TIDE_INLINE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

TIDE_INLINE float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

template <int BLOCKS> TIDE_INLINE void scale_rows(float (&sums)[BLOCKS][4], const float (&factor)[2]) {
  UNROLL for (int block = 0; block < BLOCKS; block++) {
    UNROLL for (int i = 0; i < 4; i++) sums[block][i] *= factor[i / 2];
  }
}

// Stores row r of a strip, scaled, up to `columns`. Lanes trade half-precision values so that each writes 16 bytes. All
// lanes must call it; those with a null row write nothing. A factor of 0 gives zeros, even from NaN.
template <class Out, int BLOCKS>
TIDE_INLINE void store_row(Out *row, int columns, const float (&sums)[BLOCKS][4], int r, float factor) {
  auto value = [&](int block, int c) { return sums[block][2 * r + c] * factor; };
  if constexpr (is_half<Out>) {
    int lane = threadIdx.x % 4;
    UNROLL for (int block = 0; block < BLOCKS; block += 4) {
      uint32_t w[4];
      UNROLL for (int i = 0; i < 4; i++) w[i] = factor == 0 ? 0 : pack<Out>(value(block + i, 0), value(block + i, 1));
      UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
        UNROLL for (int low = 0; low < 4; low++) {
          if (low & bit) continue;
          uint32_t got = __shfl_xor_sync(ALL_LANES, lane & bit ? w[low] : w[low + bit], bit);
          w[low] = lane & bit ? got : w[low], w[low + bit] = lane & bit ? w[low + bit] : got;
        }
      }
      if (row && 8 * (block + lane) < columns)
        *reinterpret_cast<uint4 *>(row + 8 * (block + lane)) = {w[0], w[1], w[2], w[3]};
    }
  } else {
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      int column = 8 * block + lane_column();
      if (row && column < columns)
        *reinterpret_cast<float2 *>(row + column) = factor == 0 ? float2{} : float2{value(block, 0), value(block, 1)};
    }
  }
}
