// The products of one chunk in scan.cu, through mma.sync.
#pragma once
#include "kernels/linear_attention/decays.cuh"

constexpr int SQUARES = CHUNK / 16;

using Keys = SharedTile<CHUNK, D>;
using Scores = SharedTile<CHUNK, CHUNK>;

// In f32, short sums are kept apart on the tensor cores and then joined with proper rounding.
template <int BLOCKS> TIDE_INLINE void add_small(float (&sums)[BLOCKS][4], const float (&small)[BLOCKS][4]) {
  UNROLL for (int i = 0; i < 4 * BLOCKS && !is_half<T>; i++) sums[i / 4][i % 4] += small[i / 4][i % 4];
}

// Fills the 16 x 16 squares on the diagonal and on one side of it. The others are never read.
template <bool BACKWARDS, bool DECAYS>
TIDE_INLINE void make_scores(Scores &scores, const Keys &q, const Keys &k, const Decays &decays, int warp,
                             float scale) {
  for (int square = warp; square < SQUARES * (SQUARES + 1) / 2; square += WARPS) {
    int later = (square >= 1) + (square >= 3) + (square >= 6), earlier = square - later * (later + 1) / 2;
    int top = 16 * (BACKWARDS ? earlier : later), left = 16 * (BACKWARDS ? later : earlier);
    float sums[2][4] = {}, small[2][4] = {};
    UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
      uint32_t x[4], y[4];
      load_square<false, true>(x, q, top, depth), load_square<false, false>(y, k, left, depth);
      multiply_add_short(sums, small, x, y);
    }
    add_small(sums, small);
    UNROLL for (int i = 0; i < 4; i++) {
      int row = top + lane_row() + 8 * (i % 2), column = left + lane_column() + 8 * (i / 2);
      float pair[2];
      UNROLL for (int c = 0; c < 2; c++) {
        int from = BACKWARDS ? row : column + c, to = BACKWARDS ? column + c : row;
        float weight = DECAYS ? scale * decay_between(decays, from, to) : scale;
        pair[c] = from <= to ? sums[i / 2][2 * (i % 2) + c] * weight : 0;
      }
      store<T>(scores.at[row], column, pair);
    }
  }
}

// What the tokens before this chunk give to its output.
template <bool DECAYS>
TIDE_INLINE void read_state(Output &out, const State &state, const Keys &q, const Decays &decays, float scale) {
  Output small = {};
  UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
    uint32_t x[4], y[4];
    as_operand(x, state, depth);
    UNROLL for (int block = 0; block < CHUNK / 8; block += 2) {
      load_rows(y, q, 8 * block, depth);
      multiply_add_short(out + block, small + block, x, y);
    }
  }
  add_small(out, small);
  const float *weights = decays.reading + lane_column();
  UNROLL for (int block = 0; block < CHUNK / 8; block++) {
    UNROLL for (int i = 0; i < 4; i++) out[block][i] *= DECAYS ? weights[8 * block + i % 2] : scale;
  }
}

template <bool BACKWARDS> TIDE_INLINE void add_own_chunk(Output &out, const Scores &scores, const Values &v, int warp) {
  Output own = {}; // f32 would lose bits of the larger sum at each step
  UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) {
    uint32_t x[4], y[4];
    load_values(x, v, depth, warp);
    UNROLL for (int square = 0; square < SQUARES; square++) {
      if (BACKWARDS ? square > depth / 16 : square < depth / 16) continue;
      load_rows(y, scores, 16 * square, depth);
      multiply_add_short((is_half<T> ? out : own) + 2 * square, own + 2 * square, x, y);
    }
  }
  add_small(out, own);
}

template <bool DECAYS>
TIDE_INLINE void advance_state(State &state, const Keys &k, const Values &v, const Decays &decays, int warp) {
  float kept = DECAYS ? decays.kept : 1;
  UNROLL for (int i = 0; i < D / 2; i++) state[i / 4][i % 4] *= kept;
  State added = {};
  UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) {
    uint32_t x[4], y[4];
    load_values(x, v, depth, warp);
    const float *weights = decays.writing + depth + lane_column();
    UNROLL for (int i = 0; i < 4 && DECAYS; i++) {
      if constexpr (is_half<T>) {
        float2 pair = unpack<Choose<is_half<T>, T, bf16>>(x[i]);
        x[i] = pack<T>(pair.x * weights[i / 2 * 8], pair.y * weights[i / 2 * 8 + 1]);
      } else {
        x[i] = __float_as_uint(__uint_as_float(x[i]) * weights[i / 2]);
      }
    }
    UNROLL for (int block = 0; block < D / 8; block += 2) {
      load_columns<false>(y, k, depth, 8 * block);
      multiply_add_short((is_half<T> ? state : added) + block, added + block, x, y);
    }
  }
  add_small(state, added);
}
