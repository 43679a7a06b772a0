#pragma once
#include "kernels/common/divisor.h"

enum { MAP_THREADS = 256, MAP_TILE = 64 };

typedef union {
  double as_f64;
  float as_f32;
  int64_t as_i64;
} map_number;

// The kernel's parameters are these parts, each as often as that variant needs it, so that a small op's launch is
// small: one map_range, each axis's size in vectors or tiles, each operand's address and strides, and the numbers.
typedef struct {
  int64_t count;
  uint32_t block_step, unroll_step; // in vectors
  int64_t length, breadth;          // of the two axes that are cut into tiles
} map_range;
