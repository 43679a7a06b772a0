// Softmax needs a shift that keeps its exponentials in range, and the target's logit is known before the others. So the
// product's epilogue can store each other class's odds against the target, exp(logit - target's logit), and sum them to
// s. Then the loss is log(1 + s), and with -s in the target's place, the row is the logits' gradient times 1 + s. That
// factor is taken out of x for the weight's gradient, and out of x's gradient afterwards.
//
// A logit may be any curve of its product, such as a softcap. BODY has the product as INPUT(0), and sets `logit` and
// its `slope`, by which all that is stored is multiplied.
//
// A row whose s is too large for bf16's range, or NaN, or whose target's logit is huge, is marked. A second product,
// whose group of rows is empty unless one is, puts the marked rows' products back, and they get an ordinary softmax.
//
// These are the kernels around the two products, with a warp for each row.
#include "kernels/cross_entropy/params.h"
#include "kernels/elementwise/math.cuh"

constexpr int WIDTH = 8;
constexpr float MOST_ODDS = 0x1p80F, MOST_SHIFT = 1024; // beyond which its rounding would show

struct Point {
  float logit, slope;
};

#define INPUT(k, type) convert<type>(product)
#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
TIDE_INLINE Point curve(const odds_params &p, float product) {
  BODY;
  return {logit, slope};
}

TIDE_INLINE float &statistic(const odds_params &p, int which, i64 row) {
  return static_cast<float *>(p.loss.statistics.data)[which * p.loss.statistics.stride[0] + row];
}

KERNEL(start_odds, odds_params, ODDS_THREADS) {
  i64 row = global_thread() / WARP;
  if (global_thread() < 2) p.offsets[global_thread()] = 0;
  if (row >= p.loss.rows) return;
  i64 target = counted_target(&p.loss, load_one<TARGET, i64>(p.loss.targets.data, row * p.loss.targets.stride[0]));
  float product = 0;
  for (i64 at = threadIdx.x % WARP * WIDTH; target >= 0 && at < p.width; at += WARP * WIDTH) {
    float x[WIDTH], weight[WIDTH];
    load<bf16>(x, p.x, row * p.width + at), load<bf16>(weight, p.weight, target * p.width + at);
    UNROLL for (int i = 0; i < WIDTH; i++) product += x[i] * weight[i];
  }
  Point own = curve(p, convert<float>(convert<bf16>(team_sum<WARP>(product)))); // rounded, as the others are
  if (threadIdx.x % WARP > 0) return;
  p.ids[row] = int(target), p.shifts[row] = target < 0 ? -INFINITY : -own.logit * LOG2E,
  p.target_slopes[row] = own.slope;
}

KERNEL(finish_odds, odds_params, ODDS_THREADS) {
  i64 row = global_thread() / WARP;
  if (row >= p.loss.rows) return;
  int target = p.ids[row];
  float sum = p.sums[row];
  bool redone = !(sum <= MOST_ODDS) || (target >= 0 && !(fabs(p.shifts[row]) <= MOST_SHIFT));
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
  float gradient = Math<f32, true>().map_mul_backward(p.target_slopes[row], -sum);
  if (target >= 0) store_one<bf16>(p.loss.logits.data, row * p.padded_classes + target, gradient);
  statistic(p, ROW_LOSS, row) = target < 0 ? 0 : log1p(sum), statistic(p, ROW_COUNTED, row) = target >= 0;
}

KERNEL(redo_rows, odds_params, ODDS_THREADS) {
  i64 row = global_thread() / WARP;
  if (row >= p.loss.rows || !p.redone[row]) return;
  bf16 *products = static_cast<bf16 *>(p.loss.logits.data) + row * p.padded_classes;
  auto each_class = [&](auto visit) {
    for (i64 at = threadIdx.x % WARP; at < p.loss.classes; at += WARP)
      visit(at, curve(p, convert<float>(products[at])));
  };
  int target = p.ids[row];
  if (target < 0) {
    each_class([&](i64 at, Point) { products[at] = convert<bf16>(0.F); });
    return;
  }
  float largest = -0x1.fffffep127F, sum = 0, chosen = curve(p, convert<float>(products[target])).logit;
  each_class([&](i64, Point own) { largest = fmax(largest, own.logit); });
  largest = team_max<WARP>(largest);
  each_class([&](i64, Point own) { sum += exp(own.logit - largest); });
  sum = team_sum<WARP>(sum);
  float log_sum = sum == 0 ? 0 : log(sum); // as in softmax, a fully masked row has probabilities of 0
  __syncwarp();
  each_class([&](i64 at, Point own) {
    float gradient = exp(own.logit - largest - log_sum) - (at == target);
    products[at] = convert<bf16>(Math<f32, true>().map_mul_backward(own.slope, gradient));
  });
  if (threadIdx.x % WARP == 0) statistic(p, ROW_LOSS, row) = largest - chosen + log_sum;
}
