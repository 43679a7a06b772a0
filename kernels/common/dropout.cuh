#pragma once
#include "kernels/common/device.cuh"
#include "kernels/common/philox.h"

// Drops from N elements that start at `first` in the tensor's row-major order. N is 1, or a whole group.
template <int N, class Real> TIDE_INLINE void drop(Real (&values)[N], const tide_dropout &dropout, i64 first) {
  static_assert(N == 1 || N == TIDE_DROPOUT_GROUP);
  tide_bits bits = tide_dropout_bits(*dropout.key, uint64_t(first) / TIDE_DROPOUT_GROUP);
  UNROLL for (int i = 0; i < N; i++) {
    int member = N == 1 ? int(first % TIDE_DROPOUT_GROUP) : i;
    values[i] = tide_kept(bits, member, dropout.threshold) ? values[i] * Real(dropout.scale) : 0;
  }
}
