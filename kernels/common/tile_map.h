#pragma once
#include "kernels/common/shared.h"

// A tensor as Hopper's copy engine reads it. For a box that lies wholly outside, the engine still touches the map's
// first address. So a map that starts before its tensor has a twin that starts in it, for those boxes.
typedef struct {
  alignas(64) char shifted[128], unshifted[128];
  int columns, rows;
} tile_map;
static_assert(sizeof(tile_map) == 320, "the host and the GPU must lay it out alike");

#ifndef __CUDACC__
// As tide_gpu_describe_tiles, with coordinates counted from `shift_bytes` before the data.
void tide_map_tiles(tile_map *map, const char *data, int64_t shift_bytes, const int64_t sizes[5],
                    const int64_t stride_bytes[4], int box_rows);
#endif
