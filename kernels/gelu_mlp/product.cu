// The two wide products of an MLP for sm_90a, with what follows each:
//
//   forward    out = gelu(a b^T + bias), and slope = its derivative
//   BACKWARD   out = (a b) * slope, and the sums of out's columns
//
// Tile    A block takes 128 x 192 results at a time. The two blocks of a cluster take tiles one above the other, and
//         each fetches half of their common part of b for both.
// Warps   0-7    two warpgroups multiply 64 rows each, leave the rounded products in shared memory, and go on.
//         8-13   each finishes 64 x 64 of them meanwhile, so the tensor cores do not wait for that arithmetic.
//         14     one thread issues every copy.
// Invariants
//   - A stage is refilled only after the multiplying warps of both blocks have released it.
//   - What lies outside a and b arrives as zeros, and what lies outside the result is never stored.
//   - No block ends while the other may still write to its shared memory.
#include "kernels/common/wgmma.cuh"
#include "kernels/gelu_mlp/params.h"

constexpr int WIDTH = 8, MULTIPLYING = 8, FINISHING = 6, BATCH = BACKWARD ? 8 : 4; // the rows that a lane has in hand

struct Shared {
  Panels<MLP_ROWS, MLP_DEPTH> a[MLP_STAGES];
  Choose<BACKWARD, Panels<MLP_DEPTH, MLP_COLUMNS>, Panels<MLP_COLUMNS, MLP_DEPTH>> b[MLP_STAGES];
  T products[MLP_ROWS][MLP_COLUMNS + WIDTH]; // padded, to spread a column over all banks
  Ring<MLP_STAGES> ring;
  Barrier filled[2], emptied[2]; // each warpgroup's half of the products
};
static_assert(sizeof(Shared) <= MLP_SHARED_BYTES);

// Calls visit(top, left, parity) for each of this block's tiles.
template <class Visit> TIDE_INLINE void each_tile(const gelu_product_params &p, Visit visit) {
  unsigned across = (p.columns + MLP_COLUMNS - 1) / MLP_COLUMNS, parity = 0;
  unsigned pairs = (p.rows + 2 * MLP_ROWS - 1) / (2 * MLP_ROWS) * across;
#pragma unroll 1
  for (unsigned pair = blockIdx.x / 2; pair < pairs; pair += gridDim.x / 2, parity ^= 1)
    visit(int(pair / across * 2 + blockIdx.x % 2) * MLP_ROWS, int(pair % across) * MLP_COLUMNS, parity);
}

TIDE_INLINE void load_tiles(const gelu_product_params &p, Shared &shared) {
  unsigned use = 0;
  each_tile(p, [&](int top, int left, int) {
#pragma unroll 1
    for (int depth = 0; depth < p.depth; depth += MLP_DEPTH, use++) {
      Barrier &loaded = shared.ring.await_free(use);
      loaded.arrive_expecting(sizeof shared.a[0] + sizeof shared.b[0]);
      shared.a[use % MLP_STAGES].fetch(p.a, {top}, loaded, depth);
      shared.b[use % MLP_STAGES].fetch_in_pair(p.b, BACKWARD ? depth : left, BACKWARD ? left : depth, loaded);
    }
  });
}

TIDE_INLINE void multiply_tiles(const gelu_product_params &p, Shared &shared, int group) {
  int lane = threadIdx.x % WARP;
  unsigned use = 0;
  float sums[MLP_COLUMNS / 8][4];
  auto release_last = [&] {
    if (lane < 2) shared.ring.released[(use - 1) % MLP_STAGES].arrive_in(lane);
  };
  each_tile(p, [&](int, int, int parity) {
#pragma unroll 1
    for (int depth = 0; depth < p.depth; depth += MLP_DEPTH, use++) {
      shared.ring.await_loaded(use);
      uint32_t a = describe(shared.a[use % MLP_STAGES]), b = describe(shared.b[use % MLP_STAGES]);
      begin_products();
      UNROLL for (int k = 0; k < MLP_DEPTH; k += 16)
          wgmma<MLP_COLUMNS, BACKWARD ? Operands::ROWS_BY_COLUMNS : Operands::ROWS_BY_ROWS>(
              sums, BACKWARD ? moved_to<MLP_DEPTH>(b, k, 0) : moved_to<MLP_COLUMNS>(b, 0, k), depth + k > 0,
              moved_to<MLP_ROWS>(a, group * GROUP_ROWS, k));
      commit_products();
      await_products<1>();
      if (depth > 0) release_last();
    }
    await_products<0>();
    pin(sums);
    release_last();
    shared.emptied[group].await(parity ^ 1);
    uint32_t row =
        shared_address(&shared.products[group * GROUP_ROWS + strip_in_group() + lane % 16][lane / 16 * WIDTH]);
    UNROLL for (int block = 0; block < MLP_COLUMNS / 8; block += 2) {
      auto pair = [&](int i) { return pack<T>(sums[block + i / 2][i % 2 * 2], sums[block + i / 2][i % 2 * 2 + 1]); };
      store_matrices(row + 8 * block * sizeof(T), pair(0), pair(1), pair(2), pair(3));
    }
    __syncwarp();
    if (lane == 0) shared.filled[group].arrive();
  });
}

// GELU is x (1 + t) / 2, where t = tanh(x (A + B x^2)). Bounding the square where t is 1 keeps the slope finite.
TIDE_INLINE void apply_gelu(float &x, float &slope) {
  constexpr float A = 0.7978845608028654F, B = 0.044715F * A, SATURATED = 100;
  float square = fmin(x * x, SATURATED), t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(x * (A + B * square)));
  float share = 0.5F + 0.5F * t;
  slope = share + (1 - t * t) * x * (A / 2 + 3 * B / 2 * square);
  x *= share;
}

// With a branch for each store, the compiler would work on one row at a time, and wait on every result.
TIDE_INLINE void store_if(bool wanted, void *base, i64 offset, const float (&values)[WIDTH]) {
  Vector<T, WIDTH> v = narrow<T>(values);
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
                   int(wanted)),
               "l"(static_cast<T *>(base) + offset), "r"(v.pairs[0]), "r"(v.pairs[1]), "r"(v.pairs[2]),
               "r"(v.pairs[3]));
}

// A lane has one vector of columns, in every fourth row.
TIDE_INLINE void finish_tiles(const gelu_product_params &p, Shared &shared, int warp) {
  int lane = threadIdx.x % WARP, group = warp % 2;
  int own_row = group * GROUP_ROWS + lane / 8, own_column = warp / 2 * PANEL + lane % 8 * WIDTH;
  each_tile(p, [&](int top, int left, int parity) {
    int column = left + own_column, rows = column < p.columns ? p.rows - top - own_row : 0;
    i64 first = i64(top + own_row) * p.columns + column, step = 4LL * p.columns;
    float bias[WIDTH] = {}, totals[WIDTH] = {};
    if (!BACKWARD && p.bias && rows > 0) load<T>(bias, p.bias, column);
#pragma unroll 1
    for (int row = 0; row < GROUP_ROWS; row += 4 * BATCH, first += BATCH * step) {
      Vector<T, WIDTH> slopes[BATCH] = {};
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (BACKWARD && row + 4 * i < rows) slopes[i] = fetch<T, WIDTH>(p.slope, first + i * step);
      }
      if (row == 0) shared.filled[group].await(parity);
      UNROLL for (int i = 0; i < BATCH; i++) {
        float values[WIDTH], slope[WIDTH];
        load<T>(values, shared.products[own_row + row + 4 * i], own_column), widen(slope, slopes[i]);
        UNROLL for (int k = 0; k < WIDTH; k++) {
          if (BACKWARD) totals[k] += values[k] *= slope[k];
          if (!BACKWARD) apply_gelu(values[k] += bias[k], slope[k]);
        }
        store_if(row + 4 * i < rows, p.out, first + i * step, values);
        if (!BACKWARD) store_if(row + 4 * i < rows && p.slope, p.slope, first + i * step, slope);
      }
    }
    __syncwarp();
    if (lane == 0) shared.emptied[group].arrive();
    if (!p.partials) return;
    UNROLL for (int k = 0; k < 2 * WIDTH; k++) totals[k / 2] += __shfl_xor_sync(ALL_LANES, totals[k / 2], 8 << k % 2);
    if (lane < 8 && rows > 0) store<f32>(p.partials, i64(top / GROUP_ROWS + group) * p.columns + column, totals);
  });
}

TIDE_INLINE void meet_other_block() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(MLP_THREADS, 1)
    gelu_product(const __grid_constant__ gelu_product_params p) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->ring.start(2 * MULTIPLYING);
    for (int group = 0; group < 2; group++)
      shared->filled[group].start(MULTIPLYING / 2), shared->emptied[group].start(FINISHING / 2);
    publish_shared();
  }
  meet_other_block();
  await_earlier_kernels();
  int warp = uniform(threadIdx.x / WARP);
  if (warp < MULTIPLYING)
    multiply_tiles(p, *shared, warp / 4);
  else if (warp < MULTIPLYING + FINISHING)
    finish_tiles(p, *shared, warp - MULTIPLYING);
  else if (threadIdx.x % WARP == 0)
    load_tiles(p, *shared);
  __syncwarp();
  meet_other_block();
}
