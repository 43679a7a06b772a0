// A matrix product for sm_90a, with an epilogue that the caller writes.
//
// Tile    A block takes 128 x TILE_COLUMNS sums at a time, in the order of schedule.cuh. The blocks of a CLUSTER take
//         tiles one above the other. With GATED, the two halves of the columns come from two matrices, and meet in the
//         epilogue. With two TERMS, the sums go on through a second a and b.
// Warps   Two warpgroups multiply 64 rows each (main_loop.cuh), leave the rounded products in shared memory, and go on.
//         FINISHERS run the epilogue on them meanwhile (epilogue.cuh), so the tensor cores do not wait for it. With
//         no finishers, the sums go from the registers to a RESULT, or with ADDS are added to it.
//         SUMMERS may then add up a's rows from the same stages, as a bias's gradient needs beside its weight's.
//         LOADERS come last. One of their threads drives the copy engine, and all of them gather rows.
//         With 16 WARPS, the last four give up registers, and a product is made in PARTS, as the compiler allows no
//         instruction more registers than a thread starts with.
// Invariants
//   - A stage is refilled only after the multiplying and summing warps of the whole cluster have released it.
//   - What lies outside a and b, or past a group's depth, arrives as zeros. What lies outside a result is never stored.
//   - No block ends while another may still write to its shared memory.
#include "kernels/matmul/main_loop.cuh"
#if FINISHERS
#include "kernels/matmul/epilogue.cuh"
#endif

struct Shared {
  Stages stages;
#if FINISHERS
  Handover handover;
#endif
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

#if FINISHERS
TIDE_INLINE void hand_over(const Sums &sums, Handover &handover, int half) {
  int lane = threadIdx.x % WARP;
  uint32_t row =
      shared_address(&handover.products[half * GROUP_ROWS + strip_in_group() + lane % 16][lane / 16 * WIDTH]);
  UNROLL for (int block = 0; block < TILE_COLUMNS / 8; block += 2) {
    auto pair = [&](int i) { return pack<T>(sums[block + i / 2][i % 2 * 2], sums[block + i / 2][i % 2 * 2 + 1]); };
    store_matrices(row + 8 * block * sizeof(T), pair(0), pair(1), pair(2), pair(3));
  }
}
#else
// A factor of 0 stands for sums that were never made.
TIDE_INLINE void store_sums(const product_params &p, const Tile &tile, const Sums &sums, int half, float factor) {
  UNROLL for (int r = 0; r < 2; r++) {
    int row = tile.top + half * GROUP_ROWS + strip_in_group() + lane_row() + 8 * r, columns = p.columns - tile.left;
    RESULT *to = static_cast<RESULT *>(p.operand->data) + tile.group * p.operand->group_stride + tile.left;
    to = moved(to, row, p.operand->row_bytes);
#if ADDS
    UNROLL for (int block = 0; block < TILE_COLUMNS / 8; block++) {
      if (row < tile.bottom && 8 * block < columns)
        atomic_add(to + 8 * block + lane_column(), sums[block][2 * r], sums[block][2 * r + 1]);
    }
#else
    store_row(row < tile.bottom ? to : nullptr, columns, sums, r, factor);
#endif
  }
}
#endif

TIDE_INLINE void multiply_tiles(const product_params &p, Shared &shared, int half) {
  Multiplier multiplier = {shared.stages, shared.ring, half};
  [[maybe_unused]] int parity = 1;
  int second_depth = TERMS == 2 ? p.second_depth : 0;
  float scale = 1;
  UNROLL for (const float *factor : p.scales) scale *= FP8 && factor ? *factor : 1;
  Sums sums;
  each_tile(p, [&](const Tile &tile) {
    bool has_rows = tile.top + half * GROUP_ROWS < tile.bottom;
    bool works = has_rows && (SCHEDULE != SCHEDULE_DEPTH_GROUPS || tile.near < tile.far);
    if (works) {
      multiplier.multiply(tile, second_depth, sums);
      if (FP8) scale_rows(sums, {scale, scale});
    } else {
      multiplier.skip(tile.near, tile.far), multiplier.skip(0, second_depth);
    }
#if FINISHERS
    shared.handover.emptied[half].await(parity), parity ^= 1;
    if (works) hand_over(sums, shared.handover, half);
    __syncwarp();
    if (threadIdx.x % WARP == 0) shared.handover.filled[half].arrive();
#else
    if (ADDS ? works : has_rows) store_sums(p, tile, sums, half, SCHEDULE != SCHEDULE_DEPTH_GROUPS || works);
#endif
  });
}

#if SUMMERS
// A warp has one panel of a, and a lane has one vector of it, at every fourth step of depth. The tiles that lie side by
// side have the same a, so they take turns, and each leaves a partial sum.
TIDE_INLINE void sum_tiles(const product_params &p, Shared &shared, int panel) {
  static_assert(SUMMERS * PANEL == PRODUCT_ROWS && !A_DENSE_IN_DEPTH && TERMS == 1);
  Multiplier reader = {shared.stages, shared.ring, panel};
  int lane = threadIdx.x % WARP, across = (p.columns + TILE_WIDTH - 1) / TILE_WIDTH;
  each_tile(p, [&](const Tile &tile) {
    float totals[WIDTH] = {};
#pragma unroll 1
    for (int depth = tile.near, wait = tile.left / TILE_WIDTH; depth < tile.far; depth += PRODUCT_DEPTH) {
      shared.ring.await_loaded(reader.use);
      if (wait-- == 0) {
        wait = across - 1;
        UNROLL for (int i = 0; i < PRODUCT_DEPTH / 4; i++) {
          int at = 4 * i + lane / 8;
          float values[WIDTH];
          load<T>(values, shared.stages.a[reader.use % STAGES].bytes[panel][at], (lane % 8 ^ at % 8) * WIDTH);
          UNROLL for (int k = 0; k < WIDTH; k++) totals[k] += values[k];
        }
      }
      __syncwarp();
      reader.release(reader.use++);
    }
    int row = tile.top + panel * PANEL + lane % 8 * WIDTH;
    float *to = p.a_sums + (i64(tile.group) * across + tile.left / TILE_WIDTH) * p.rows + row;
    UNROLL for (int k = 0; k < WIDTH; k++) {
      totals[k] += __shfl_xor_sync(ALL_LANES, totals[k], 8);
      totals[k] += __shfl_xor_sync(ALL_LANES, totals[k], 16);
      if (lane < 8 && row + k < tile.bottom) to[k] = totals[k];
    }
  });
}
#endif

CLUSTER_KERNEL(ENTRY, product_params, WARPS *WARP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->ring.start(CLUSTER * (MULTIPLIERS + SUMMERS), 1 + (GATHER ? LOADERS * WARP : 0));
#if FINISHERS
    for (int half = 0; half < 2; half++)
      shared->handover.filled[half].start(MULTIPLIERS / 2), shared->handover.emptied[half].start(PATCHES_ACROSS);
#endif
    publish_shared();
  }
  meet_cluster<CLUSTER>();
  await_earlier_kernels();
  int warp = uniform(threadIdx.x / WARP);
  if (warp < MULTIPLIERS) {
    if (PARTS > 1) keep_registers<168, 4>();
    multiply_tiles(p, *shared, warp / 4);
#if FINISHERS
  } else if (warp < MULTIPLIERS + FINISHERS) {
    finish_tiles(p, shared->handover, warp - MULTIPLIERS);
#elif SUMMERS
  } else if (warp < MULTIPLIERS + SUMMERS) {
    sum_tiles(p, *shared, warp - MULTIPLIERS);
#endif
  } else {
    if (PARTS > 1) keep_registers<48, 4>();
    if (warp < MULTIPLIERS + FINISHERS + SUMMERS + LOADERS) load_tiles(p, shared->stages, shared->ring);
  }
  __syncwarp();
  meet_cluster<CLUSTER>();
}
