#pragma once
#include "kernels/attention/params.h"
#include "kernels/common/divisor.h"
#include "kernels/common/tile_map.h"

// A unit is a tile's heads of one batch entry, or of all packed sequences. The list of tiles has a unit at a time, so
// that its keys stay in cache. But the last units are taken together, their longest tiles first, so that the blocks end
// together.
typedef struct {
  unsigned tiles, units;
  tide_divisor tiles_per_unit, last_units;
  tide_divisor neighbours; // the heads or, if they share a bias, the batch entries, whose units follow one another
  tide_divisor group;      // the heads that share keys
  int overhang;            // rows that a sequence's tiles are moved up by
  int drawn;               // blocks draw tiles as they need them, instead of having them dealt
} forward_list;

typedef struct {
  tile_map q, k, v, out;
  attention_params attention;
  forward_list list;
} forward_params;
