#pragma once
#include "kernels/sequences/linear_rows.h"

typedef struct {
  tide_sequences sequences;
  linear_rows q, k, v, decay, out;
  tide_heads initial, final, checkpoints; // f32 [sequences or pieces,H,D,Dv]
  float *part_states, *part_decays;       // what each block's split adds to the state, and the factor that it applies
  int heads, size, value_size, slices, splits;
  float read_scale, write_scale;
  bool wide_out, adds_to_out; // out is f32; it holds the sums over earlier columns of q and k
} linear_scan_params;

typedef struct {
  tide_sequences sequences;
  linear_rows q, k, dq, dk, out;
  const float *states, *state_grads; // [pieces,H,state_size]
  int64_t state_size;
  int heads, size, splits;
} linear_decay_params;
