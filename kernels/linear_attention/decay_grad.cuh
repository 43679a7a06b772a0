// The decay's gradient as the scans for dq and dk make it, by the rule of linear_attention.h. Each warp sums a chunk's
// terms over its own columns, and then one warp joins these shares.
#pragma once
#include "kernels/linear_attention/decays.cuh"
#include "kernels/linear_attention/params.h"

using Operand = uint32_t[CHUNK / DEPTH][4]; // a warp's columns of a chunk, as load_values gives them
using Shares = float[WARPS][CHUNK];

TIDE_INLINE bool ends_piece(const linear_sequence &s, int row) {
  return (row + CHUNK) % LINEAR_PIECE == 0 || row + CHUNK >= s.length;
}

// Forwards, it keeps the state after a piece. In reverse, it gives this thread's part of the dot product with that.
TIDE_INLINE float meet_checkpoint(const State &state, const linear_scan_params &p, const linear_sequence &s, int head,
                                  int row) {
  if (!ends_piece(s, row)) return 0;
  i64 checkpoint = (s.first_piece + row / LINEAR_PIECE) * p.heads + head;
  float product = 0;
  UNROLL for (int first = 0; first < D / 2; first += VECTOR) {
    float values[VECTOR];
    i64 offset = register_offset<VECTOR>(checkpoint, first);
    if (REVERSE) load<T>(values, p.checkpoints, offset);
    UNROLL for (int i = 0; i < VECTOR; i++) {
      float own = state[(first + i) / 4][i % 4];
      if (REVERSE) product += values[i] * own;
      values[i] = own;
    }
    if (!REVERSE) store<T>(p.checkpoints, offset, values);
  }
  return product;
}

// Two lanes each take half of COUNT sums, which needs far fewer shuffles than if both took all.
template <int COUNT, int DISTANCE> TIDE_INLINE void trade_halves(float *sums) {
  bool upper = threadIdx.x & DISTANCE;
  UNROLL for (int i = 0; i < (COUNT + 1) / 2; i++) {
    float low = sums[i], high = sums[i + COUNT / 2];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, DISTANCE);
  }
}

// The product at a piece's edge goes with the chunk's last token, where the running sum starts.
TIDE_INLINE void share_terms(float (&share)[CHUNK], const Output &out, const Operand &partner, float edge) {
  constexpr int COUNT = CHUNK / 4;
  float sums[COUNT] = {};
  UNROLL for (int block = 0; block < CHUNK / 8; block++) {
    UNROLL for (int lower = 0; lower < 2; lower++) {
      const uint32_t *x = partner[8 * block / DEPTH] + lower;
      float2 pair = is_half<T> ? unpack<Choose<is_half<T>, T, bf16>>(x[block % 2 * 2])
                               : float2{__uint_as_float(x[0]), __uint_as_float(x[2])};
      sums[2 * block] += pair.x * out[block][2 * lower], sums[2 * block + 1] += pair.y * out[block][2 * lower + 1];
    }
  }
  if (REVERSE) edge = team_sum<4>(edge), sums[COUNT - 1] -= lane_column() == 6 ? edge : 0;
  trade_halves<COUNT, 16>(sums), trade_halves<COUNT / 2, 8>(sums), trade_halves<COUNT / 4, 4>(sums);
  UNROLL for (int i = 0; i < (COUNT + 7) / 8; i++) {
    int index = lane_row() * COUNT / 8 + i;
    if (lane_row() * COUNT % 8 == 0) share[index / 2 * 8 + lane_column() + index % 2] = sums[i];
  }
}

// What join_terms starts from. It is read early, to hide the wait.
TIDE_INLINE float2 earlier_terms(const linear_scan_params &p, const linear_sequence &s, int head, int row) {
  return REVERSE != p.adds_to_terms ? load_tokens(p.terms, s, head, row) : float2{};
}

// One warp calls it for each chunk in turn. `later` carries the gradient from one call to the next.
TIDE_INLINE void join_terms(const Shares &shares, float2 terms, float &later, const linear_scan_params &p,
                            const linear_sequence &s, int head, int row) {
  int lane = threadIdx.x % WARP, token = 2 * lane;
  UNROLL for (int warp = 0; warp < WARPS && token < CHUNK; warp++) {
    terms.x += REVERSE ? -shares[warp][token] : shares[warp][token];
    terms.y += REVERSE ? -shares[warp][token + 1] : shares[warp][token + 1];
  }
  if (REVERSE) {
    float sum = terms.x + terms.y;
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      float next = __shfl_down_sync(ALL_LANES, sum, distance);
      if (lane + distance < WARP) sum += next;
    }
    if (!ends_piece(s, row)) sum += later;
    later = __shfl_sync(ALL_LANES, sum, 0);
    float2 before = p.adds_to_terms ? load_tokens(p.decay_grad, s, head, row) : float2{};
    terms = {before.x + sum, before.y + (sum - terms.x)};
  }
  const linear_rows &to = REVERSE ? p.decay_grad : p.terms;
  i64 offset = linear_row_offset(&to, &s, row + token, head);
  if (token < CHUNK && row + token < s.length) store_one<f32>(to.data, offset, terms.x);
  if (token < CHUNK && row + token + 1 < s.length) store_one<f32>(to.data, offset + to.row, terms.y);
}
