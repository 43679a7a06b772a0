// Reduces the middle axis of [before,length,after], in pieces.
//
// `lanes` threads share one column of one piece. With ALONG, they are neighbours and a vector holds WIDTH entries of
// that column. Without it, neighbouring threads take neighbouring columns, WIDTH at a time. Either way loads coalesce.
#include "kernels/common/device.cuh"
#include "kernels/reduce/unbounded.h"

constexpr bool ADDS = KIND == REDUCE_SUM || KIND == REDUCE_SQUARES;

struct Partial {
  ACC value;
  i64 index;
};

TIDE_INLINE Partial identity() {
  if (ADDS || KIND == REDUCE_PROD) return {KIND == REDUCE_PROD, 0};
  if constexpr (is_floating<ACC>) return {ACC(KIND == REDUCE_MAX ? -INFINITY : INFINITY), INT64_MAX};
  return {ACC(KIND == REDUCE_MAX ? INT64_MIN : INT64_MAX), INT64_MAX};
}

TIDE_INLINE Partial combine(Partial a, Partial b) {
  if (ADDS) return {a.value + b.value, 0};
  if (KIND == REDUCE_PROD) return {a.value * b.value, 0};
  return REDUCE_BEATS(KIND, b.value, INDEXED ? b.index : 0, a.value, INDEXED ? a.index : 0) ? b : a;
}

KERNEL(reduce, reduce_params, REDUCE_THREADS) {
  constexpr int OUTPUTS = ALONG ? 1 : WIDTH, STEP = ALONG ? WIDTH : 1, BATCH = 4;
  int block_columns = REDUCE_THREADS / p.lanes, lane_stride = ALONG ? 1 : block_columns;
  int lane = ALONG ? threadIdx.x % p.lanes : threadIdx.x / block_columns;
  unsigned groups = gridDim.x / unsigned(p.pieces), piece = blockIdx.x / groups;
  i64 column =
      (i64(blockIdx.x % groups) * block_columns + (ALONG ? threadIdx.x / p.lanes : threadIdx.x % block_columns)) *
      OUTPUTS;
  i64 slab = column / p.after, inner = column - slab * p.after;
  i64 base = slab * p.x.stride[0] + inner * p.x.stride[2];
  i64 end = slab < p.before ? tide_min(p.length, (piece + 1) * p.piece_length) : 0;

  ACC centres[OUTPUTS];
  UNROLL for (int i = 0; i < OUTPUTS; i++) centres[i] = CENTRED && slab < p.before ? p.centres[column + i] : 0;
  Partial partial[WIDTH]; // one for each place in a vector, so that no addition waits for its neighbour
  UNROLL for (int i = 0; i < WIDTH; i++) partial[i] = identity();
  auto accumulate_vector = [&](const Vector<X, WIDTH> &vector, i64 at) {
    ACC values[WIDTH];
    widen(values, vector);
    UNROLL for (int i = 0; i < WIDTH; i++) {
      i64 index = ALONG ? at + i : at;
      if (INDEXED && p.x_indices) index = p.x_indices[base + at * p.x.stride[1] + i];
      ACC value = CENTRED ? values[i] - centres[i % OUTPUTS] : values[i];
      partial[i] = combine(partial[i], {KIND == REDUCE_SQUARES ? value * value : value, index});
    }
  };
  i64 at = piece * p.piece_length + lane * STEP, step = p.lanes * STEP;
  // The loads of a batch go out before any is used, as one at a time would leave the memory idle.
  for (; at + (BATCH - 1) * step < end; at += BATCH * step) {
    Vector<X, WIDTH> vectors[BATCH];
    UNROLL for (int k = 0; k < BATCH; k++) vectors[k] =
        fetch<X, WIDTH>(p.x.data, base + (at + k * step) * p.x.stride[1]);
    UNROLL for (int k = 0; k < BATCH; k++) accumulate_vector(vectors[k], at + k * step);
  }
  for (; at < end; at += step) accumulate_vector(fetch<X, WIDTH>(p.x.data, base + at * p.x.stride[1]), at);
  UNROLL for (int i = OUTPUTS; i < WIDTH; i++) partial[0] = combine(partial[0], partial[i]);

  // A tree over the lanes. Each level has its own slots, so one barrier for each is enough.
  __shared__ ACC values[OUTPUTS][REDUCE_THREADS];
  __shared__ i64 indices[OUTPUTS][INDEXED ? REDUCE_THREADS : 1];
  for (int half = p.lanes / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
      if (lane < half || lane >= 2 * half) continue;
      values[i][threadIdx.x] = partial[i].value;
      if (INDEXED) indices[i][threadIdx.x] = partial[i].index;
    }
    __syncthreads();
    int partner = threadIdx.x + half * lane_stride;
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
      if (lane < half) partial[i] = combine(partial[i], {values[i][partner], INDEXED ? indices[i][partner] : 0});
    }
  }
  if (lane > 0 || slab >= p.before) return;

  i64 first_output = (slab * p.pieces + piece) * p.after + inner;
  auto write = [&](int i, ACC value) {
    i64 offset = first_output + i;
    store_one<OUT>(p.values, offset, p.accumulate ? value + load_one<OUT, ACC>(p.values, offset) : value);
  };
  unsigned out_of_range = 0; // a bit for each output
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    ACC value = partial[i].value;
    if (is_floating<ACC>) out_of_range |= left_range(KIND, is_same<X, f64>, value) << i;
    if (p.divisor != 1) value /= ACC(p.divisor);
    if (KIND == REDUCE_SQUARES && p.root) value = sqrt(f64(value));
    if (!(out_of_range >> i & 1)) write(i, value);
    if (INDEXED) p.indices[first_output + i] = partial[i].index;
  }
  // Rare, so one thread does it alone, which needs no barrier and leaves the loops above as they are.
  for (; out_of_range; out_of_range &= out_of_range - 1) {
    int i = __ffs(out_of_range) - 1;
    ACC first_total = 0;
    UNROLL for (int k = 0; k < OUTPUTS; k++) first_total = k == i ? partial[k].value : first_total;
    double centre = CENTRED ? p.centres[column + i] : 0;
    unbounded total = {KIND == REDUCE_PROD, 0};
    at = piece * p.piece_length;
    auto entry = [&] { return load_one<X, double>(p.x.data, base + at * p.x.stride[1] + i); };
#pragma unroll 1
    while (at < end && unbounded_include(&total, KIND, entry(), centre)) at++;
    write(i, at < end ? first_total : ACC(unbounded_result(total, p.divisor, p.root)));
  }
}
