// How both add_norm kernels walk a row. A TEAM of threads owns it, and each takes every TEAM-th vector of WIDTH
// elements. With TURNS above 0 that many vectors cover the row and stay in registers. A wider row has TURNS 0, and is
// read again for each pass.
#pragma once
#include "kernels/add_norm/params.h"
#include "kernels/common/dropout.cuh"

struct None;
template <class T> constexpr bool given = !is_same<T, None>;

constexpr int TEAMS = THREADS / TEAM, SLOTS = TURNS > 0 ? TURNS : 1;
constexpr bool CACHED = TURNS > 0;
using Values = REAL[WIDTH];

// Calls visit(slot, column) for this thread's vectors.
template <class Visit> TIDE_SHARED void each_vector(const add_norm_params &p, bool active, Visit visit) {
  int first = threadIdx.x % TEAM * WIDTH;
  if constexpr (CACHED) {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      if (active && first + turn * TEAM * WIDTH < int(p.columns)) visit(turn, first + turn * TEAM * WIDTH);
    }
  } else {
    for (i64 column = first; active && column < p.columns; column += TEAM * WIDTH) visit(0, column);
  }
}

template <class T> TIDE_SHARED void load_or(Values &to, const void *base, i64 offset, REAL otherwise) {
  if constexpr (given<T>) {
    load<T>(to, base, offset);
  } else {
    UNROLL for (int i = 0; i < WIDTH; i++) to[i] = otherwise;
  }
}

template <class T> TIDE_SHARED void store_if_given(void *base, i64 offset, const Values &from) {
  if constexpr (given<T>) store<T>(base, offset, from);
}
