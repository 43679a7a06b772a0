// Philox 4x32, the counter-based generator of Salmon et al. (2011). The host and the GPU draw the same numbers.
#pragma once
#include "kernels/common/shared.h"

// What one random op draws from: the generator's seed, and how many ops drew from it before.
typedef struct {
  uint64_t seed, offset;
} tide_key;

typedef struct {
  uint32_t word[4];
} tide_bits;

// Seven rounds are the fewest that pass BigCrush. Dropout runs inside hot loops and takes no more.
enum { TIDE_PHILOX_ROUNDS = 10, TIDE_DROPOUT_ROUNDS = 7, TIDE_DROPOUT_GROUP = 8 };

TIDE_INLINE tide_bits tide_philox(tide_key key, uint64_t counter, int rounds) {
  uint32_t a = (uint32_t)counter, b = (uint32_t)(counter >> 32), c = (uint32_t)key.offset,
           d = (uint32_t)(key.offset >> 32);
  uint32_t low = (uint32_t)key.seed, high = (uint32_t)(key.seed >> 32);
  for (int round = 0; round < rounds; round++, low += 0x9E3779B9U, high += 0xBB67AE85U) {
    uint64_t first = (uint64_t)a * 0xD2511F53U, second = (uint64_t)c * 0xCD9E8D57U;
    a = (uint32_t)(second >> 32) ^ b ^ low;
    b = (uint32_t)second;
    c = (uint32_t)(first >> 32) ^ d ^ high;
    d = (uint32_t)first;
  }
  tide_bits bits = {{a, b, c, d}};
  return bits;
}

// Each element gets 16 bits, so one draw decides a group of eight.
typedef struct {
  const tide_key *key; // NULL for no dropout
  uint32_t threshold;  // an element whose bits are below this is dropped
  double scale;        // of those kept
} tide_dropout;

TIDE_INLINE tide_bits tide_dropout_bits(tide_key key, int64_t group) {
  return tide_philox(key, (uint64_t)group, TIDE_DROPOUT_ROUNDS);
}

TIDE_INLINE bool tide_kept(tide_bits bits, int member, uint32_t threshold) {
  uint32_t word = member < 4 ? bits.word[member < 2 ? 0 : 1] : bits.word[member < 6 ? 2 : 3];
  return (member % 2 ? word >> 16 : word & 0xffff) >= threshold;
}
