#ifndef TIDE_MAP_PARAMS_H
#define TIDE_MAP_PARAMS_H

#include "kernels/common/shared.h"

enum { MAP_THREADS = 256 };

typedef union {
  double as_f64;
  float as_f32;
  int64_t as_i64;
} map_number;

// The kernel's parameters are these parts, each as often as that variant needs it, so that a small op's launch is
// small: one map_range, a map_axis for each axis, each operand's address and strides, and the numbers.
typedef struct {
  int64_t count;
  uint32_t block_step, unroll_step; // in vectors
} map_range;

typedef struct {
  int64_t size;               // of the innermost axis, in vectors
  uint32_t multiplier, shift; // divide a 31-bit number by the size
} map_axis;

#endif
