#ifndef TIDE_SORT_PARAMS_H
#define TIDE_SORT_PARAMS_H

#include "kernels/common/shared.h"

enum { SORT_THREADS = 1024, SORT_CHUNK = 2 * SORT_THREADS };

// Rows are padded to a power of two, and laid end to end in `keys` and `indices`.
typedef struct {
  tide_strided x;
  uint64_t *keys;
  int64_t *indices;
  int64_t length, padded, count;
  int64_t run, distance; // where in the sorting network this launch starts
  int descending;
} sort_params;

// Keys order as their values do, with NaN above all and both zeros alike.
TIDE_INLINE uint64_t sort_key_of_real(double value) {
  union {
    double value;
    uint64_t bits;
  } number = {value == 0 ? 0 : value};
  return value != value ? ~0ULL : number.bits >> 63 ? ~number.bits : number.bits | 1ULL << 63;
}

TIDE_INLINE uint64_t sort_key_of_integer(int64_t value) { return (uint64_t)value ^ 1ULL << 63; }

#endif
