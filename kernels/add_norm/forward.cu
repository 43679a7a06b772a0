// sum = dropout(x * row_scale * column_scale) + dropout(x2) + residual, rounded to SUM; y = norm(sum) * weight + bias,
// and y2 likewise. The variance is taken about the mean, in a second pass over registers, so it survives a large mean.
#include "kernels/add_norm/rows.cuh"

template <class Weight, class Bias>
TIDE_INLINE void apply_weight(Values &y, const Values &sum, REAL mean, REAL scale, const void *weights,
                              const void *biases, i64 column) {
  Values weight;
  load_or<Weight>(weight, weights, column, 1);
  load_or<Bias>(y, biases, column, 0);
  UNROLL for (int i = 0; i < WIDTH; i++) y[i] += normalised(sum[i], mean, scale) * weight[i];
}

constexpr REAL LEAST_NORMAL = is_same<REAL, f32> ? 0x1p-126 : 0x1p-1022;

// Rows that share a warp or a barrier must all take a branch that sums across threads, or none.
TIDE_INLINE bool any_row_nearby(bool takes_branch) {
  if (ROW_THREADS < WARP) return __any_sync(ALL_LANES, takes_branch);
  return ROW_THREADS > WARP && BLOCK_ROWS > 1 ? __syncthreads_or(takes_branch) : takes_branch;
}

// For the rare row whose sums overflow or underflow: measures it again, scaled by a power of two to about 1.
template <class Each>
TIDE_INLINE void measure_scaled(const add_norm_params &p, bool wanted, REAL &mean, REAL &scale, Each each_value) {
  REAL largest = LEAST_NORMAL, centre = 0, squares = 0;
  each_value([&](REAL x) { largest = fmax(largest, fabs(x)); });
  int exponent = ilogb(team_max<ROW_THREADS>(largest));
  REAL factor = ldexp(REAL(1), -exponent), per_column = 1 / REAL(p.columns);
#pragma unroll 1
  for (int pass = 0; CENTRED && pass < 2; pass++) { // the second finds the rounding error of the first
    REAL offset = 0;
    each_value([&](REAL x) { offset += x * factor - centre; });
    centre += team_sum<ROW_THREADS>(offset) * per_column;
  }
  each_value([&](REAL x) { squares += (x * factor - centre) * (x * factor - centre); });
  REAL deviation = ldexp(sqrt(team_sum<ROW_THREADS>(squares) * per_column), exponent);
  if (wanted) mean = ldexp(centre, exponent), scale = 1 / hypot(deviation, sqrt(REAL(p.eps)));
}

// Where a multiprocessor holds three of the widest blocks, the compiler would spill to fit the third. 0 sets no bound.
constexpr bool HOLDS_THREE = __CUDA_ARCH__ > 800 && __CUDA_ARCH__ < 900 && THREADS == 512;
constexpr int LEAST_BLOCKS = HOLDS_THREE && DROPOUT && INPUT_ROWS && VECTORS == 1 && is_same<REAL, f32> ? 2 : 0;

KERNEL_ENTRY(add_norm_forward, add_norm_params, THREADS, LEAST_BLOCKS) {
  if constexpr (FEW_ROWS && given<WEIGHT>)
    each_vector(p, true, [&](int, i64 column) {
      using Weight = Choose<given<WEIGHT>, WEIGHT, char>; // outside a template, even a discarded branch must compile
      tide_prefetch(static_cast<const Weight *>(p.weight) + column);
    });
  await_earlier_kernels();
  i64 row = i64(gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
  bool active = BLOCK_ROWS == 1 || row < p.rows;
  RowInfo at = row_info(p, row, active);
  Values sum[SLOTS], weight[SLOTS], bias[SLOTS];
  if (FEW_ROWS) // nothing else would hide the wait for them
    each_vector(p, active, [&](int slot, i64 column) {
      load_or<WEIGHT>(weight[slot], p.weight, column, 1), load_or<BIAS>(bias[slot], p.bias, column, 0);
    });
  auto make_sum = [&](int slot, i64 column) {
    Values residual, x2;
    load_or_zero<X>(at.has_x, sum[slot], p.x, at.x_row, column);
    load_or<X2>(x2, p.x2.data, row * p.x2.stride[0] + column, 0);
    load_or<RESIDUAL>(residual, p.residual.data, row * p.residual.stride[0] + column, 0);
    if (at.has_x) scale_columns(sum[slot], p, column), scale_and_drop_row(sum[slot], p, at, column);
    if constexpr (given<X2>) {
      drop_second(x2, p, row, column);
      UNROLL for (int i = 0; i < WIDTH; i++) sum[slot][i] += x2[i];
    }
    UNROLL for (int i = 0; i < WIDTH; i++) sum[slot][i] += residual[i];
    widen(sum[slot], narrow<SUM>(sum[slot])); // normalise the rounded sum, which is what backward will read
  };
  if (CACHED) each_vector(p, active, make_sum); // in a pass of its own, so that no load waits behind a store

  REAL mean = 0, variance = 0;
  each_vector(p, active, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    if (p.sum.data) store<SUM>(p.sum.data, row * p.columns + column, sum[slot]);
    UNROLL for (int i = 0; i < WIDTH; i++) mean += sum[slot][i];
  });
  mean = CENTRED ? team_sum<ROW_THREADS>(mean) / REAL(p.columns) : 0;
  each_vector(p, active, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    UNROLL for (int i = 0; i < WIDTH; i++) variance += (sum[slot][i] - mean) * (sum[slot][i] - mean);
  });
  variance = team_sum<ROW_THREADS>(variance) / REAL(p.columns) + REAL(p.eps);
  REAL scale = rsqrt(variance);
  bool out_of_range = active && !(variance >= LEAST_NORMAL && variance < INFINITY);
  if (any_row_nearby(out_of_range)) {
    // Loops over a copy in local memory, as unrolled ones would raise the whole kernel's registers.
    REAL copy[SLOTS * WIDTH];
    int copied = 0;
    auto keep = [&](int slot, i64) {
      UNROLL for (int i = 0; i < WIDTH; i++) copy[slot * WIDTH + i] = sum[slot][i];
      copied = (slot + 1) * WIDTH;
    };
    if (CACHED) each_vector(p, active, keep);
    measure_scaled(p, out_of_range, mean, scale, [&](auto visit) {
      auto visit_copy = [&] {
#pragma unroll 1
        for (int i = 0; i < copied; i++) visit(copy[i]);
      };
      if (CACHED) return visit_copy();
      each_vector(p, active, [&](int slot, i64 column) { make_sum(slot, column), keep(slot, column), visit_copy(); });
    });
  }
  REAL statistics[] = {mean, scale};
  if (active && threadIdx.x % ROW_THREADS == 0) store<REAL>(p.statistics, 2 * row, statistics);

  Values y[SLOTS];
  auto make_y = [&](int slot, i64 column) {
    if (FEW_ROWS) {
      UNROLL for (int i = 0; i < WIDTH; i++) y[slot][i] =
          bias[slot][i] + normalised(sum[slot][i], mean, scale) * weight[slot][i];
    } else {
      apply_weight<WEIGHT, BIAS>(y[slot], sum[slot], mean, scale, p.weight, p.bias, column);
    }
  };
  constexpr bool WEIGHTS_FIRST = EXACTLY && !given<WEIGHT2>; // the parallel form has no registers for both y and sum
  if (WEIGHTS_FIRST) each_vector(p, active && at.has_y, make_y);
  each_vector(p, active && at.has_y, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    if (!WEIGHTS_FIRST) make_y(slot, column);
    store<X>(p.y.data, at.y_row * p.columns + column, y[slot]);
    if constexpr (given<WEIGHT2>) {
      apply_weight<WEIGHT2, BIAS2>(y[slot], sum[slot], mean, scale, p.weight2, p.bias2, column);
      store<X>(p.y2.data, at.y_row * p.columns + column, y[slot]);
    }
  });
}
