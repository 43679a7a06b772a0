// The gradients of add_norm. Blocks stay resident and stride over the rows. A thread keeps its columns' share of the
// weight's and bias's gradients, and the block writes one row of `partials` for each, in a fixed order.
#include "kernels/add_norm/rows.cuh"

static_assert(CACHED || TEAMS == 1, "an uncached row sums straight into its block's partials");

KERNEL(add_norm_backward, add_norm_params, THREADS, RESIDENT) {
  int team = threadIdx.x / TEAM;
  i64 weight_share = blockIdx.x * p.columns, bias_share = weight_share + gridDim.x * p.columns;
  Values weight_grad[SLOTS] = {}, bias_grad[SLOTS] = {};
  auto load_shares = [&](int slot, i64 column) {
    load<REAL>(weight_grad[slot], p.partials, weight_share + column);
    load<REAL>(bias_grad[slot], p.partials, bias_share + column);
  };
  auto store_shares = [&](int slot, i64 column) {
    store<REAL>(p.partials, weight_share + column, weight_grad[slot]);
    store<REAL>(p.partials, bias_share + column, bias_grad[slot]);
  };
  if (!CACHED) each_vector(p, true, store_shares);

  for (i64 first = i64(blockIdx.x) * TEAMS; first < p.rows; first += i64(gridDim.x) * TEAMS) {
    i64 row = first + team;
    bool active = row < p.rows;
    REAL mean = CENTRED && active ? load_one<REAL, REAL>(p.statistics, 2 * row) : 0;
    REAL scale = active ? load_one<REAL, REAL>(p.statistics, 2 * row + 1) : 0;
    Values grad[SLOTS], sum[SLOTS], total[SLOTS];
    auto read = [&](int slot, i64 column) {
      load<X>(grad[slot], p.y.data, row * p.y.stride[0] + column);
      load<SUM>(sum[slot], p.sum.data, row * p.sum.stride[0] + column);
      load_or<GRAD_SUM>(total[slot], p.grad_sum.data, row * p.grad_sum.stride[0] + column, 0);
    };
    if (CACHED) each_vector(p, active, read);

    REAL means[2] = {}; // of the weighted gradient, and of its product with the normalised sum
    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) read(slot, column), load_shares(slot, column);
      Values weight;
      load_or<WEIGHT>(weight, p.weight, column, 1);
      UNROLL for (int i = 0; i < WIDTH; i++) {
        REAL normed = (sum[slot][i] - mean) * scale, weighted = grad[slot][i] * weight[i];
        weight_grad[slot][i] += grad[slot][i] * normed;
        bias_grad[slot][i] += grad[slot][i];
        means[0] += weighted;
        means[1] += weighted * normed;
        if (CACHED) total[slot][i] += weighted * scale;
      }
      if (!CACHED) store_shares(slot, column);
    });
    team_sums<TEAM>(means);
    REAL shift = CENTRED ? means[0] / REAL(p.columns) * scale : 0, tilt = means[1] / REAL(p.columns) * scale;

    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) {
        Values weight;
        read(slot, column), load_or<WEIGHT>(weight, p.weight, column, 1);
        UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] += grad[slot][i] * weight[i] * scale;
      }
      UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] -= shift + (sum[slot][i] - mean) * scale * tilt;
      store_if_given<RESIDUAL>(p.residual.data, row * p.columns + column, total[slot]);
      if (DROPOUT) drop(total[slot], p.dropout, row * p.columns + column);
      store<X>(p.x.data, row * p.columns + column, total[slot]);
    });
  }

  if constexpr (CACHED) {
    __shared__ REAL shares[2][WIDTH][TEAMS > 1 ? THREADS : 1];
    UNROLL for (int slot = 0; slot < SLOTS && TEAMS > 1; slot++) {
      __syncthreads();
      UNROLL for (int i = 0; i < WIDTH; i++) shares[0][i][threadIdx.x] = weight_grad[slot][i],
                                             shares[1][i][threadIdx.x] = bias_grad[slot][i];
      __syncthreads();
      for (int mate = threadIdx.x + TEAM; team == 0 && mate < THREADS; mate += TEAM) {
        UNROLL for (int i = 0; i < WIDTH; i++) weight_grad[slot][i] += shares[0][i][mate],
            bias_grad[slot][i] += shares[1][i][mate];
      }
    }
    each_vector(p, team == 0, store_shares);
  }
}
