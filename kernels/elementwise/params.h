#ifndef TIDE_MAP_PARAMS_H
#define TIDE_MAP_PARAMS_H

#include "kernels/common/shared.h"

enum { MAP_INPUTS = 3, MAP_OUTPUT = MAP_INPUTS, MAP_OPERANDS, MAP_AXES = 8, MAP_THREADS = 256 };

typedef union {
  double as_f64;
  float as_f32;
  int64_t as_i64;
} map_number;

// Axes run from the innermost out, with those that can be walked as one already merged.
typedef struct {
  int64_t count;
  void *data[MAP_OPERANDS]; // NULL for a number
  map_number number[MAP_INPUTS];
  struct {
    int64_t size, stride[MAP_OPERANDS];
  } axis[MAP_AXES];
} map_params;

#endif
