// How the warps of a scan hold a state and a chunk of tokens, and move them. The kernel defines T, WARPS, CHUNK (16, 32
// or 64) and D, the rows of the state.
//
// A block has SLICE columns of v, and each warp 16 of them. A warp holds its part of the state and of the output
// transposed, so that the state is a left operand and stays in registers. `Params` has linear_scan_params's names.
#pragma once
#include "kernels/common/mma.cuh"
#include "kernels/sequences/linear_rows.h"

constexpr int SLICE = 16 * WARPS;

using Values = SharedTile<CHUNK, SLICE>;
using State = float[D / 8][4];
using Output = float[CHUNK / 8][4];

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

// The sums from column `depth` on, as a left operand.
template <int BLOCKS> TIDE_INLINE void as_operand(uint32_t (&to)[4], const float (&sums)[BLOCKS][4], int depth) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float *pair = sums[depth / 8 + (is_half<T> ? i / 2 : 0)] + 2 * (i % 2);
    to[i] = is_half<T> ? pack<T>(pair[0], pair[1]) : __float_as_uint(pair[i / 2]);
  }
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
      low = transposed(low), high = transposed(high);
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
