#pragma once
#include "kernels/sequences/linear_rows.h"

#define DELTA_UNIT_EPS 1e-6 // added to a sum of squares

typedef struct {
  tide_sequences sequences;
  tide_heads q, k, v, beta, decay, initial, final;
  void *out; // [B,H,Dv]
  int heads, group, size, value_size, slices;
  float scale;
  bool corrects, unit;
} delta_update_params;
