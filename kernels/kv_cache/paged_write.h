#pragma once
#include "kernels/sequences/pages.h"

enum { PAGED_WRITE_THREADS = 256 };

typedef struct {
  tide_heads from[3], to[3]; // k, v and q; the two pools, and the turned q
  tide_sequences chunk;
  tide_pages pages;
  const int32_t *starts, *counts;
  const double *frequencies;
  int64_t tokens;
} paged_write_params;

typedef struct {
  int sequence;
  int64_t position; // in the cache
  bool enters;
} paged_token;

TIDE_INLINE paged_token paged_token_at(const paged_write_params *p, int batch, int row) {
  const int32_t *offsets = p->chunk.offsets;
  paged_token token = {offsets ? tide_bisect(offsets, (int)p->chunk.count, row, 1, 0) : batch, 0, false};
  if (token.sequence == p->chunk.count) return token;
  int64_t place = (int64_t)row - (offsets ? offsets[token.sequence] : 0);
  token.position = p->starts[token.sequence] + place;
  token.enters = place < p->counts[token.sequence] && token.position >= 0 &&
                 token.position < (int64_t)p->pages.width * p->pages.size;
  return token;
}
