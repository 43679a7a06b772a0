#ifndef TIDE_SCAN_PARAMS_H
#define TIDE_SCAN_PARAMS_H

#include "kernels/common/shared.h"

// Running sums along the middle axis of [before,length,after], cut into pieces.
typedef struct {
  tide_strided x;
  void *out;    // contiguous; NULL in the pass that only fills `totals`
  void *totals; // [before,pieces,after]: each piece's sum, and then the running sum of those
  int64_t before, length, after, pieces, piece_length;
  int reverse;
} scan_params;

#endif
