// x weight^T for few rows of x, at the speed of reading the weights once, and then few_rows_epilogue.cuh.
//
// Tile    Up to X_ROWS rows of x. The copy engine is slow to fill in absent rows, so those hold anything, and their
//         sums are dropped. The weights are wgmma's left side, so few rows waste nothing.
// Warps   Each of GROUPS warpgroups has 64 outputs; with two PRODUCTS, those of its own matrix. The last warp drives
//         the copy engine.
// Splits  That many blocks, a cluster, take the steps of one tile in turn. Each then leaves its sums in its ring, and
//         adds up a share of the rows from them all, in a fixed order.
// Early   The ring fills with weights before the kernels ahead of this one end. If two blocks are RESIDENT on a
//         multiprocessor, memory so stays busy from one product to the next.
#define CLUSTER SPLITS
#include "kernels/common/wgmma.cuh"
#include "kernels/matmul/few_rows_epilogue.cuh"

struct Stage {
  Panels<GROUP_ROWS, DEPTH> weights[GROUPS];
  Panels<X_ROWS, DEPTH> x;
};
struct Shared {
  union {
    Stage stages[STAGES];
    TileSums sums;
  };
  Ring<STAGES> ring;
  float scales[OWN_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE int depth_of(Place at, int use) { return (use * SPLITS + at.split) * DEPTH; }

// They leave the cache first, so that they do not push out the small tensors and the code of other kernels.
TIDE_INLINE void fetch_weights(const hopper_few_rows_params &p, Shared &shared, Place at, int use) {
  Barrier &loaded = shared.ring.await_free(use);
  loaded.arrive_expecting((GROUPS * GROUP_ROWS + p.tile_rows) * DEPTH * sizeof(T));
  UNROLL for (int group = 0; group < GROUPS; group++) {
    UNROLL for (int panel = 0; panel < DEPTH / PANEL; panel++)
        fetch_box<Fetch::ONCE>(shared.stages[use % STAGES].weights[group].bytes[panel], p.weight[group % PRODUCTS],
                               {at.left + group / PRODUCTS * GROUP_ROWS}, depth_of(at, use) + panel * PANEL, loaded);
  }
}

TIDE_INLINE void load_stages(const hopper_few_rows_params &p, Shared &shared, Place at, int uses) {
  int early = p.is_settled ? min(uses, STAGES) : 0;
  prefetch_map(p.x);
  for (int use = 0; use < early; use++) fetch_weights(p, shared, at, use);
  await_earlier_kernels();
  for (int use = 0; use < uses; use++) {
    if (use >= early) fetch_weights(p, shared, at, use);
    UNROLL for (int panel = 0; panel < DEPTH / PANEL; panel++)
        fetch_box(shared.stages[use % STAGES].x.bytes[panel], p.x, {at.top}, depth_of(at, use) + panel * PANEL,
                  shared.ring.loaded[use % STAGES]);
  }
}

TIDE_INLINE void multiply_stages(Shared &shared, int uses) {
  constexpr int QUEUED = GROUPS * RESIDENT == 1; // with no other warpgroup to keep the tensor cores busy
  int group = uniform(threadIdx.x / WARPGROUP), use = 0;
  float sums[X_ROWS / 8][4];
#pragma unroll 1
  do {
    const Stage &stage = shared.stages[use % STAGES];
    uint32_t weights = describe(stage.weights[group]), x = describe(stage.x);
    shared.ring.await_loaded(use);
    begin_products();
    UNROLL for (int k = 0; k < DEPTH; k += 16) wgmma<X_ROWS, Operands::ROWS_BY_ROWS>(
        sums, moved_to<X_ROWS>(x, 0, k), use > 0 || k > 0, moved_to<GROUP_ROWS>(weights, 0, k));
    commit_products();
    await_products<QUEUED>();
    if (use >= QUEUED) shared.ring.release(use - QUEUED);
  } while (++use < uses);
  if (QUEUED) await_products<0>();
  pin(sums);
  asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory"); // nothing reads the stages any more
  int output = threadIdx.x / WARP * 16 + lane_row();
  UNROLL for (int i = 0; i < X_ROWS / 2; i++) shared.sums[i / 4 * 8 + lane_column() + i % 2][output + i / 2 % 2 * 8] =
      sums[i / 4][i % 4];
}

CLUSTER_KERNEL(hopper_few_rows, hopper_few_rows_params, MULTIPLIERS + WARP, RESIDENT) {
  constexpr bool LOADS_EARLY = X_ROWS <= 128; // the epilogue's inputs, which more sums leave no registers for
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) shared->ring.start(MULTIPLIERS / WARP), publish_shared();
  __syncthreads();
  int tile = blockIdx.x / SPLITS, down = (p.rows + p.tile_rows - 1) / p.tile_rows;
  Place at = {tile / down * TILE, tile % down * p.tile_rows, int(blockIdx.x % SPLITS)};
  int uses = (p.steps - at.split + SPLITS - 1) / SPLITS;
  bool multiplies = uniform(threadIdx.x < MULTIPLIERS);
  Finisher finisher = {p, at};
  if (multiplies) {
    await_earlier_kernels();
    if (LOADS_EARLY) finisher.load_batch(0);
    if (SCALED) measure_rows(p, at, shared->scales);
    multiply_stages(*shared, uses);
    if (!LOADS_EARLY) finisher.load_batch(0);
  } else if (threadIdx.x == MULTIPLIERS) {
    load_stages(p, *shared, at, uses);
  }
  __syncwarp();
  meet_cluster<SPLITS>();
  if (multiplies) finisher.finish(shared->sums, shared->scales);
  leave_cluster<SPLITS>();
}
