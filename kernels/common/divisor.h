// The GPU has no integer division, so it divides a 31-bit number by a multiplication that the host prepared.
#pragma once
#include "kernels/common/shared.h"

typedef struct {
  int64_t size;
  uint32_t multiplier, shift;
} tide_divisor;

#ifdef __CUDACC__
// Leaves the quotient in `number`, and gives the remainder.
template <class Index> TIDE_INLINE Index divide(Index &number, const tide_divisor &by) {
  Index whole = number;
  number = sizeof(Index) == 4 ? (__umulhi(whole, by.multiplier) + whole) >> by.shift : whole / by.size;
  return whole - number * Index(by.size);
}
#else
static inline tide_divisor tide_divisor_of(int64_t size) {
  if (size > INT32_MAX) return (tide_divisor){size};
  uint32_t shift = size > 1 ? 64 - (uint32_t)__builtin_clzll((uint64_t)size - 1) : 0;
  return (tide_divisor){size, (uint32_t)((((1ULL << shift) - (uint64_t)size) << 32) / (uint64_t)size + 1), shift};
}
#endif
