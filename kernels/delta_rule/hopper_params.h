// Hopper's kernels take a sequence 64 tokens at a time. Within a chunk, let q and k be the rows after `unit` and the
// scale, G the running sum of the log decays, F[i,j] = exp(G[i] - G[j]) for j <= i, and W = beta k. From a state S:
//
//   Z   = (I + F * k W^T below the diagonal)^-1 (v - exp(G) k S)      each token's error, before beta
//   out = exp(G) q S + (F * q W^T) Z
//   S   = exp(G[last]) S + W^T exp(G[last] - G) Z
//
// q and k reach the tensor cores as they are stored, so their norms are among the factors of each token. Below,
// beta is that after `stretch_of` in hopper.cuh.
#pragma once
#include "kernels/common/tile_map.h"
#include "kernels/sequences/sequences.h"

enum { HOPPER_CHUNK = 64, HOPPER_SLICE = 64 }; // tokens, and value channels
enum { HOPPER_INVERT_WARPS = 4, HOPPER_MATRIX_BYTES = HOPPER_CHUNK * HOPPER_CHUNK * 2 };
enum { SCAN_OUTPUT, SCAN_STATES, SCAN_REVERSE };

// Chunks are numbered as tiles are in sequences.h. A number that is not used has no rows.
typedef struct {
  alignas(16) int batch;
  int start, rows;
} hopper_chunk;

// What the scans need of a chunk and a head.
typedef struct {
  char inverse[HOPPER_MATRIX_BYTES]; // transposed, and laid out as in shared memory
  float level[HOPPER_CHUNK];         // G, to base 2
  float read[HOPPER_CHUNK];          // -exp(G) / |k|
  float write[HOPPER_CHUNK];         // beta / |k|
  float keep[HOPPER_CHUNK];          // exp(G[last] - G) beta / |k|
} hopper_system;

// What the gradients need of them.
typedef struct {
  float level[HOPPER_CHUNK], beta[HOPPER_CHUNK];
  float key_scale[HOPPER_CHUNK], query_norm[HOPPER_CHUNK]; // 1 / |k| and 1 / |q|
} hopper_factors;

typedef struct {
  tile_map q, k, v, out; // `v` is what a scan reads: the values, or the output's gradient
  tide_sequences sequences;
  const hopper_system *systems; // [chunks,H]
  hopper_factors *factors;      // [chunks,H]
  char *states;                 // [chunks,H,slices], each transposed and laid out as in shared memory
  tide_heads initial, final;
  int heads, group, size, value_size, slices;
  float scale;
} hopper_scan_params;

typedef struct {
  tide_sequences sequences;
  tide_heads k, beta, decay;
  hopper_system *systems;
  hopper_factors *factors;
  hopper_chunk *chunks;
  int64_t chunk_count;
  int key_heads, group, size;
} hopper_invert_params;

typedef struct {
  tile_map q, k, grad, dv, errors;
  const hopper_chunk *chunks;
  const hopper_factors *factors;
  const char *states, *state_grads;
  tide_heads dq, dk, dbeta, ddecay;
  int64_t chunk_count;
  int rows, key_heads, group, size, slices;
  float scale;
} hopper_gradient_params;
