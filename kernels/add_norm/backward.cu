// The gradients of add_norm. Blocks stay resident and stride over the rows. A thread sums its columns of the
// gradients of the weights, biases and column scale in registers, and the block writes one row of `partials` for each:
// atomics would have no fixed order. A row with no place in y counts as zeros, so what it holds cannot reach them.
#include "kernels/add_norm/rows.cuh"

constexpr int OUTPUTS = given<WEIGHT2> ? 2 : 1, NORM_GRADS = 2 * OUTPUTS,
              GRADS = NORM_GRADS + (given<COLUMN_SCALE> || SUMS_X);
using ColumnSums = Values[SLOTS][GRADS];

static_assert(CACHED || BLOCK_ROWS == 1, "an uncached row sums straight into its block's partials");
static_assert(!given<WEIGHT2> || !given<COLUMN_SCALE>, "their gradients have one place");

// Adds the column sums of the block's other rows to its first's, two at a time to bound the shared memory.
TIDE_INLINE void gather_sums(ColumnSums &column_sums) {
  __shared__ REAL of_thread[2][WIDTH][BLOCK_ROWS > 1 ? THREADS : 1];
  UNROLL for (int slot = 0; slot < SLOTS && BLOCK_ROWS > 1; slot++) {
    UNROLL for (int first = 0; first < GRADS; first += 2) {
      auto each_value = [&](auto visit) {
        UNROLL for (int i = 0; i < WIDTH; i++) {
          UNROLL for (int k = 0; k < 2; k++) {
            if (first + k < GRADS) visit(column_sums[slot][first + k][i], of_thread[k][i]);
          }
        }
      };
      __syncthreads();
      each_value([](REAL &mine, REAL *all) { all[threadIdx.x] = mine; });
      __syncthreads();
      for (int other = threadIdx.x + ROW_THREADS; threadIdx.x < ROW_THREADS && other < THREADS; other += ROW_THREADS)
        each_value([&](REAL &mine, REAL *all) { mine += all[other]; });
    }
  }
}

// The gradient of the normalised sum.
TIDE_INLINE void weighted_gradient(Values &weighted, const Values (&grad)[OUTPUTS], const add_norm_params &p,
                                   i64 column) {
  Values weight;
  load_or<WEIGHT>(weight, p.weight, column, 1);
  UNROLL for (int i = 0; i < WIDTH; i++) weighted[i] = grad[0][i] * weight[i];
  if constexpr (OUTPUTS > 1) {
    load_or<WEIGHT2>(weight, p.weight2, column, 1);
    UNROLL for (int i = 0; i < WIDTH; i++) weighted[i] += grad[OUTPUTS - 1][i] * weight[i];
  }
}

KERNEL(add_norm_backward, add_norm_params, THREADS, RESIDENT) {
  int block_row = threadIdx.x / ROW_THREADS;
  ColumnSums column_sums = {};
  auto sums_start = [&](int grad) { return blockIdx.x * p.columns + grad * (gridDim.x * p.columns); };
  auto load_sums = [&](int slot, i64 column, int first, int end) {
    UNROLL for (int k = first; k < end; k++) load<REAL>(column_sums[slot][k], p.partials, sums_start(k) + column);
  };
  auto store_sums = [&](int slot, i64 column, int first = 0, int end = GRADS) {
    UNROLL for (int k = first; k < end; k++) store<REAL>(p.partials, sums_start(k) + column, column_sums[slot][k]);
  };
  if (!CACHED) each_vector(p, true, store_sums);

  for (i64 first = i64(blockIdx.x) * BLOCK_ROWS; first < p.rows; first += i64(gridDim.x) * BLOCK_ROWS) {
    bool active = first + block_row < p.rows;
    // The forms that do more have no register to spare for going backwards.
    i64 row = RESIDENT > 1 && !DROPOUT ? p.rows - 1 - first - block_row : first + block_row;
    RowInfo at = row_info(p, row, active);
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

    // With g the weighted gradient and n the normalised sum, the sum's gradient is (g - mean(g) - n mean(g n)) scale.
    REAL means[2] = {};
    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) read(slot, column), load_sums(slot, column, 0, NORM_GRADS);
      Values weighted;
      weighted_gradient(weighted, grad[slot], p, column);
      UNROLL for (int i = 0; i < WIDTH; i++) {
        REAL normed = normalised(sum[slot][i], mean, scale);
        UNROLL for (int k = 0; k < OUTPUTS; k++) {
          column_sums[slot][2 * k + WEIGHT_GRAD][i] += grad[slot][k][i] * normed;
          column_sums[slot][2 * k + BIAS_GRAD][i] += grad[slot][k][i];
        }
        means[0] += weighted[i];
        means[1] += weighted[i] * normed;
        if (CACHED) total[slot][i] += weighted[i] * scale; // here, so that g need not stay in registers
      }
      if (!CACHED) store_sums(slot, column, 0, NORM_GRADS);
    });
    team_sums<ROW_THREADS>(means); // both at once, which halves the barriers
    REAL mean_term = CENTRED ? means[0] / REAL(p.columns) * scale : 0, projection = means[1] / REAL(p.columns) * scale;

    each_vector(p, active, [&](int slot, i64 column) {
      if (!CACHED) {
        Values weighted;
        read(slot, column), weighted_gradient(weighted, grad[slot], p, column);
        UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] += weighted[i] * scale;
      }
      UNROLL for (int i = 0; i < WIDTH; i++) total[slot][i] -=
          mean_term + normalised(sum[slot][i], mean, scale) * projection;
      store_if_given<RESIDUAL>(p.residual.data, row * p.columns + column, total[slot]);
      if constexpr (given<X2>) {
        Values x2_grad;
        UNROLL for (int i = 0; i < WIDTH; i++) x2_grad[i] = total[slot][i];
        drop_second(x2_grad, p, row, column);
        store<X>(p.x2.data, row * p.columns + column, x2_grad);
      }
      if (!at.has_x) return;
      scale_and_drop_row(total[slot], p, at, column);
      if constexpr (GRADS > NORM_GRADS) {
        Values x;
        load_or<Choose<SUMS_X, None, X>>(x, p.saved_x.data, at.x_row * p.saved_x.stride[0] + column, 1);
        if (!CACHED) load_sums(slot, column, NORM_GRADS, GRADS);
        UNROLL for (int i = 0; i < WIDTH; i++) column_sums[slot][GRADS - 1][i] += total[slot][i] * x[i];
        if (!CACHED) store_sums(slot, column, NORM_GRADS, GRADS);
        scale_columns(total[slot], p, column);
      }
      store<X>(p.x.data, at.x_row * p.columns + column, total[slot]);
    });
  }

  if constexpr (CACHED) {
    gather_sums(column_sums);
    each_vector(p, block_row == 0, store_sums);
  }
}
