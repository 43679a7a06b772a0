// The host's side of hopper.cuh: whether its kernels can run, and how they are told of a tensor of heads.
#pragma once
#include "kernels/common/tile_map.h"
#include "kernels/common/tiles.h"

enum { WARPGROUP = 128, PANEL = 64, ELEMENT_BYTES = 2 };
enum { HOPPER_SHARED_BYTES = 227 << 10 }; // the tiles are made for this much shared memory

bool tide_on_hopper(void);
// Neither expanded, nor so spread out that the copy engine cannot count its strides. True for no tensor.
bool tide_has_plain_strides(const tide_tensor *x);
// Maps aligned [B,L,H,D], if there is one, as `source_in` reads it.
void tide_map_heads(tile_map *map, const tide_tensor *x, int64_t box_rows);
void tide_map_pages(tile_map *map, const tide_tensor *pool); // aligned [pages,size,H,D], a whole page in each box
