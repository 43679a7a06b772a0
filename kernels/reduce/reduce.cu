// Reduces the middle axis of [before,length,after], in pieces.
//
// A team of threads shares one column of one piece. With ALONG, the team's threads are neighbours and a vector holds
// WIDTH entries of that column. Without it, neighbouring threads take neighbouring columns, WIDTH at a time.
#include "kernels/common/device.cuh"
#include "kernels/reduce/params.h"

struct Partial {
  ACC value;
  i64 index;
};

TIDE_SHARED Partial identity() {
  if (KIND == REDUCE_SUM || KIND == REDUCE_PROD) return {KIND == REDUCE_PROD, 0};
  if constexpr (is_floating<ACC>) return {ACC(KIND == REDUCE_MAX ? -INFINITY : INFINITY), INT64_MAX};
  return {ACC(KIND == REDUCE_MAX ? INT64_MIN : INT64_MAX), INT64_MAX};
}

TIDE_SHARED Partial combine(Partial a, Partial b) {
  if (KIND == REDUCE_SUM) return {a.value + b.value, 0};
  if (KIND == REDUCE_PROD) return {a.value * b.value, 0};
  return REDUCE_BEATS(KIND, b.value, INDEXED ? b.index : 0, a.value, INDEXED ? a.index : 0) ? b : a;
}

KERNEL(reduce, reduce_params, REDUCE_THREADS) {
  constexpr int OUTPUTS = ALONG ? 1 : WIDTH, STEP = ALONG ? WIDTH : 1, BATCH = 4;
  int teams = REDUCE_THREADS / p.team, mate_distance = ALONG ? 1 : teams;
  int member = ALONG ? threadIdx.x % p.team : threadIdx.x / teams;
  unsigned groups = gridDim.x / unsigned(p.pieces), piece = blockIdx.x / groups;
  i64 column = (i64(blockIdx.x % groups) * teams + (ALONG ? threadIdx.x / p.team : threadIdx.x % teams)) * OUTPUTS;
  i64 slab = column / p.after, inner = column - slab * p.after;
  i64 base = slab * p.x.stride[0] + inner * p.x.stride[2];
  i64 end = slab < p.before ? tide_min(p.length, (piece + 1) * p.piece_length) : 0;

  Partial partial[WIDTH];
  UNROLL for (int i = 0; i < WIDTH; i++) partial[i] = identity();
  auto absorb = [&](const Vector<X, WIDTH> &vector, i64 at) {
    ACC values[WIDTH];
    widen(values, vector);
    UNROLL for (int i = 0; i < WIDTH; i++) {
      i64 index = ALONG ? at + i : at;
      if (INDEXED && p.x_indices) index = p.x_indices[base + at * p.x.stride[1] + i];
      partial[i] = combine(partial[i], {values[i], index});
    }
  };
  i64 at = piece * p.piece_length + member * STEP, step = p.team * STEP;
  for (; at + (BATCH - 1) * step < end; at += BATCH * step) {
    Vector<X, WIDTH> vectors[BATCH];
    UNROLL for (int k = 0; k < BATCH; k++) vectors[k] =
        fetch<X, WIDTH>(p.x.data, base + (at + k * step) * p.x.stride[1]);
    UNROLL for (int k = 0; k < BATCH; k++) absorb(vectors[k], at + k * step);
  }
  for (; at < end; at += step) absorb(fetch<X, WIDTH>(p.x.data, base + at * p.x.stride[1]), at);
  UNROLL for (int i = OUTPUTS; i < WIDTH; i++) partial[0] = combine(partial[0], partial[i]);

  __shared__ ACC values[OUTPUTS][REDUCE_THREADS];
  __shared__ i64 indices[OUTPUTS][INDEXED ? REDUCE_THREADS : 1];
  for (int half = p.team / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
      if (member < half || member >= 2 * half) continue;
      values[i][threadIdx.x] = partial[i].value;
      if (INDEXED) indices[i][threadIdx.x] = partial[i].index;
    }
    __syncthreads();
    int mate = threadIdx.x + half * mate_distance;
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
      if (member < half) partial[i] = combine(partial[i], {values[i][mate], INDEXED ? indices[i][mate] : 0});
    }
  }
  if (member > 0 || slab >= p.before) return;
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    i64 offset = (slab * p.pieces + piece) * p.after + inner + i;
    ACC value = p.divisor == 1 ? partial[i].value : partial[i].value / ACC(p.divisor);
    store_one<OUT>(p.values, offset, p.accumulate ? value + load_one<OUT, ACC>(p.values, offset) : value);
    if (INDEXED) p.indices[offset] = partial[i].index;
  }
}
