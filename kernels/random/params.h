#pragma once
#include "kernels/common/philox.h"

enum { RANDOM_UNIFORM, RANDOM_NORMAL, RANDOM_INTEGER };
enum { FILL_DRAWS = 4 };

typedef struct {
  tide_key *state, *key;
} key_params;

typedef struct {
  void *out;
  const tide_key *key;
  int64_t count, low, range;
  int precision; // bits of a uniform value; with more than its dtype holds, one could round up to 1
} fill_params;

typedef struct {
  const void *x;
  void *out;
  int64_t count;
  tide_dropout dropout;
} dropout_params;

typedef struct {
  const double *cumulative, *uniform; // [rows,choices] and [rows,draws]
  int64_t *out;
  int64_t count, choices, draws;
  tide_fault_site fault;
} draw_params;

TIDE_INLINE void random_advance(const key_params *p) {
  *p->key = *p->state;
  p->state->offset++;
}

// One draw of the generator makes two values. This is the 64 bits of one.
TIDE_INLINE uint64_t random_half(tide_bits bits, int which) {
  return which ? (uint64_t)bits.word[3] << 32 | bits.word[2] : (uint64_t)bits.word[1] << 32 | bits.word[0];
}

TIDE_INLINE double random_uniform(uint64_t bits, int precision) {
  return (double)(bits >> (64 - precision) << (53 - precision)) * 0x1p-53;
}

TIDE_INLINE int64_t random_integer(const fill_params *p, uint64_t bits) {
#ifdef __CUDACC__
  return p->low + (int64_t)__umul64hi(bits, p->range);
#else
  return p->low + (int64_t)((__uint128_t)bits * (uint64_t)p->range >> 64);
#endif
}

// The first choice whose running sum passes a uniform share of the total.
TIDE_INLINE void random_draw(const draw_params *p, int64_t i) {
  const double *sums = p->cumulative + i / p->draws * p->choices;
  double total = sums[p->choices - 1], goal = p->uniform[i] * total;
  if (!(total > 0 && total < INFINITY)) tide_report(p->fault, i / p->draws + 1, p->count / p->draws);
  int64_t low = 0, high = p->choices - 1;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (sums[middle] > goal)
      high = middle;
    else
      low = middle + 1;
  }
  p->out[i] = low;
}
