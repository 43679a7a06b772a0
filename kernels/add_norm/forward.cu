// sum = dropout(x) + residual, rounded to SUM; y = norm(sum) * weight + bias. The variance is taken about the mean, in
// a second pass over registers, so it survives a large mean.
#include "kernels/add_norm/rows.cuh"

KERNEL(add_norm_forward, add_norm_params, THREADS) {
  i64 row = i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM;
  bool active = row < p.rows;
  Values sum[SLOTS];
  auto make_sum = [&](int slot, i64 column) {
    Values residual;
    load<X>(sum[slot], p.x.data, row * p.x.stride[0] + column);
    load_or<RESIDUAL>(residual, p.residual.data, row * p.residual.stride[0] + column, 0);
    if (DROPOUT) drop(sum[slot], p.dropout, row * p.columns + column);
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

  each_vector(p, active, [&](int slot, i64 column) {
    if (!CACHED) make_sum(slot, column);
    Values weight, y;
    load_or<WEIGHT>(weight, p.weight, column, 1);
    load_or<BIAS>(y, p.bias, column, 0);
    UNROLL for (int i = 0; i < WIDTH; i++) y[i] += (sum[slot][i] - mean) * scale * weight[i];
    store<X>(p.y.data, row * p.columns + column, y);
  });
}
