// How tokens reach their experts and come back, on the host and on the GPU. A choice is one of a token's experts.
#pragma once
#include "kernels/common/shared.h"

typedef struct {
  const void *ids; // contiguous: one for each choice
  void *keys;      // the same, with `experts` for a bad one; then sorted
  const int64_t *order;
  int32_t *offsets, *tokens, *places;
  int choices, top, experts;
  tide_fault_site bad_id;
} routing_params;

TIDE_INLINE int key_of(const routing_params *p, int64_t id) {
  if (id >= 0 && id < p->experts) return (int)id;
  tide_report(p->bad_id, id, p->experts);
  return p->experts;
}

// For each row from 0 up to and with `choices`, given its key and that of the row before; -1 and `experts` at the ends.
TIDE_INLINE void place_row(const routing_params *p, int row, int key_before, int key) {
  for (int expert = key_before + 1; expert <= key; expert++) p->offsets[expert] = row;
  if (row == p->choices) return;
  int choice = (int)p->order[row];
  p->tokens[row] = choice / p->top, p->places[choice] = row;
}

typedef struct {
  const void *rows; // contiguous [count,width], as `out` is [tokens,width]
  const int32_t *places;
  void *out;
  int64_t tokens, width, count;
  int top;
  tide_fault_site bad_place;
} combine_params;
