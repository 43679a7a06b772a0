// Which tiles a block takes. Each of its warps walks the same sequence, so they exchange nothing about it.
#pragma once
#include "kernels/common/strips.cuh"
#include "kernels/matmul/product_params.h"

constexpr int TILE_WIDTH = GATED ? TILE_COLUMNS / 2 : TILE_COLUMNS; // in the result

// Rows from `bottom` on are not the tile's, and may be all of them. It sums the depth from `near` to before `far`.
struct Tile {
  int group, top, bottom, left, near, far;
};

// Narrows the rows or the depth to those of the tile's group, given those of the group before.
TIDE_INLINE void enter_group(const product_params &p, Tile &whole) {
  auto offset = [&](int at, int least, int most) { return min(max(uniform(__ldg(p.offsets + at)), least), most); };
  auto advance = [&](int &first, int &end, int most) {
    first = whole.group == 0 ? offset(0, 0, most) : end;
    end = offset(whole.group + 1, first, most);
  };
  if (SCHEDULE == SCHEDULE_ROW_GROUPS) advance(whole.top, whole.bottom, p.rows);
  if (SCHEDULE == SCHEDULE_DEPTH_GROUPS) advance(whole.near, whole.far, p.depth);
  if (SCHEDULE == SCHEDULE_SPLIT)
    whole.near = whole.group * p.split_depth, whole.far = min(whole.near + p.split_depth, p.depth);
}

// A group's tiles are numbered down the columns of a band, and the bands run to and fro. So the tiles in progress form
// a square, which reads the least memory, and a band starts on the part of b that the last one left in the cache.
// All lanes of a warp must call this.
template <class Visit> TIDE_INLINE void each_tile(const product_params &p, Visit visit) {
  constexpr int HEIGHT = CLUSTER * PRODUCT_ROWS;
  unsigned across = (p.columns + TILE_WIDTH - 1U) / TILE_WIDTH, index = blockIdx.x / CLUSTER;
  Tile whole = {0, 0, p.rows, 0, 0, p.depth};
#pragma unroll 1
  for (; whole.group < (SCHEDULE == SCHEDULE_PLAIN ? 1 : p.groups); whole.group++) {
    enter_group(p, whole);
    unsigned down = (whole.bottom - whole.top + HEIGHT - 1U) / HEIGHT;
#pragma unroll 1
    for (; index < down * across; index += gridDim.x / CLUSTER) {
      unsigned band = index / (p.band * across), place = index % (p.band * across);
      unsigned height = min(down - band * p.band, unsigned(p.band)), column = place / height;
      Tile tile = whole;
      tile.top += (band * p.band + place % height) * HEIGHT + blockIdx.x % CLUSTER * PRODUCT_ROWS;
      tile.left = (band % 2 ? across - 1 - column : column) * TILE_WIDTH;
      visit(tile);
    }
    index -= down * across;
  }
}
