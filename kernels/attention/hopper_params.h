#pragma once
#include "kernels/attention/params.h"
#include "kernels/common/tile_map.h"

enum { HOPPER_BACKWARD_KEYS = 128, HOPPER_BACKWARD_TILE = 8192 }; // the tile: queries times head size

enum { HOPPER_SHARED_BYTES = 227 << 10 };                // the tiles are made for this much shared memory
#define HOPPER_TERMS_FLOATS(queries) (4 * (queries) + 4) // in a TileTerms

enum { PASS_DV, PASS_DK, PASS_DQ };

typedef struct {
  tile_map q, k, v, grad;
  tile_map dk, dv; // written a strip at a time
  attention_params attention;
  // A unit is one head of one batch entry, or of all packed sequences. Units are taken a section at a time.
  unsigned units, tiles_per_unit, units_per_section;
  // Backward keeps these by tile of queries, [H,query_tiles,...], numbered as find_tile has them.
  unsigned query_tiles;
  void *terms;
  float *dq_sums;
} hopper_params;
