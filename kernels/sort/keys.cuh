// Elements of type X move as their bits, so that they come out unchanged, and are compared by their keys.
#pragma once
#include "kernels/common/device.cuh"
#include "kernels/sort/params.h"

constexpr int DIGITS = sizeof(X);
using Key = Choose<DIGITS == 8, uint64_t, uint32_t>;
using Bits = Choose<DIGITS == 1, uint8_t, Choose<DIGITS == 2, uint16_t, Key>>;
constexpr Key SIGN = Key(1) << (8 * DIGITS - 1), LAST_KEY = SIGN | (SIGN - 1);

#define PRECISION_OF(id, name, bytes, kind, digits, ...) is_same<X, name> ? (digits):
constexpr int PRECISION = TIDE_DTYPE_TABLE(PRECISION_OF) 0;
// The bits of the largest real: infinity, where X has one.
constexpr Key LARGEST = is_same<X, f8e4m3> ? TIDE_E4M3_MOST : SIGN - (Key(1) << (PRECISION - 1));

// Keys rise as values do, or as they fall, with NaN above all and both zeros alike. The lowest value has 0.
TIDE_INLINE Key key_of(Key bits, bool descending) {
  Key key = PRECISION == 8 * DIGITS ? bits : bits ^ SIGN;
  if constexpr (is_floating<X>) {
    Key size = bits & (SIGN - 1);
    key = size > LARGEST ? LAST_KEY : bits & SIGN ? LARGEST - size : LARGEST + size;
  }
  return key ^ (descending ? LAST_KEY : 0);
}

TIDE_INLINE const Bits *row_of(const sort_params &p, i64 row) {
  return static_cast<const Bits *>(p.x) + row * p.length;
}

TIDE_INLINE i64 origin_of(const sort_params &p, i64 row, i64 index) {
  return p.origins ? p.origins[row * p.length + index] : index;
}

// Makes the element at `index` of a row the result at `place`.
TIDE_INLINE void emit(const sort_params &p, i64 row, i64 index, i64 place) {
  if (p.values) static_cast<Bits *>(p.values)[row * p.kept + place] = row_of(p, row)[index];
  if (p.indices) p.indices[row * p.kept + place] = origin_of(p, row, index);
}

// Where a thread's item lies in a tile: each warp has a stretch, and deals it out to its lanes in turn.
template <int COUNT> TIDE_INLINE int tile_index(int item) {
  return threadIdx.x / WARP * (WARP * COUNT) + threadIdx.x % WARP + item * WARP;
}

// Bits with the last key, to fill a tile. They come after every element, so they stay last.
TIDE_INLINE Key padding(bool descending) {
  if (!is_floating<X>) return key_of(LAST_KEY, descending); // an integer's key is its own inverse
  return descending ? SIGN | LARGEST : LAST_KEY;            // the lowest real, or NaN
}

template <int COUNT> TIDE_INLINE void load_tile(Key (&bits)[COUNT], const Bits *from, int count, bool descending) {
  int first = tile_index<COUNT>(0);
  UNROLL for (int i = 0; i < COUNT; i++) bits[i] =
      i * WARP < count - first ? from[first + i64(i) * WARP] : padding(descending);
}

TIDE_INLINE int lanes_before(unsigned lanes) { return __popc(lanes & ((1U << threadIdx.x % WARP) - 1)); }
