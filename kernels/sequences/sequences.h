// Where sequences lie along the rows of a tensor, for every op that follows them, on the host and on the GPU.
//
//   Batched  [B,L,...]      Sequence i is batch entry i.
//   Packed   [total,...]    Sequence i has rows offsets[i] up to offsets[i+1] of what counts as batch entry 0.
//
// Either way, `lengths` may say that only a sequence's first rows are used; the rest are padding. The host never reads
// offsets or lengths, so whoever walks them checks them.
#pragma once
#include "kernels/common/shared.h"

typedef struct {
  const int32_t *offsets, *lengths; // [count+1] and [count]; each may be NULL
  int64_t count;                    // fits an int if there are offsets or lengths
  int rows;                         // L, or the total
  tide_fault_site bad_offsets, bad_lengths;
} tide_sequences;

// Rows from `used` up to `owned` are padding: they are never read, and their results are 0.
typedef struct {
  int start, used, owned;
} tide_sequence;

// Finds sequence `index`. If its offsets or its length are bad, reports that, uses no rows and returns false.
// Packed input has one more sequence, number `count`, whose padding is the rows past the last offset.
TIDE_INLINE bool tide_find_sequence(const tide_sequences *all, int index, tide_sequence *s) {
  bool sound = true;
  s->start = 0, s->used = s->owned = all->rows;
  if (all->offsets) {
    bool spare = index == (int)all->count;
    int start = all->offsets[index], end = spare ? all->rows : all->offsets[index + 1];
    bool bad_start = start < 0 || start > all->rows || (index == 0 && start != 0);
    if (bad_start || end < start || end > all->rows) {
      tide_report(all->bad_offsets, bad_start ? start : end, all->rows);
      start = end = 0, sound = false;
    }
    s->start = start, s->owned = end - start, s->used = spare ? 0 : s->owned;
  }
  if (all->lengths && index < (int)all->count) {
    int length = all->lengths[index];
    if (length < 0 || length > s->owned) tide_report(all->bad_lengths, length, s->owned), sound = false;
    s->used = length < 0 || length > s->owned ? 0 : length;
  }
  return sound;
}

TIDE_INLINE tide_sequence tide_sequence_at(const tide_sequences *all, int index) {
  tide_sequence s;
  tide_find_sequence(all, index, &s);
  return s;
}

TIDE_INLINE int64_t tide_batch_entry(const tide_sequences *all, int64_t index) { return all->offsets ? 0 : index; }

// Kernels cut each sequence into tiles from its start, and number all the tiles together. Packed sequence i has the
// numbers from offsets[i] / tile_rows + i on, which needs no running sum but leaves some numbers unused.
TIDE_INLINE int64_t tide_first_tile(const tide_sequences *all, int64_t index, int start, int tile_rows) {
  return all->offsets ? start / tile_rows + index : index * tide_ceil_div(all->rows, tile_rows);
}

TIDE_INLINE int64_t tide_tile_count(const tide_sequences *all, int tile_rows) {
  return tide_first_tile(all, all->count, all->rows, tile_rows) + (all->offsets ? 1 : 0);
}

// The last of sequences 0 to `count` with offsets[i] / unit + gap * i <= number. It checks nothing.
TIDE_INLINE int tide_bisect(const int32_t *offsets, int count, unsigned number, int unit, int gap) {
  int index = 0;
  for (int last = count; index < last;) {
    int middle = (index + last + 1) / 2;
    if ((unsigned)offsets[middle] / unit + gap * middle <= number)
      index = middle;
    else
      last = middle - 1;
  }
  return index;
}

typedef struct {
  int sequence, position; // from 0; the position of padding is -1
} tide_token;

// It checks only the sequence that it finds, so a caller that must report every bad offset visits them all too.
TIDE_INLINE tide_token tide_token_at(const tide_sequences *all, int batch_entry, int row) {
  int index = all->offsets ? tide_bisect(all->offsets, (int)all->count, (unsigned)row, 1, 0) : batch_entry;
  tide_sequence s = tide_sequence_at(all, index);
  tide_token token = {index, row >= s.start && row - s.start < s.used ? row - s.start : -1};
  return token;
}

// [B,L,H,D], or the four dimensions of a state. Strides are in elements.
typedef struct {
  void *data;
  int64_t stride[4];
} tide_heads;

typedef struct {
  tide_sequences sequences;
  void *data;
  int64_t rows, units; // in the whole batch, and in a row
} tide_padding_params;

#ifndef __CUDACC__
#include <runtime/tide.h> // in angle brackets, or the kernel compiler would look for it among the kernels

// Checks the options of a tensor with that batch and those rows. Errors call them by the names given, or their own.
tide_sequences tide_named_sequences(int64_t batch, int64_t rows, const tide_tensor *offsets, const char *offsets_name,
                                    const tide_tensor *lengths, const char *lengths_name);
tide_sequences tide_sequences_of(int64_t batch, int64_t rows, const tide_tensor *offsets, const tide_tensor *lengths);
const int32_t *tide_counts(const tide_tensor *x, const char *name, int64_t count); // of i32 [count], or NULL for none
// Checks attention's option: the keys that a query sees to its left and its right, where -1, the default, is all.
tide_integers tide_window_of(tide_integers given);
// Of a new, contiguous [B,L,...]. The rows that sequences use may be left with any values.
void tide_zero_padding(const tide_sequences *all, const tide_tensor *x);

tide_heads tide_heads_of(const tide_tensor *x);
tide_tensor tide_with_axis(const tide_tensor *x, int axis); // a view with a new dimension of size 1 there
tide_tensor tide_with_batch(const tide_tensor *x);          // packed [total,H,D] as [1,total,H,D]; any other x as it is
// x [B,L,H,D], or a copy whose heads are dense, aligned, and padded with zeros to whole vectors of `width`.
tide_tensor tide_in_vectors(const tide_tensor *x, int64_t width);
#endif
