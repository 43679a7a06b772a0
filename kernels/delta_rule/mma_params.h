#pragma once
#include "kernels/delta_rule/params.h"

// A scan steps by chunks. A piece is two of them, and is numbered as tiles are in sequences.h.
enum { DELTA_MMA_CHUNK = 16, DELTA_MMA_PIECE = 32 };
enum { DELTA_SCAN_OUTPUT, DELTA_SCAN_STATES, DELTA_SCAN_REVERSE };

// The inputs, and what mma_prepare.cu makes of them. Rows are aligned, and padded with zeros to whole vectors.
typedef struct {
  tide_sequences sequences;
  linear_rows q, k, v, beta, decay; // beta is f32; it and the decay may be none
  void *keys;                       // [chunks,H,KEY_ROWS,state_size]
  float *factors;                   // [chunks,H,state_size]
  void *mixes;                      // [chunks,H] of Mix
  int heads, size, value_size;      // with that padding
  int state_size;                   // `size` in whole bands of the scan
  float scale;
  bool unit;
} delta_chunks;

typedef struct {
  delta_chunks chunks;
  linear_rows values, out;
  tide_heads initial, final; // a state of several bands is worked on in `final`
  void *checkpoints;         // [pieces,H,value_size,state_size]
  int size, value_size;      // of those two states
  int slices;
} delta_mma_scan_params;

typedef struct {
  delta_chunks chunks;
  linear_rows grad, written, errors; // dO, U and Z
  const void *states, *state_grads;  // the scans' checkpoints
  linear_rows dq, dk, dbeta, ddecay; // of each value head; a number's gradient is in f32 parts, one for each warp
  linear_rows q_grad, k_grad;        // mma_finish.cu's results, with the next two
  linear_rows beta_grad, decay_grad; // f32
} delta_mma_gradient_params;
