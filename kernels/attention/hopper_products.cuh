// The products of Hopper's backward. A warpgroup owns 64 rows of scores, and walks their columns.
#pragma once
#include "kernels/common/wgmma.cuh"

// The copy engine fills whole panels, with zeros past the head. The products skip those.
template <int ROWS, int COLUMNS> using Padded = Panels<ROWS, (COLUMNS + PANEL - 1) / PANEL * PANEL>;

// Starts scores = own[row..] walked[at..]^T over DEPTH columns, or with `adds` adds that to them.
template <int DEPTH, int BLOCKS, int OWNED, int WALKED, int WIDTH>
TIDE_INLINE void multiply_across(float (&scores)[BLOCKS][4], const Panels<OWNED, WIDTH> &own, int row,
                                 const Panels<WALKED, WIDTH> &walked, int at, bool adds = false) {
  uint32_t left = moved_to<OWNED>(describe(own), row, 0), right = describe(walked);
  UNROLL for (int depth = 0; depth < DEPTH; depth += 16) wgmma<8 * BLOCKS, Operands::ROWS_BY_ROWS>(
      scores, moved_to<WALKED>(right, at, depth), adds || depth > 0, moved_to<OWNED>(left, 0, depth));
  commit_products();
}

// Starts sums += left walked[at..at + 16]. One instruction's sums must fit the registers that 512 threads start with.
template <Operands FORM, int BLOCKS, int WALKED, int WIDTH, class... Left>
TIDE_INLINE void add_product(float (&sums)[BLOCKS][4], const Panels<WALKED, WIDTH> &walked, int at, Left... left) {
  constexpr int N = 8 * BLOCKS, FIRST = N > 192 ? 128 : N;
  wgmma<FIRST, FORM>(sums, moved_to<WALKED>(describe(walked), at, 0), true, left...);
  if constexpr (FIRST < N)
    wgmma<N - FIRST, FORM>(sums + FIRST / 8, moved_to<WALKED>(describe(walked), at, FIRST), true, left...);
}

// Starts sums += factors walked[at..]. between(i) runs after each 16 rows, while the tensor cores are busy with them.
template <int BLOCKS, int COLUMNS, class Walked, class Between>
TIDE_INLINE void add_weighted(float (&sums)[BLOCKS][4], const Fragments<COLUMNS> &factors, const Walked &walked, int at,
                              Between between) {
  UNROLL for (int i = 0; i < COLUMNS / 16; i++) {
    const uint32_t *x = factors.at[i];
    add_product<Operands::REGISTERS_BY_COLUMNS>(sums, walked, at + 16 * i, x[0], x[1], x[2], x[3]);
    between(i);
  }
  commit_products();
}

template <int STAGES, class Tile>
TIDE_INLINE void fetch_when_free(Ring<STAGES> &ring, Tile (&buffers)[STAGES], unsigned use, const tile_map &map,
                                 Source from) {
  Barrier &loaded = ring.await_free(use);
  loaded.arrive_expecting(sizeof(Tile));
  buffers[use % STAGES].fetch(map, from, loaded);
}
