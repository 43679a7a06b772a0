// The gradients of add_norm. Blocks stay resident and stride over the rows. A thread keeps its columns' share of the
// gradients of the weights, biases and column scale, and the block writes one row of `partials` for each, in a fixed
// order. A row with no place in y counts as zeros, so whatever it holds cannot reach those gradients.
#include "kernels/add_norm/rows.cuh"

constexpr int OUTPUTS = given<WEIGHT2> ? 2 : 1, NORM_SHARES = 2 * OUTPUTS, SHARES = NORM_SHARES + given<COLUMN_SCALE>;
using Shares = Values[SLOTS][SHARES];

static_assert(CACHED || TEAMS == 1, "an uncached row sums straight into its block's partials");
static_assert(!given<WEIGHT2> || !given<COLUMN_SCALE>, "their shares have one place");

// Adds the other teams' shares to the first team's, two at a time to bound the shared memory.
TIDE_SHARED void gather_shares(Shares &shares) {
  __shared__ REAL of_thread[2][WIDTH][TEAMS > 1 ? THREADS : 1];
  UNROLL for (int slot = 0; slot < SLOTS && TEAMS > 1; slot++) {
    UNROLL for (int first = 0; first < SHARES; first += 2) {
      auto each_value = [&](auto visit) {
        UNROLL for (int i = 0; i < WIDTH; i++) {
          UNROLL for (int k = 0; k < 2; k++) {
            if (first + k < SHARES) visit(shares[slot][first + k][i], of_thread[k][i]);
          }
        }
      };
      __syncthreads();
      each_value([](REAL &mine, REAL *all) { all[threadIdx.x] = mine; });
      __syncthreads();
      for (int mate = threadIdx.x + TEAM; threadIdx.x < TEAM && mate < THREADS; mate += TEAM)
        each_value([&](REAL &mine, REAL *all) { mine += all[mate]; });
    }
  }
}

// The gradient of the normalised sum.
TIDE_SHARED void weigh(Values &weighted, const Values (&grad)[OUTPUTS], const add_norm_params &p, i64 column) {
  Values weight;
  load_or<WEIGHT>(weight, p.weight, column, 1);
  UNROLL for (int i = 0; i < WIDTH; i++) weighted[i] = grad[0][i] * weight[i];
  if constexpr (OUTPUTS > 1) {
    load_or<WEIGHT2>(weight, p.weight2, column, 1);
    UNROLL for (int i = 0; i < WIDTH; i++) weighted[i] += grad[OUTPUTS - 1][i] * weight[i];
  }
}

KERNEL(add_norm_backward, add_norm_params, THREADS, RESIDENT) {
  int team = threadIdx.x / TEAM;
  Shares shares = {};
  auto share_start = [&](int share) { return blockIdx.x * p.columns + share * (gridDim.x * p.columns); };
  auto load_shares = [&](int slot, i64 column, int first, int end) {
    UNROLL for (int k = first; k < end; k++) load<REAL>(shares[slot][k], p.partials, share_start(k) + column);
  };
  auto store_shares = [&](int slot, i64 column, int first = 0, int end = SHARES) {
    UNROLL for (int k = first; k < end; k++) store<REAL>(p.partials, share_start(k) + column, shares[slot][k]);
  };
  if (!CACHED) each_vector(p, true, store_shares);

  for (i64 first = i64(blockIdx.x) * TEAMS; first < p.rows; first += i64(gridDim.x) * TEAMS) {
    i64 row = first + team;
    bool active = row < p.rows;
    Place at = place_of(p, row, active);
    REAL mean = CENTRED && active && at.has_y ? load_one<REAL, REAL>(p.statistics, 2 * row) : 0;
    REAL scale = active && at.has_y ? load_one<REAL, REAL>(p.statistics, 2 * row + 1) : 0;
    Values grad[SLOTS][OUTPUTS], sum[SLOTS], total[SLOTS];
    auto read = [&](int slot, i64 column) {
      UNROLL for (int k = 0; k < OUTPUTS; k++)
          load_or_zero<X>(at.has_y, grad[slot][k], k ? p.y2 : p.y, at.y_row, column);
      load_or_zero<SUM>(at.has_y, sum[slot], p.sum, row, column);
      load_or<GRAD_SUM>(total[slot], p.grad_sum.data, row * p.grad_sum.stride[0] + column, 0);
    };
    if (CACHED) each_vector(p, active, read);

    REAL means[2] = {}; // of the weighted gradient, and of its product with the normalised sum
    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) read(slot, column), load_shares(slot, column, 0, NORM_SHARES);
      Values weighted;
      weigh(weighted, grad[slot], p, column);
      UNROLL for (int i = 0; i < WIDTH; i++) {
        REAL normed = normalised(sum[slot][i], mean, scale);
        UNROLL for (int k = 0; k < OUTPUTS; k++) {
          shares[slot][2 * k + WEIGHT_SHARE][i] += grad[slot][k][i] * normed;
          shares[slot][2 * k + BIAS_SHARE][i] += grad[slot][k][i];
        }
        means[0] += weighted[i];
        means[1] += weighted[i] * normed;
        if (CACHED) total[slot][i] += weighted[i] * scale;
      }
      if (!CACHED) store_shares(slot, column, 0, NORM_SHARES);
    });
    team_sums<TEAM>(means);
    REAL shift = CENTRED ? means[0] / REAL(p.columns) * scale : 0, tilt = means[1] / REAL(p.columns) * scale;

    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) {
        Values weighted;
        read(slot, column), weigh(weighted, grad[slot], p, column);
        UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] += weighted[i] * scale;
      }
      UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] -= shift + normalised(sum[slot][i], mean, scale) * tilt;
      store_if_given<RESIDUAL>(p.residual.data, row * p.columns + column, total[slot]);
      if constexpr (given<X2>) {
        Values x2_grad;
        UNROLL for (int i = 0; i < WIDTH; i++) x2_grad[i] = total[slot][i];
        drop_second(x2_grad, p, row, column);
        store<X>(p.x2.data, row * p.columns + column, x2_grad);
      }
      if (!at.has_x) return;
      scale_and_drop_row(total[slot], p, at, column);
      if constexpr (given<COLUMN_SCALE>) {
        Values x;
        load<X>(x, p.saved_x.data, at.x_row * p.saved_x.stride[0] + column);
        if (!CACHED) load_shares(slot, column, NORM_SHARES, SHARES);
        UNROLL for (int i = 0; i < WIDTH; i++) shares[slot][SHARES - 1][i] += total[slot][i] * x[i];
        if (!CACHED) store_shares(slot, column, NORM_SHARES, SHARES);
        scale_columns(total[slot], p, column);
      }
      store<X>(p.x.data, at.x_row * p.columns + column, total[slot]);
    });
  }

  if constexpr (CACHED) {
    gather_shares(shares);
    each_vector(p, team == 0, store_shares);
  }
}
