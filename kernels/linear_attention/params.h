#pragma once
#include "kernels/common/tile_map.h"
#include "kernels/sequences/linear_rows.h"

typedef struct {
  tide_sequences sequences;
  linear_rows q, k, v, decay, out, partner, terms, decay_grad;
  tide_heads initial, final;        // f32 [sequences,H,D,Dv]
  void *checkpoints;                // of the inputs' dtype: a state for each piece and head, in the registers' order
  float *part_states, *part_decays; // what each part of a sequence adds to the state, and the factor that it applies
  int heads, size, value_size, slices, splits;
  float read_scale, write_scale;
  bool wide_out, adds_to_out; // out is f32; it holds the sums over earlier columns of q and k
  bool adds_to_terms;         // an earlier launch has left its share in terms, or in reverse in decay_grad
} linear_scan_params;

typedef struct {
  tile_map q, k, v, partner, out;
  linear_scan_params scan;
  uint32_t *flags; // for each warp of each part, zeros at first
  int span, relay; // the tokens in a part, and the parts from one whole state to the next
} linear_hopper_params;
