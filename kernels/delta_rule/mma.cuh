// The delta rule in chunks of 16 tokens, for every card. With c the running sum of a chunk's decays in each key
// channel, C its end, and the scale a part of q:
//
//   queries = q exp(c)    erasers = -beta k exp(c)    writers = k exp(C - c)
//   P[i][j] = sum over channels of q[i] k[j] exp(c[i] - c[j]) for j <= i; A likewise of k[i] k[j], for j < i
//   M = (I + beta A)^-1
//
//   U = M (beta V + erasers S)          Z  = M^T (writers G + P^T dO)
//   O = queries S + P U                 G <- exp(C) G + queries^T dO + erasers^T Z
//   S <- exp(C) S + writers^T U
//
// G is the state's gradient, and dV is beta Z. Without CORRECTS there are no erasers, and M and beta are 1.
#pragma once
#include "kernels/common/mma.cuh"
#include "kernels/delta_rule/mma_params.h"

constexpr int CHUNK = DELTA_MMA_CHUNK, PIECE = DELTA_MMA_PIECE;
constexpr int WRITERS = 0, QUERIES = CHUNK, ERASERS = 2 * CHUNK, KEY_ROWS = (2 + CORRECTS) * CHUNK;
constexpr int SCORES = 0, INVERSE = CHUNK;

// What a chunk has that no channel has its own of. It is the same in global and in shared memory.
struct Mix {
  SharedTile<(1 + CORRECTS) * CHUNK, CHUNK> squares;
  float beta[CHUNK], q_scale[CHUNK], k_scale[CHUNK];
};
static_assert(sizeof(Mix) == MIX_BYTES);

// A checkpoint is a state transposed, with each 32 channels so ordered that a lane's eight are neighbours.
TIDE_INLINE int checkpoint_place(int channel) { return (channel & ~30) + (channel & 6) * 4 + (channel & 24) / 4; }

TIDE_INLINE i64 first_piece(const tide_sequences &all, int sequence, const linear_sequence &s) {
  return tide_first_tile(&all, sequence, s.start, PIECE);
}

// Gives a chunk's tokens as a sequence of their own, with all that follow. A spare number gives a length of 0 or less.
TIDE_INLINE linear_sequence tokens_from(const tide_sequences &all, unsigned chunk) {
  unsigned piece = chunk / (PIECE / CHUNK), pieces_each = (all.rows + PIECE - 1) / PIECE;
  int sequence = all.offsets ? tide_bisect(all.offsets, int(all.count), piece, PIECE, 1) : piece / pieces_each;
  if (sequence >= all.count) return {};
  linear_sequence s = linear_sequence_at(&all, sequence);
  i64 row = i64(chunk) * CHUNK - first_piece(all, sequence, s) * PIECE;
  if (row < 0 || row >= s.length) return {};
  s.start += int(row), s.length -= int(row);
  return s;
}

template <class Item> TIDE_INLINE Item *row_of(const linear_rows &x, const linear_sequence &s, int row, int head) {
  return static_cast<Item *>(x.data) + linear_row_offset(&x, &s, row, head);
}

// The hardware's exponential is exact enough for half precision.
TIDE_INLINE float factor_of(float decay) { return exp_for<T>(decay); }
