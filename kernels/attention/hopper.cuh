// What Hopper's attention kernels are built from: the warpgroups' turns, and the places of tiles.
#pragma once
#include "kernels/attention/scores.cuh"
#include "kernels/common/wgmma.cuh"

// Warpgroups take turns, so that one's arithmetic runs beside another's matrix products.
TIDE_INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
TIDE_INLINE void pass_turn_to(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// Loads stop at the last row that is used, and stores at the last that is owned.
TIDE_INLINE Source source_of(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
  const tide_sequence &span = keys ? s.k : s.q;
  return source_in(keys ? p.keys.rows : p.queries.rows, span.start, span.used, first, head, s.batch);
}

TIDE_INLINE Source target_of(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
  const tide_sequence &span = keys ? s.k : s.q;
  return source_in(keys ? p.keys.rows : p.queries.rows, span.start, span.owned, first, head, s.batch);
}
