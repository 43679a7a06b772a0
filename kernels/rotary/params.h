#pragma once
#include "kernels/sequences/sequences.h"

enum { ROTARY_THREADS = 256, ROTARY_THREAD_VECTORS = 4 };
enum { ROTARY_MAX_ANGLES = 2048 }; // that a block keeps in shared memory

typedef struct {
  tide_heads x;
  void *out;                                   // contiguous
  tide_strided positions, starts, frequencies; // [B,L], [B] and [R/2]; each may be absent
  int64_t length, start;
  double log2_ratio; // of each frequency to the one before, where none are given
  double direction;  // 1, or -1 to turn back
} rotary_params;

typedef struct {
  tide_sequences packed;
  const int32_t *starts; // [sequences], or NULL
  int32_t *positions;    // [total]
  int64_t context;
  tide_fault_site too_long;
} positions_params;

// An item is both a sequence to check and a token to place.
TIDE_INLINE void find_position(const positions_params *p, int64_t item) {
  int used = item <= p->packed.count ? tide_sequence_at(&p->packed, (int)item).used : 0;
  if (used > p->context) tide_report(p->too_long, used, p->context);
  if (item >= p->packed.rows) return;
  tide_token token = tide_token_at(&p->packed, 0, (int)item);
  bool counts = token.position >= 0 && token.position < p->context;
  p->positions[item] = counts ? token.position + (p->starts ? p->starts[token.sequence] : 0) : 0;
}
