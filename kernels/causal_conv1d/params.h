#pragma once
#include "kernels/sequences/sequences.h"

enum { CONV_WARPS = 4, CONV_PLAIN_THREADS = 256, CONV_MAX_TUNED_WIDTH = 4 };
enum { CONV_PART_TOKENS = 256 }; // in one share of the plain pass's weight gradient

typedef struct {
  int32_t behind;   // the earlier tokens of a token's sequence, up to width-1; -1 for padding
  int32_t sequence; // the row of the states, or -1 for an id that has none
  int32_t fresh;    // zeros come before the sequence, and not the state; only known if behind is below width-1
} conv_place;

// Data is NULL where a tensor is absent. "Real" is the dtype that sums are kept in.
typedef struct {
  tide_strided x, grad, out;             // [B,L,C]; out is y, or in backward the gradient of x
  tide_strided state, final_grad, carry; // [sequences,width-1,C]; carry is the final state, or the state's gradient
  const void *weight, *bias;             // real, dense and aligned
  void *weight_parts, *bias_parts;       // real [parts,C,width] and [parts,C]: shares of their gradients
  void *slopes;                          // real [B,L,C]: the gradient before the activation, if it is kept
  tide_sequences sequences;
  const int64_t *ids, *positions; // [B,L]
  int64_t *bounds;                // [sequences,2], with those and a state: see conv_bound
  tide_fault_site bad_ids, split_ids;
  conv_place *places; // [B,L], if a row has padding or several sequences, or there is a state
  uint8_t *seen;      // [B,L]: the taps that the tuned kernels apply to a token; 0 leaves it out
  int64_t batch, length, channels, width;
  int64_t chunk, chunks; // a warp of a tuned kernel takes `chunk` tokens, and a row has `chunks` of them
  int64_t items;         // of a plain pass
  bool edges;            // a plain pass visits only the ends of the sequences
  bool silu;
  int dtype; // of x
} conv_params;
