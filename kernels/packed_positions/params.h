#ifndef TIDE_PACKED_POSITIONS_PARAMS_H
#define TIDE_PACKED_POSITIONS_PARAMS_H

#include "kernels/common/shared.h"

enum { POSITIONS_THREADS = 256 };

typedef struct {
  tide_strided offsets; // i32 [sequences+1]
  int32_t *positions;   // [total]
  int64_t sequences, total, context;
  tide_fault_site too_long;
} positions_params;

// Offsets out of order give positions that mean nothing, but are in range. The ops that take them report it.
TIDE_SHARED void find_position(const positions_params *p, int64_t row) {
  const int32_t *offsets = (const int32_t *)p->offsets.data;
  int64_t stride = p->offsets.stride[0], first = 0, last = p->sequences;
  p->positions[row] = 0;
  if (row < offsets[0] || row >= offsets[last * stride]) return;
  while (last - first > 1) { // the row lies from offsets[first] up to offsets[last]
    int64_t middle = (first + last) / 2;
    if (offsets[middle * stride] <= row)
      first = middle;
    else
      last = middle;
  }
  int64_t start = offsets[first * stride], length = offsets[last * stride] - start;
  if (length > p->context)
    tide_report(p->too_long, length, p->context);
  else
    p->positions[row] = (int32_t)(row - start);
}

#endif
