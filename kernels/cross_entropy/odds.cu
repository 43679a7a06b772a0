// Softmax needs a shift that keeps its exponentials in range, and the target's logit is known before the others. So the
// product's epilogue can store each other class's odds against the target, exp(logit - target's logit), and sum them to
// s. Then the loss is log(1 + s), and with -s in the target's place, the row is the logits' gradient times 1 + s. That
// factor is taken out of x for the weight's gradient, and out of x's gradient afterwards.
//
// A row whose s is too large for bf16's range, or NaN, is marked. A second product, whose group of rows is empty unless
// one is, puts the marked rows' logits back for cross_entropy.cu.
//
// These are the kernels before and after the first product, with a warp for each row.
#include "kernels/common/device.cuh"
#include "kernels/cross_entropy/params.h"

constexpr int WIDTH = 8;
constexpr float MOST_ODDS = 0x1p80F;

KERNEL(start_odds, odds_params, ODDS_THREADS) {
  i64 row = global_thread() / WARP;
  if (global_thread() < 2) p.offsets[global_thread()] = 0;
  if (row >= p.loss.rows) return;
  i64 target = counted_target(&p.loss, load_one<TARGET, i64>(p.loss.targets.data, row * p.loss.targets.stride[0]));
  float logit = 0;
  for (i64 at = threadIdx.x % WARP * WIDTH; target >= 0 && at < p.width; at += WARP * WIDTH) {
    float x[WIDTH], weight[WIDTH];
    load<bf16>(x, p.x, row * p.width + at), load<bf16>(weight, p.weight, target * p.width + at);
    UNROLL for (int i = 0; i < WIDTH; i++) logit += x[i] * weight[i];
  }
  logit = convert<float>(convert<bf16>(team_sum<WARP>(logit))); // as the other logits are rounded
  if (threadIdx.x % WARP == 0) p.ids[row] = int(target), p.target_logits[row] = target >= 0 ? logit : INFINITY;
}

KERNEL(finish_odds, odds_params, ODDS_THREADS) {
  i64 row = global_thread() / WARP;
  if (row >= p.loss.rows) return;
  int target = p.ids[row];
  float sum = p.sums[row];
  bool redone = !(sum <= MOST_ODDS) || (target >= 0 && !(fabs(p.target_logits[row]) < INFINITY));
  float scale = redone ? 1 : 1 / (1 + sum);
  for (i64 at = threadIdx.x % WARP * WIDTH; at < p.width; at += WARP * WIDTH) {
    float x[WIDTH];
    load<bf16>(x, p.x, row * p.width + at);
    UNROLL for (float &value : x) value *= scale;
    store<bf16>(p.scaled_x, row * p.width + at, x);
  }
  if (threadIdx.x % WARP > 0) return;
  p.scales[row] = scale, p.redone[row] = redone;
  if (redone) atomicMax(&p.offsets[1], int(row + 1));
  if (target >= 0) store_one<bf16>(p.loss.logits.data, row * p.loss.logits.stride[0] + target, -sum);
  float *statistics = static_cast<float *>(p.loss.statistics.data) + row;
  statistics[ROW_LOSS * p.loss.statistics.stride[0]] = log1p(sum);
  statistics[ROW_COUNTED * p.loss.statistics.stride[0]] = target >= 0;
}
