// x weight^T for up to X_ROWS rows of x, at the speed of reading the weights once, and an epilogue as in epilogue.cuh.
//
// Tile    The weights are wgmma's left side, so few rows waste nothing. Each of GROUPS warpgroups has 64 outputs; with
//         two PRODUCTS, those of its own matrix. The last warp drives the copy engine.
// Splits  The blocks of a CLUSTER take the steps of one tile in turn. Each then leaves its sums in its ring, and
//         adds up a share of the rows from them all, in a fixed order.
// Early   The ring fills with weights before the kernels ahead of this one end, and two blocks fit on a multiprocessor.
//         So memory stays busy through the small kernels between two products.
#include "kernels/common/wgmma.cuh"
#include "kernels/elementwise/math.cuh"
#include "kernels/matmul/params.h"

constexpr int MULTIPLIERS = GROUPS * WARPGROUP, TILE = GROUPS * GROUP_ROWS / PRODUCTS;

struct Stage {
  Panels<GROUP_ROWS, DEPTH> weights[GROUPS];
  Panels<X_ROWS, DEPTH> x;
};
struct Shared {
  union {
    Stage stages[STAGES];
    float sums[X_ROWS][GROUPS * GROUP_ROWS + 4]; // padded, to spread a column over the banks
  };
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE int first_output() { return blockIdx.x / CLUSTER * TILE; }
TIDE_INLINE int depth_of(int use) { return (use * CLUSTER + blockIdx.x % CLUSTER) * DEPTH; }

// They leave the cache first, so that they do not push out the small tensors and the code of other kernels.
TIDE_INLINE void fetch_weights(const hopper_few_rows_params &p, Shared &shared, int use) {
  Barrier &loaded = shared.ring.await_free(use);
  loaded.arrive_expecting(sizeof(Stage));
  UNROLL for (int group = 0; group < GROUPS; group++) {
    UNROLL for (int panel = 0; panel < DEPTH / PANEL; panel++)
        fetch_box<Fetch::ONCE>(shared.stages[use % STAGES].weights[group].bytes[panel], p.weight[group % PRODUCTS],
                               {first_output() + group / PRODUCTS * GROUP_ROWS}, depth_of(use) + panel * PANEL, loaded);
  }
}

TIDE_INLINE void load_stages(const hopper_few_rows_params &p, Shared &shared, int uses) {
  int early = p.is_settled ? min(uses, STAGES) : 0;
  prefetch_map(p.x);
  for (int use = 0; use < early; use++) fetch_weights(p, shared, use);
  await_earlier_kernels();
  for (int use = 0; use < uses; use++) {
    if (use >= early) fetch_weights(p, shared, use);
    UNROLL for (int panel = 0; panel < DEPTH / PANEL; panel++)
        fetch_box(shared.stages[use % STAGES].x.bytes[panel], p.x, {}, depth_of(use) + panel * PANEL,
                  shared.ring.loaded[use % STAGES]);
  }
}

TIDE_INLINE void multiply_stages(const hopper_few_rows_params &p, Shared &shared, int uses) {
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
    await_products<0>();
    shared.ring.release(use);
  } while (++use < uses);
  pin(sums);
  asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory"); // nothing reads the stages any more
  int output = threadIdx.x / WARP * 16 + lane_row();
  UNROLL for (int i = 0; i < X_ROWS / 2; i++) shared.sums[i / 4 * 8 + lane_column() + i % 2][output + i / 2 % 2 * 8] =
      sums[i / 4][i % 4];
}

TIDE_INLINE float over_splits(const float &own) {
  float total = CLUSTER == 1 ? own : in_block(0, own);
  UNROLL for (int block = 1; block < CLUSTER; block++) total += in_block(block, own);
  return total;
}

// One element of each operand up to K.
template <int K> struct Elements : Elements<K - 1> {
  using Item = typename Nth<K, DTYPES>::Type;
  Item value;

  template <bool STORES> TIDE_INLINE void move(const hopper_few_rows_params &p, int row, int column) {
    Elements<K - 1>::template move<STORES>(p, row, column);
    const few_rows_operand &matrix = p.operand[K];
    Item &stored = static_cast<Item *>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
    if (!STORES && K < INPUTS) value = stored;
    if (STORES && K >= INPUTS) stored = value;
  }
  template <class From> TIDE_INLINE void set(From from) { value = convert<Item>(from); }
};
template <> struct Elements<-1> {
  template <bool> TIDE_INLINE void move(const hopper_few_rows_params &, int, int) {}
};

struct Result : Elements<INPUTS + OUTPUTS - 1> {
  float products[PRODUCTS];

  template <int K> TIDE_INLINE auto input() const {
    if constexpr (K < PRODUCTS)
      return convert<SUM>(products[K]);
    else
      return Elements<K - PRODUCTS>::value;
  }
};

#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) convert<type>(result.input<k>())
#define OUTPUT(k, value) static_cast<Elements<INPUTS + k> &>(result).set(value);

// A thread has one column. It loads a batch of rows before it stores any, as an output may be an input.
TIDE_INLINE void finish(const hopper_few_rows_params &p, const Shared &shared) {
  constexpr int APART = MULTIPLIERS / TILE * CLUSTER, BATCH = X_ROWS > 2 * APART ? 4 : X_ROWS > APART ? 2 : 1;
  [[maybe_unused]] constexpr int group = 0;
  int column = first_output() + threadIdx.x % TILE;
  if (column >= p.outputs) return;
#pragma unroll 1
  for (int first = threadIdx.x / TILE * CLUSTER + blockIdx.x % CLUSTER; first < p.rows; first += BATCH * APART) {
    Result results[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      int row = first + i * APART < p.rows ? first + i * APART : first;
      results[i].move<false>(p, row, column);
      UNROLL for (int k = 0; k < PRODUCTS; k++) results[i].products[k] =
          over_splits(shared.sums[row][k * TILE + threadIdx.x % TILE]);
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      Result &result = results[i];
      int row = first + i * APART;
      BODY;
      if (row < p.rows) result.move<true>(p, row, column);
    }
  }
}

CLUSTER_KERNEL(hopper_few_rows, hopper_few_rows_params, MULTIPLIERS + WARP, 2) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) shared->ring.start(MULTIPLIERS / WARP), publish_shared();
  __syncthreads();
  int uses = (p.steps - int(blockIdx.x % CLUSTER) + CLUSTER - 1) / CLUSTER;
  bool multiplies = uniform(threadIdx.x < MULTIPLIERS);
  if (multiplies) {
    await_earlier_kernels();
    multiply_stages(p, *shared, uses);
  } else if (threadIdx.x == MULTIPLIERS) {
    load_stages(p, *shared, uses);
  }
  __syncwarp();
  meet_cluster<CLUSTER>();
  if (multiplies) finish(p, *shared);
  leave_cluster<CLUSTER>();
}
