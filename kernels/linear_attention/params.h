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

typedef struct {
  tide_sequences sequences;
  linear_rows q, k, v, decay, out;
  tide_heads initial, final, checkpoints; // f32 [sequences or pieces,H,D,Dv]
  float *part_states, *part_decays;       // what each block's split adds to the state, and the factor that it applies
  int heads, size, value_size, slices, splits;
  float read_scale, write_scale;
  bool wide_out, adds_to_out; // out is f32; it holds the sums over earlier columns of q and k
} linear_scan_params;

typedef struct {
  tide_sequences sequences;
  linear_rows q, k, dq, dk, out;
  const float *states, *state_grads; // [pieces,H,state_size]
  int64_t state_size;
  int heads, size, splits;
} linear_decay_params;
