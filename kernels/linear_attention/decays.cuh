// A chunk's decays, as the factors that both scans apply.
#pragma once
#include "kernels/sequences/chunk.cuh"

constexpr float LEAST_DECAY = -110; // its exponential is already 0

// A lane's two neighbouring tokens of the chunk at `row` of f32 [B,L,H], or zeros past the sequence.
TIDE_INLINE float2 load_tokens(const linear_rows &x, const linear_sequence &s, int head, int row) {
  int token = threadIdx.x % WARP * 2, rows = token < CHUNK ? s.length - row : 0;
  i64 offset = linear_row_offset(&x, &s, row + token, head);
  return {token < rows ? load_one<f32, float>(x.data, offset) : 0,
          token + 1 < rows ? load_one<f32, float>(x.data, offset + x.row) : 0};
}

// With c the running sum of a chunk's decays, and C its end.
struct Decays {
  float2 sums[CHUNK];                               // c in base 2, and its rounding error
  alignas(16) float reading[CHUNK], writing[CHUNK]; // exp(c) and exp(C - c), times the scales
  alignas(16) float kept;                           // exp(C)
};

// One warp calls it, each lane with the decays of two neighbouring tokens. BACKWARDS swaps reading and writing.
template <bool BACKWARDS> TIDE_INLINE void sum_decays(Decays &to, float2 decays, float read_scale, float write_scale) {
  using Real = Choose<is_half<T>, float, double>;
  auto in_base_2 = [](float decay) { return Real(decay < LEAST_DECAY ? LEAST_DECAY : decay) * LOG2E; };
  int lane = threadIdx.x % WARP;
  Real second = in_base_2(decays.y), sum = in_base_2(decays.x) + second;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    Real earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  Real total = __shfl_sync(ALL_LANES, sum, CHUNK / 2 - 1);
  if (2 * lane >= CHUNK) return;
  UNROLL for (int i = 0; i < 2; i++) {
    Real own = i ? sum : sum - second;
    to.sums[2 * lane + i] = {float(own), float(own - float(own))};
    float since_start = fast_exp2(float(own)), until_end = fast_exp2(float(total - own));
    to.reading[2 * lane + i] = read_scale * (BACKWARDS ? until_end : since_start);
    to.writing[2 * lane + i] = write_scale * (BACKWARDS ? since_start : until_end);
    if (2 * lane + i == CHUNK - 1) to.kept = since_start;
  }
}

TIDE_INLINE float decay_between(const Decays &decays, int earlier, int later) {
  float2 from = decays.sums[earlier], to = decays.sums[later];
  return fast_exp2(is_half<T> ? to.x - from.x : (to.x - from.x) + (to.y - from.y));
}
