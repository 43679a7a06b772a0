// The steps of a scan over one chunk of tokens, through mma.sync. The kernel defines T, WARPS, CHUNK (16, 32 or 64) and
// D, the rows of the state.
//
// A block has SLICE columns of v, and each warp 16 of them. A warp holds its part of the state and of the output
// transposed, so that the state is a left operand and stays in registers. `Params` has linear_scan_params's names.
#pragma once
#include "kernels/common/mma.cuh"
#include "kernels/sequences/linear_rows.h"

constexpr int SLICE = 16 * WARPS, SQUARES = CHUNK / 16;
constexpr float LEAST_DECAY = -110; // its exponential is already 0

using Keys = SharedTile<CHUNK, D>;
using Values = SharedTile<CHUNK, SLICE>;
using Scores = SharedTile<CHUNK, CHUNK>;
using State = float[D / 8][4];
using Output = float[CHUNK / 8][4];

// In f32, short sums are kept apart on the tensor cores and then joined with proper rounding.
template <int BLOCKS> TIDE_INLINE void add_small(float (&sums)[BLOCKS][4], const float (&small)[BLOCKS][4]) {
  UNROLL for (int i = 0; i < 4 * BLOCKS && !is_half<T>; i++) sums[i / 4][i % 4] += small[i / 4][i % 4];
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

// A right operand whose columns are the inner dimension, in the order that load_columns gives a left one.
template <class Tile> TIDE_INLINE void load_rows(uint32_t (&to)[4], const Tile &tile, int row, int column) {
  if constexpr (is_half<T>) {
    load_square<false, false>(to, tile, row, column);
  } else {
    UNROLL for (int side = 0; side < 2; side++) {
      uint2 pair = *reinterpret_cast<const uint2 *>(&tile.at[row + lane_row() + 8 * side][column + lane_column()]);
      to[2 * side] = pair.x, to[2 * side + 1] = pair.y;
    }
  }
}

// Which of its warp's 16 columns a lane has in the upper or the lower half of a strip. In f32 the two are neighbours,
// so that they move together.
TIDE_INLINE int own_column(int lower) { return is_half<T> ? lane_row() + 8 * lower : 2 * lane_row() + lower; }

// A warp's columns of v as a left operand, with tokens as the inner dimension.
TIDE_INLINE void load_values(uint32_t (&to)[4], const Values &v, int token, int warp) {
  if constexpr (is_half<T>) {
    load_columns<true>(to, v, token, 16 * warp);
  } else {
    UNROLL for (int next = 0; next < 2; next++) {
      uint2 pair = *reinterpret_cast<const uint2 *>(&v.at[token + lane_column() + next][16 * warp + own_column(0)]);
      to[2 * next] = pair.x, to[2 * next + 1] = pair.y;
    }
  }
}

// What the tokens before this chunk give to its output.
template <bool DECAYS>
TIDE_INLINE void read_state(Output &out, const State &state, const Keys &q, const Decays &decays, float scale) {
  Output small = {};
  UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
    uint32_t x[4], y[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const float *pair = state[depth / 8 + (is_half<T> ? i / 2 : 0)] + 2 * (i % 2);
      x[i] = is_half<T> ? pack<T>(pair[0], pair[1]) : __float_as_uint(pair[i / 2]);
    }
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

// Stores `rows` tokens of a warp's columns, of which `columns` exist. Each token's lanes write 32 bytes together.
template <class Params>
TIDE_INLINE void store_output(const Params &p, const Output &out, i64 offset, int rows, int columns) {
  if (is_half<T> && !p.wide_out) {
    bool odd = threadIdx.x % 2;
    int column = lane_column() + (odd ? 6 : 0);
    T *to = static_cast<T *>(p.out.data) + offset + lane_row() * p.out.row + column;
    UNROLL for (int block = 0; block < CHUNK / 8; block++, to += 8 * p.out.row) {
      uint32_t low = pack<T>(out[block][0], out[block][1]), high = pack<T>(out[block][2], out[block][3]);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
      uint32_t got = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (8 * block + lane_row() < rows && column < columns)
        *reinterpret_cast<uint2 *>(to) = {odd ? got : low, odd ? high : got};
    }
    return;
  }
  float *first = static_cast<float *>(p.out.data) + offset + lane_column() * p.out.row;
  if (!is_half<T> && (p.value_size | p.out.head) % 2 == 0 && !p.adds_to_out) {
    UNROLL for (int i = 0; i < CHUNK / 4; i++) {
      int token = i / 2 * 8 + i % 2;
      if (token + lane_column() < rows && own_column(0) < columns)
        *reinterpret_cast<float2 *>(first + token * p.out.row + own_column(0)) = {out[i / 2][i % 2],
                                                                                  out[i / 2][i % 2 + 2]};
    }
    return;
  }
  UNROLL for (int block = 0; block < CHUNK / 8; block++, first += 8 * p.out.row) {
    UNROLL for (int i = 0; i < 4; i++) {
      float *to = first + i % 2 * p.out.row + own_column(i / 2);
      if (8 * block + lane_column() + i % 2 < rows && own_column(i / 2) < columns)
        *to = p.adds_to_out ? *to + out[block][i] : out[block][i];
    }
  }
}

// Loads or stores the warp's columns of a state, which start at `column`.
template <bool STORE, class Params>
TIDE_INLINE void move_state(State &state, const Params &p, const tide_heads &states, i64 index, int head, int column) {
  if (!states.data) return;
  const i64 *stride = states.stride;
  constexpr int APART = is_half<T> ? 8 : 1;
  column += own_column(0);
  float *first = static_cast<float *>(states.data) + index * stride[0] + head * stride[1] + lane_column() * stride[2] +
                 column * stride[3];
  UNROLL for (int block = 0; block < D / 8; block++, first += 8 * stride[2]) {
    asm volatile("" : "+l"(first)); // or all the addresses are worked out early, and fill the registers
    UNROLL for (int i = 0; i < 4; i++) {
      float *at = first + i % 2 * stride[2] + i / 2 * APART * stride[3];
      if (8 * block + lane_column() + i % 2 >= p.size || column + i / 2 * APART >= p.value_size) continue;
      if (STORE) *at = state[block][i];
      if (!STORE) state[block][i] = *at;
    }
  }
}

// Where element `first` of a thread's state goes, among states that only the same thread of another block reads.
template <int WIDTH> TIDE_INLINE i64 register_offset(i64 state, int first) {
  return (state * (D / 2) + first) * (WARPS * WARP) + threadIdx.x * WIDTH;
}

// A lane's two neighbouring tokens of the chunk at `row` of f32 [B,L,H], or zeros past the sequence.
TIDE_INLINE float2 load_tokens(const linear_rows &x, const linear_sequence &s, int head, int row) {
  int token = threadIdx.x % WARP * 2, rows = token < CHUNK ? s.length - row : 0;
  i64 offset = linear_row_offset(&x, &s, row + token, head);
  return {token < rows ? load_one<f32, float>(x.data, offset) : 0,
          token + 1 < rows ? load_one<f32, float>(x.data, offset + x.row) : 0};
}
