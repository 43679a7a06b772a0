#pragma once
#include "kernels/common/philox.h"

enum { MASK_THREADS = 256, MASK_RUN = 2 * TIDE_DROPOUT_GROUP };

typedef struct {
  uint8_t *kept;
  const tide_key *key;
  int64_t count;
  uint32_t threshold;
} mask_params;

typedef struct __attribute__((aligned(MASK_RUN))) {
  uint32_t word[MASK_RUN / 4];
} mask_run;

TIDE_INLINE void fill_mask(const mask_params *p, int64_t run) {
  tide_bits low = tide_dropout_bits(*p->key, 2 * run), high = tide_dropout_bits(*p->key, 2 * run + 1);
  mask_run kept = {{0}};
  for (int i = 0; i < MASK_RUN; i++) {
    uint32_t bit = tide_kept(i < TIDE_DROPOUT_GROUP ? low : high, i % TIDE_DROPOUT_GROUP, p->threshold);
    kept.word[i / 4] |= bit << i % 4 * 8;
  }
  int64_t left = p->count - run * MASK_RUN;
  if (left >= MASK_RUN) ((mask_run *)p->kept)[run] = kept;
  for (int i = 0; i < MASK_RUN && left < MASK_RUN; i++)
    if (i < left) p->kept[run * MASK_RUN + i] = kept.word[i / 4] >> i % 4 * 8 & 1;
}
