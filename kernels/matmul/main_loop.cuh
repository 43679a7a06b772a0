// Brings tiles of a and b into a ring of stages, and multiplies them. FP8 is loaded as half as many 16-bit elements.
#pragma once
#if FP8
#define WGMMA_TYPES "k32.f32." TEXT_OF(A_FORMAT) "." TEXT_OF(B_FORMAT)
#endif
#include "kernels/common/wgmma.cuh"
#include "kernels/matmul/schedule.cuh"

constexpr int MULTIPLIERS = 8, WIDTH = 8; // warps; and the elements of a vector
using Sums = float[TILE_COLUMNS / 8][4];

template <class Item> TIDE_INLINE Item *moved(Item *start, uint32_t steps, uint32_t step_bytes) {
  return (Item *)((char *)start + uint64_t(steps) * step_bytes);
}

// A tile lies as its matrix does in memory.
template <bool DENSE_IN_DEPTH, int SIDE>
using TileOf = Choose<DENSE_IN_DEPTH, Panels<SIDE, PRODUCT_DEPTH>, Panels<PRODUCT_DEPTH, SIDE>>;

struct Stages {
  TileOf<A_DENSE_IN_DEPTH, PRODUCT_ROWS> a[STAGES];
  TileOf<B_DENSE_IN_DEPTH, TILE_COLUMNS> b[STAGES];
};

// The copy engine cannot gather, so the loading threads copy vectors, eight threads to a row of a panel.
template <class Gathered> struct Gather;
template <int ROWS, int SIDE> struct Gather<Panels<ROWS, SIDE>> {
  static constexpr int AT_ONCE = LOADERS * WARP / 8;
  static constexpr uint32_t MISSING = ~0U;
  int own_row = threadIdx.x % (LOADERS * WARP) / 8, piece = threadIdx.x % 8;
  int place = own_row * PANEL_ROW_BYTES + (piece ^ own_row % 8) * 16;
  uint32_t sources[ROWS / AT_ONCE]; // of this thread's rows

  TIDE_INLINE void aim(const product_params &p, int first, int end) {
    UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++) {
      int at = first + own_row + i * AT_ONCE;
      sources[i] = at < end ? __ldg(p.gathered.index + at) : MISSING;
    }
  }
  TIDE_INLINE void copy(const product_params &p, Panels<ROWS, SIDE> &to, int first_column) const {
    UNROLL for (int panel = 0; panel < SIDE / PANEL; panel++) {
      unsigned column = first_column + panel * PANEL + piece * WIDTH;
      unsigned existing = column < p.gathered.columns ? p.gathered.rows : 0;
      const char *from = p.gathered.data + 2LL * column;
      asm volatile("" : "+l"(from)); // or the compiler adds its two terms again for every row
      UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++) {
        copy_async(to.bytes[panel][i * AT_ONCE] + (place ^ i * AT_ONCE % 8 * 16),
                   moved(from, sources[i], p.gathered.row_bytes), sources[i] < existing);
      }
    }
  }
};

// The maps of grouped depth have their rows twice over, as attention's do, so what follows a group arrives as zeros.
TIDE_INLINE Source at_depth(const product_params &p, const Tile &tile, int depth, int batch) {
  if (SCHEDULE == SCHEDULE_DEPTH_GROUPS) return {p.depth - (tile.far - depth), 0, tile.far, 0};
  return {depth, 0, 0, batch};
}

template <class A>
TIDE_INLINE void fetch_a(const product_params &p, int term, const Tile &tile, int depth, A &a, Barrier &loaded) {
  if constexpr (A_DENSE_IN_DEPTH) {
    fetch_box(a.bytes, p.term[term].a, {tile.top}, depth, loaded);
  } else {
    UNROLL for (int panel = 0; panel < PRODUCT_ROWS / PANEL; panel++)
        fetch_box(a.bytes[panel], p.term[term].a, at_depth(p, tile, depth, 0), tile.top + panel * PANEL, loaded);
  }
}

// The blocks of a cluster have b in common, and take turns to bring its pieces to both.
template <class B>
TIDE_INLINE void fetch_b(const product_params &p, int term, const Tile &tile, int depth, B &b, Barrier &loaded) {
  constexpr int PIECE = B_DENSE_IN_DEPTH ? TILE_COLUMNS / 2 : PANEL;
  int batch = SCHEDULE == SCHEDULE_ROW_GROUPS ? tile.group : 0;
  UNROLL for (int piece = 0; piece < TILE_COLUMNS / PIECE; piece++) {
    if (piece % CLUSTER != blockIdx.x % CLUSTER) continue;
    int column = tile.left + piece * PIECE % TILE_WIDTH;
    Source from = B_DENSE_IN_DEPTH ? Source{column, 0, 0, batch} : at_depth(p, tile, depth, batch);
    fetch_box<CLUSTER == 2 ? Fetch::TO_PAIR : Fetch::PLAIN>(
        reinterpret_cast<char *>(&b) + piece * PIECE * PANEL_ROW_BYTES, p.term[term].b[piece * PIECE / TILE_WIDTH],
        from, B_DENSE_IN_DEPTH ? depth : column, loaded);
  }
}

template <int WHICH> TIDE_INLINE auto &side_of(Stages &stages, int stage) {
  if constexpr (WHICH == GATHER_B)
    return stages.b[stage];
  else
    return stages.a[stage];
}

TIDE_INLINE void load_tiles(const product_params &p, Stages &stages, Ring<STAGES> &ring) {
  constexpr int BYTES = (GATHER != GATHER_A) * sizeof stages.a[0] + (GATHER != GATHER_B) * sizeof stages.b[0];
  constexpr bool GATHERS_DEPTH = GATHER == GATHER_B || (GATHER == GATHER_A && !A_DENSE_IN_DEPTH);
  Gather<Choose<GATHER == GATHER_B, TileOf<false, TILE_COLUMNS>, TileOf<A_DENSE_IN_DEPTH, PRODUCT_ROWS>>> gather;
  unsigned use = 0;
  auto load_term = [&](int term, const Tile &tile, int far) {
#pragma unroll 1
    for (int depth = tile.near; depth < far; depth += PRODUCT_DEPTH, use++) {
      if (GATHERS_DEPTH) gather.aim(p, depth, tile.far);
      Barrier &loaded = ring.await_free(use);
      __syncwarp(); // or a lane could miss a whole turn of the ring
      if (threadIdx.x % (LOADERS * WARP) == 0) {
        loaded.arrive_expecting(BYTES);
        if (GATHER != GATHER_A) fetch_a(p, term, tile, depth, stages.a[use % STAGES], loaded);
        if (GATHER != GATHER_B) fetch_b(p, term, tile, depth, stages.b[use % STAGES], loaded);
      }
#if GATHER
      gather.copy(p, side_of<GATHER>(stages, use % STAGES),
                  !GATHERS_DEPTH       ? depth
                  : GATHER == GATHER_A ? tile.top
                                       : tile.left);
      loaded.arrive_after_copies();
#endif
    }
  };
  each_tile(p, [&](const Tile &tile) {
    if (GATHER && !GATHERS_DEPTH) gather.aim(p, tile.top, tile.bottom);
    load_term(0, tile, tile.far);
    if (TERMS == 2) load_term(1, tile, p.second_depth);
  });
}

// The descriptor of 16 steps of depth from `depth`, and of the rows of a or the columns of b from `first`.
template <bool DENSE_IN_DEPTH, int SIDE> TIDE_INLINE uint32_t slice(uint32_t tile, int first, int depth) {
  return DENSE_IN_DEPTH ? moved_to<SIDE>(tile, first, depth) : moved_to<PRODUCT_DEPTH>(tile, depth, first);
}

// One warpgroup's way through the ring. It has half the rows of each tile.
struct Multiplier {
  Stages &stages;
  Ring<STAGES> &ring;
  int half;
  unsigned use = 0;

  TIDE_INLINE void release(unsigned used) const {
    int lane = threadIdx.x % WARP;
    if (CLUSTER == 2 && lane < 2) ring.released[used % STAGES].arrive_in(lane);
    if (CLUSTER == 1 && lane == 0) ring.released[used % STAGES].arrive();
  }

  // For a half with no rows, which leaves the tensor cores to the other.
  TIDE_INLINE void skip(int near, int far) {
#pragma unroll 1
    for (int depth = near; depth < far; depth += PRODUCT_DEPTH, use++) {
      ring.await_loaded(use);
      __syncwarp();
      release(use);
    }
  }

  // Starts to multiply DEPTH of the current stage, from `first`.
  template <int DEPTH> TIDE_INLINE void step(Sums &sums, int first, bool adds) const {
    constexpr int PART = TILE_COLUMNS / PARTS;
    constexpr Operands FORM = FP8 ? Operands::BYTES
                              : A_DENSE_IN_DEPTH
                                  ? (B_DENSE_IN_DEPTH ? Operands::ROWS_BY_ROWS : Operands::ROWS_BY_COLUMNS)
                              : B_DENSE_IN_DEPTH ? Operands::COLUMNS_BY_ROWS
                                                 : Operands::COLUMNS_BY_COLUMNS;
    uint32_t a = describe(stages.a[use % STAGES]), b = describe(stages.b[use % STAGES]);
    a = slice<A_DENSE_IN_DEPTH, PRODUCT_ROWS>(a, half * GROUP_ROWS, first);
    b = slice<B_DENSE_IN_DEPTH, TILE_COLUMNS>(b, 0, first);
    begin_products();
    UNROLL for (int k = 0; k < DEPTH; k += 16) {
      UNROLL for (int column = 0; column < TILE_COLUMNS; column += PART) {
        wgmma<PART, FORM>(reinterpret_cast<float(&)[PART / 8][4]>(sums[column / 8]),
                          slice<B_DENSE_IN_DEPTH, TILE_COLUMNS>(b, column, k), k > 0 || adds,
                          slice<A_DENSE_IN_DEPTH, PRODUCT_ROWS>(a, 0, k));
      }
    }
    commit_products();
  }

  // The tile must have some depth. The second term is often thin, so it stops where its depth does.
  TIDE_INLINE void multiply(const Tile &tile, int second_depth, Sums &sums) {
    // The other half keeps the tensor cores busy while this one waits, which frees a stage sooner. With stages to
    // spare, it is better to have a step queued, for when the finishers hold up this warp.
    constexpr int QUEUED = FINISHERS > 0 && STAGES > 3 && !GATHER;
    int depth = tile.near;
#pragma unroll 1
    do {
      ring.await_loaded(use);
      if (GATHER) publish_shared(); // what the loading threads copied
      step<PRODUCT_DEPTH>(sums, 0, depth > tile.near);
      await_products<QUEUED>();
      if (!QUEUED || depth > tile.near) release(use - QUEUED);
      use++;
    } while ((depth += PRODUCT_DEPTH) < tile.far);
    if (QUEUED) await_products<0>(), release(use - 1);
#pragma unroll 1
    for (int rest = second_depth; rest > 0; rest -= PRODUCT_DEPTH) {
      ring.await_loaded(use);
      if (rest >= PRODUCT_DEPTH) step<PRODUCT_DEPTH>(sums, 0, true), await_products<0>();
#pragma unroll 1
      for (int k = 0; k < rest && rest < PRODUCT_DEPTH; k += 16) step<16>(sums, k, true), await_products<0>();
      release(use++);
    }
    pin(sums);
  }
};
