// sum = dropout(x * row_scale * column_scale) + dropout(x2) + residual, rounded to SUM; y = norm(sum) * weight + bias,
// and y2 likewise. The variance is taken about the mean, in a second pass over registers, so it survives a large mean.
#include "kernels/add_norm/rows.cuh"

template <class Weight, class Bias>
TIDE_SHARED void apply_weight(Values &y, const Values &sum, REAL mean, REAL scale, const void *weights,
                              const void *biases, i64 column) {
  Values weight;
  load_or<Weight>(weight, weights, column, 1);
  load_or<Bias>(y, biases, column, 0);
  UNROLL for (int i = 0; i < WIDTH; i++) y[i] += (sum[i] - mean) * scale * weight[i];
}

KERNEL(add_norm_forward, add_norm_params, THREADS) {
  i64 row = i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM;
  bool active = row < p.rows;
  Place at = place_of(p, row, active);
  Values sum[SLOTS];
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
    widen(sum[slot], narrow<SUM>(sum[slot]));
  };
  if (CACHED) each_vector(p, active, make_sum);

  REAL mean = 0, variance = 0;
  each_vector(p, active, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    if (p.sum.data) store<SUM>(p.sum.data, row * p.columns + column, sum[slot]);
    UNROLL for (int i = 0; i < WIDTH; i++) mean += sum[slot][i];
  });
  mean = CENTRED ? team_sum<TEAM>(mean) / REAL(p.columns) : 0;
  each_vector(p, active, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    UNROLL for (int i = 0; i < WIDTH; i++) variance += (sum[slot][i] - mean) * (sum[slot][i] - mean);
  });
  REAL scale = rsqrt(team_sum<TEAM>(variance) / REAL(p.columns) + REAL(p.eps));
  REAL statistics[] = {mean, scale};
  if (active && threadIdx.x % TEAM == 0) store<REAL>(p.statistics, 2 * row, statistics);

  each_vector(p, active && at.has_y, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    Values y;
    apply_weight<WEIGHT, BIAS>(y, sum[slot], mean, scale, p.weight, p.bias, column);
    store<X>(p.y.data, at.y_row * p.columns + column, y);
    if constexpr (given<WEIGHT2>) {
      apply_weight<WEIGHT2, BIAS2>(y, sum[slot], mean, scale, p.weight2, p.bias2, column);
      store<X>(p.y2.data, at.y_row * p.columns + column, y);
    }
  });
}
