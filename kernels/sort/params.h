#pragma once

#include "kernels/common/shared.h"

enum { SORT_BINS = 256 };        // a digit is a byte
enum { SORT_MIN_SHRINKAGE = 4 }; // of a tile, for a selection to be worth its pass

// Every array is [rows,length] and contiguous, unless it says otherwise.
typedef struct {
  const void *x;
  const int64_t *origins; // the index that each element of x stands for; NULL for its own
  void *values;           // [rows,kept]; may be NULL, except in a sweep
  int64_t *indices;       // [rows,kept], or NULL
  int64_t rows, length, kept, tiles;
  int descending;
  int quota; // how many elements selection keeps of each tile
  // For sweeps. The last four start as zeros.
  int digit;
  void *spare_values, *spare_indices;
  uint64_t *tickets;   // [digits]
  uint64_t *varying;   // [rows]: the bits in which the row's keys differ
  uint64_t *histogram; // [rows,digits,SORT_BINS]
  uint64_t *progress;  // [rows,tiles,SORT_BINS]
} sort_params;

typedef struct {
  const void *sorted, *values; // [rows,length] and [rows,per_row]
  int64_t *out;
  int64_t length, per_row, count;
  int right;
} search_params;
