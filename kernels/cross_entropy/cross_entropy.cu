// Cross-entropy. ROW_THREADS threads stream one row, with an online softmax: a running maximum and sum. Rows of any
// alignment move in vectors: the elements before the first aligned address, and after the last whole one, go singly.
#include "kernels/common/device.cuh"
#include "kernels/cross_entropy/params.h"

constexpr int WIDTH = 16 / sizeof(T), BATCH = 4;

// Calls visit(values, column) over this thread's share of a row.
template <class Visit> TIDE_INLINE void each_vector(const T *row, i64 classes, bool in_vectors, Visit visit) {
  int lane = threadIdx.x % ROW_THREADS;
  i64 head = in_vectors ? tide_min(classes, -uint64_t(row) % 16 / sizeof(T)) : classes;
  i64 end = head + (classes - head) / WIDTH * WIDTH, at = head + lane * WIDTH;
  auto visit_vector = [&](const Vector<T, WIDTH> &vector, i64 column) {
    REAL values[WIDTH];
    widen(values, vector);
    visit(values, column);
  };
  // The loads of a batch go out before any is used, as one at a time would leave the memory idle.
  for (; at + (BATCH - 1) * ROW_THREADS * WIDTH < end; at += BATCH * ROW_THREADS * WIDTH) {
    Vector<T, WIDTH> vectors[BATCH];
    UNROLL for (int k = 0; k < BATCH; k++) vectors[k] = fetch<T, WIDTH>(row, at + k * ROW_THREADS * WIDTH);
    UNROLL for (int k = 0; k < BATCH; k++) visit_vector(vectors[k], at + k * ROW_THREADS * WIDTH);
  }
  for (; at < end; at += ROW_THREADS * WIDTH) visit_vector(fetch<T, WIDTH>(row, at), at);
  for (i64 single = lane; single < head + classes - end; single += ROW_THREADS) {
    i64 column = single < head ? single : single - head + end;
    REAL values[] = {convert<REAL>(row[column])};
    visit(values, column);
  }
}

TIDE_INLINE REAL capped(const cross_entropy_params &p, REAL logit) {
  return CAPPED ? REAL(p.softcap) * tanh(logit * REAL(p.per_softcap)) : logit;
}

struct Softmax {
  REAL largest, log_sum;
};

TIDE_INLINE Softmax online_softmax(const cross_entropy_params &p, i64 row, i64 target) {
  const T *logits = static_cast<const T *>(p.logits.data) + row * p.logits.stride[0];
  REAL largest = is_same<REAL, f32> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023, sum = 0; // finite: -inf - -inf is NaN
  REAL smoothed = 0; // the logits, each times its part of the smoothed target
  each_vector(logits, target < 0 ? 0 : p.classes, true, [&]<int N>(REAL(&values)[N], i64) {
    UNROLL for (int i = 0; i < N; i++) values[i] = capped(p, values[i]);
    UNROLL for (int i = 0; i < N * SMOOTHED; i++) smoothed += values[i] * REAL(p.spread);
    REAL before = largest; // rescaling once for the whole vector saves an exponential for each element
    UNROLL for (int i = 0; i < N; i++) largest = fmax(largest, values[i]);
    sum *= exp_for<T>(before - largest);
    UNROLL for (int i = 0; i < N; i++) sum += exp_for<T>(values[i] - largest);
  });
  REAL chosen = target < 0 ? 0 : capped(p, convert<REAL>(logits[target])); // before another thread can overwrite it
  __syncwarp();
  REAL row_max = team_max<ROW_THREADS>(largest), row_sum = team_sum<ROW_THREADS>(sum * exp(largest - row_max));
  REAL log_sum = row_sum == 0 ? 0 : log(row_sum); // as in softmax, a fully masked row has probabilities of 0
  if constexpr (SMOOTHED)
    chosen = (p.smoothing < 1 ? REAL(1 - p.smoothing) * chosen : 0) + team_sum<ROW_THREADS>(smoothed);
  if (threadIdx.x % ROW_THREADS == 0) {
    REAL *statistics = static_cast<REAL *>(p.statistics.data) + row;
    i64 stride = p.statistics.stride[0];
    statistics[ROW_LOSS * stride] = target < 0 ? 0 : row_max - chosen + log_sum;
    statistics[ROW_COUNTED * stride] = target >= 0;
    statistics[ROW_MAX * stride] = row_max;
    statistics[ROW_LOG_SUM * stride] = log_sum;
  }
  return {row_max, log_sum};
}

TIDE_INLINE void write_gradient(const cross_entropy_params &p, i64 row, i64 target, Softmax softmax, REAL grad) {
  const T *logits = static_cast<const T *>(p.logits.data) + row * p.logits.stride[0];
  T *out = static_cast<T *>(p.out.data) + row * p.out.stride[0];
  each_vector(logits, p.classes, (uint64_t(logits) - uint64_t(out)) % 16 == 0,
              [&]<int N>(REAL(&values)[N], i64 column) {
                // The target's place in this vector, so that each element takes a 32-bit comparison and not a 64-bit
                // one.
                int hit = uint64_t(target - column) < N ? int(target - column) : -1;
                UNROLL for (int i = 0; i < N; i++) {
                  REAL logit = capped(p, values[i]), ratio = logit * REAL(p.per_softcap);
                  REAL on = 1 - p.smoothing + p.spread, off = p.spread;
                  REAL factor = CAPPED ? grad * fmax(1 - ratio * ratio, REAL(0)) : grad;
                  values[i] = target < 0 ? 0
                                         : factor * (exp_for<T>(logit - softmax.largest - softmax.log_sum) -
                                                     (SMOOTHED ? (i == hit ? on : off) : (i == hit ? 1 : 0)));
                }
                store<T>(out, column, values);
              });
}

// Left to itself, ptxas spills on sm_80 to fit more blocks; a minimum of 5 spills too. Two large blocks fit up
// to sm_90. 0 sets no minimum.
constexpr int MIN_BLOCKS = CAPPED || SMOOTHED                                           ? 1
                           : ROW_THREADS > 256                                          ? (__CUDA_ARCH__ > 900 ? 1 : 2)
                           : __CUDA_ARCH__ < 900 && is_same<T, f32> &&ROW_THREADS == 32 ? 4
                                                                                        : 0;

// With both FORWARD and BACKWARD it writes the gradient of the summed loss, reading the row again from the cache.
KERNEL(cross_entropy, cross_entropy_params, THREADS, MIN_BLOCKS) {
  i64 row = global_thread() / ROW_THREADS;
  if (row >= p.rows) return;
  i64 target = counted_target(&p, load_one<TARGET, i64>(p.targets.data, row * p.targets.stride[0]));
  if constexpr (FORWARD) {
    Softmax softmax = online_softmax(p, row, target);
    if (BACKWARD) write_gradient(p, row, target, softmax, 1);
  } else {
    auto statistic = [&](int which) {
      return load_one<REAL, REAL>(p.statistics.data, which * p.statistics.stride[0] + row);
    };
    REAL grad = load_one<REAL, REAL>(p.grad.data, row * p.grad.stride[0]);
    if (grad == 0) target = -1; // a loss that was masked afterwards may be NaN
    write_gradient(p, row, target, {statistic(ROW_MAX), statistic(ROW_LOG_SUM)}, grad);
  }
}
