#ifndef TIDE_ROTARY_PARAMS_H
#define TIDE_ROTARY_PARAMS_H

#include "kernels/common/shared.h"

enum { ROTARY_THREADS = 256, ROTARY_THREAD_VECTORS = 4 };
enum { ROTARY_MAX_ANGLES = 2048 }; // that a block keeps in shared memory

typedef struct {
  const void *x; // [B,L,H,D]
  int64_t stride[4];
  void *out;                                   // contiguous
  tide_strided positions, starts, frequencies; // [B,L], [B] and [R/2]; each may be absent
  int64_t length, start;
  double log2_ratio; // of each frequency to the one before, where none are given
  double direction;  // 1, or -1 to turn back
} rotary_params;

#endif
