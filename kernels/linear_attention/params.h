#ifndef TIDE_LINEAR_ATTENTION_PARAMS_H
#define TIDE_LINEAR_ATTENTION_PARAMS_H

#include "kernels/common/shared.h"

// Sequences are cut into pieces of this many tokens, from their start. A split takes whole pieces, and the decay's
// gradient starts afresh in each.
enum { LINEAR_PIECE = 256 };

typedef struct {
  const int32_t *offsets; // NULL unless packed
  tide_fault_site bad_offsets;
  int64_t count;
  int rows; // of a batch entry
} linear_sequences;

typedef struct {
  int64_t batch, first_piece; // the pieces of all sequences are numbered together, with gaps if they are packed
  int start, length;
} linear_sequence;

// One with bad offsets is reported, and is empty.
TIDE_SHARED linear_sequence linear_sequence_at(const linear_sequences *all, int64_t index) {
  linear_sequence s = {index, index * tide_ceil_div(all->rows, LINEAR_PIECE), 0, all->rows};
  if (!all->offsets) return s;
  int start = all->offsets[index], end = all->offsets[index + 1];
  bool bad_start = start < 0 || start > all->rows || (index == 0 && start != 0);
  if (bad_start || end < start || end > all->rows) {
    tide_report(all->bad_offsets, bad_start ? start : end, all->rows);
    start = end = 0;
  }
  s.batch = 0, s.first_piece = start / LINEAR_PIECE + index, s.start = start, s.length = end - start;
  return s;
}

// [B,L,heads,size] with dense rows, or [B,L,heads]. Each of its heads serves `group` heads of the scan.
typedef struct {
  void *data;
  int64_t batch, row, head;
  int group;
} linear_rows;

TIDE_SHARED int64_t linear_row_offset(const linear_rows *x, const linear_sequence *s, int row, int head) {
  return s->batch * x->batch + (s->start + row) * x->row + head / x->group * x->head;
}

// [sequences or pieces,H,D,Dv]
typedef struct {
  float *data;
  int64_t stride[4];
} linear_states;

typedef struct {
  linear_sequences sequences;
  linear_rows q, k, v, decay, out;
  linear_states initial, final, checkpoints;
  float *part_states, *part_decays; // what each block's split adds to the state, and the factor that it applies
  int heads, size, value_size, slices, splits;
  float read_scale, write_scale;
  bool wide_out, adds_to_out; // out is f32; it holds the sums over earlier columns of q and k
} linear_scan_params;

typedef struct {
  linear_sequences sequences;
  linear_rows q, k, dq, dk, out;
  const float *states, *state_grads; // [pieces,H,state_size]
  int64_t state_size;
  int heads, size, splits;
} linear_decay_params;

#endif
