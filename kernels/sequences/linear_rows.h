// How the kernels of linear attention and the delta rule find a token of a head.
#pragma once
#include "kernels/sequences/sequences.h"

// Sequences are cut into pieces of this many tokens, from their start. A split takes whole pieces, and the decay's
// gradient starts afresh in each.
enum { LINEAR_PIECE = 256 };

typedef struct {
  int64_t batch, first_piece; // pieces are numbered as tiles are in sequences.h
  int start, length;
} linear_sequence;

TIDE_INLINE linear_sequence linear_sequence_at(const tide_sequences *all, int64_t index) {
  tide_sequence rows = tide_sequence_at(all, (int)index);
  linear_sequence s = {tide_batch_entry(all, index), tide_first_tile(all, index, rows.start, LINEAR_PIECE), rows.start,
                       rows.used};
  return s;
}

// [B,L,heads,size] with dense rows, or [B,L,heads]. Each of its heads serves `group` heads of the scan.
typedef struct {
  void *data;
  int64_t batch, row, head;
  int group;
} linear_rows;

TIDE_INLINE int64_t linear_row_offset(const linear_rows *x, const linear_sequence *s, int row, int head) {
  return s->batch * x->batch + (s->start + row) * x->row + head / x->group * x->head;
}

#ifndef __CUDACC__
static inline linear_rows linear_rows_of(const tide_tensor *x, int64_t heads) {
  if (!x->storage) return (linear_rows){.group = 1};
  int64_t row = x->shape[1] > 1 ? x->stride[1] : 0; // a lone row may have any stride, even one that is not aligned
  return (linear_rows){x->data, x->stride[0], row, x->stride[2], (int)(heads / x->shape[2])};
}
#endif
