#pragma once
#include "kernels/sequences/sequences.h"

enum { KV_RESERVE_THREADS = 1024, KV_COPY_THREADS = 256 };

typedef struct {
  tide_heads k, v, cache_k, cache_v;
  tide_sequences chunk;       // one for each batch entry of the cache
  tide_strided lengths;       // i32 [B]: the rows in the cache
  tide_strided state_lengths; // i32 [B]: the tokens in a model's recurrent states, if it has any
  const int32_t *kept;        // [B]: to truncate, the most rows that stay
  int32_t *starts, *counts;   // [B]: the rows of the cache that each sequence goes to
  int64_t capacity;
  int64_t window; // if those states are only rings of keys, the most tokens with which none has been overwritten
  tide_fault_site bad_length, bad_kept, rewound, full;
} kv_params;

TIDE_INLINE int32_t *kv_entry(const tide_strided *x, int entry) { return (int32_t *)x->data + entry * x->stride[0]; }

// Fills in an entry's start and count, or reports why it has none.
TIDE_INLINE bool kv_find_room(const kv_params *p, int entry) {
  int64_t length = *kv_entry(&p->lengths, entry), start = p->kept ? tide_min(length, p->kept[entry]) : length;
  bool emptied = p->kept && start == 0; // the caller then clears the states
  int64_t held = p->state_lengths.data && !emptied ? *kv_entry(&p->state_lengths, entry) : start;
  tide_sequence s;
  if (!tide_find_sequence(&p->chunk, entry, &s)) return false;
  if (length < 0 || length > p->capacity) {
    tide_report(p->bad_length, length, p->capacity);
  } else if (start < 0) {
    tide_report(p->bad_kept, start, length);
  } else if (start > held || (start < held && held > p->window)) {
    tide_report(p->rewound, start, held);
  } else if (start + s.used > p->capacity) {
    tide_report(p->full, start + s.used, p->capacity);
  } else {
    p->starts[entry] = (int32_t)start, p->counts[entry] = s.used;
    return true;
  }
  return false;
}

TIDE_INLINE void kv_advance(const kv_params *p, int entry) {
  int32_t end = p->starts[entry] + p->counts[entry];
  *kv_entry(&p->lengths, entry) = end;
  if (p->state_lengths.data) *kv_entry(&p->state_lengths, entry) = end;
}

// How many of a sequence's rows to copy. Room may have been reserved by another call, so it is not trusted.
TIDE_INLINE int kv_rows_to_copy(const kv_params *p, int entry) {
  int64_t start = p->starts[entry], count = p->counts[entry];
  return start >= 0 && count >= 0 && start + count <= p->capacity ? (int)count : 0;
}
