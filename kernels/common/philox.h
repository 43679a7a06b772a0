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

TIDE_INLINE tide_bits tide_philox_start(uint64_t offset, uint64_t counter) {
  tide_bits bits = {{(uint32_t)counter, (uint32_t)(counter >> 32), (uint32_t)offset, (uint32_t)(offset >> 32)}};
  return bits;
}

TIDE_INLINE uint32_t tide_round_key(uint64_t seed, int round, int half) {
  return (uint32_t)(seed >> 32 * half) + (uint32_t)round * (half ? 0xBB67AE85U : 0x9E3779B9U);
}

TIDE_INLINE tide_bits tide_philox_round(tide_bits x, uint32_t low_key, uint32_t high_key) {
  uint64_t first = (uint64_t)x.word[0] * 0xD2511F53U, second = (uint64_t)x.word[2] * 0xCD9E8D57U;
  tide_bits bits = {{(uint32_t)(second >> 32) ^ x.word[1] ^ low_key, (uint32_t)second,
                     (uint32_t)(first >> 32) ^ x.word[3] ^ high_key, (uint32_t)first}};
  return bits;
}

TIDE_INLINE tide_bits tide_philox_mix(tide_bits bits, uint64_t seed, int rounds) {
  for (int round = 0; round < rounds; round++)
    bits = tide_philox_round(bits, tide_round_key(seed, round, 0), tide_round_key(seed, round, 1));
  return bits;
}

TIDE_INLINE tide_bits tide_philox(tide_key key, uint64_t counter, int rounds) {
  return tide_philox_mix(tide_philox_start(key.offset, counter), key.seed, rounds);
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
