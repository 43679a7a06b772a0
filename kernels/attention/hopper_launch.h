// What the launches of the wgmma kernels share: describing inputs to the copy engine.
#pragma once
#include "kernels/attention/launch.h"
#include "kernels/common/tile_map.h"

enum { HOPPER_SHARED_BYTES = 227 << 10 }; // the tiles are made for this much shared memory
enum { PANEL = 64, WARPGROUP = 128, ELEMENT_BYTES = 2, BOOKKEEPING_BYTES = 3 << 10 };

// The dimensions are those of `source_of` in hopper.cuh. The map starts one whole length before x, which is never read.
static inline void describe(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t rows = x->shape[1], bytes[3];
  for (int axis = 0; axis < 3; axis++)
    bytes[axis] = x->shape[axis] > 1 ? x->stride[axis] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, rows * bytes[1], (int64_t[]){x->shape[3], rows, x->shape[2], rows + 1, x->shape[0]},
                 (int64_t[]){bytes[1], bytes[2], bytes[1], bytes[0]}, (int)box_rows);
}
