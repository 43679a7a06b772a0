// How the kernels find an entry's index and its place in each tensor, and write it to the table.
#pragma once
#include "kernels/common/device.cuh"
#include "kernels/index/params.h"

struct Position {
  COUNTER outer, entry, column;
};

TIDE_INLINE i64 offset_in(const tide_strided &x, Position at, i64 entry) {
  return at.outer * x.stride[0] + entry * x.stride[1] + (WIDTH > 1 ? at.column : at.column * x.stride[2]);
}

TIDE_INLINE i64 index_at(const index_params &p, Position at, i64 entry) {
  if (WIDTH > 1) at.column = 0;
  return load_one<INDEX, i64>(p.index.data, offset_in(p.index, at, entry));
}

TIDE_INLINE bool in_range(const index_params &p, i64 id) { return uint64_t(id) < uint64_t(p.limit); }

template <class T, int N> TIDE_INLINE void put(T *to, T (&values)[N]) {
  if constexpr (!ADD) {
    store<T>(to, 0, values);
  } else if constexpr (is_same<T, f32> && N == 4) {
    atomic_add(to, values);
  } else if constexpr (is_same<T, i64>) {
    UNROLL for (int i = 0; i < N; i++) atomicAdd(reinterpret_cast<uint64_t *>(to) + i, values[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) atomicAdd(to + i, values[i]);
  }
}
