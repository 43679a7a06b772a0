// Cross-entropy. A TEAM of threads streams one row, with a running maximum and sum. Rows of any alignment move in
// vectors: the elements before the first aligned address, and after the last whole vector, go one by one.
#include "kernels/common/device.cuh"
#include "kernels/cross_entropy/params.h"

constexpr int WIDTH = 16 / sizeof(T), BATCH = 4;

// Calls visit(values, column) over this thread's share of a row.
template <class Visit> TIDE_SHARED void walk(const T *row, i64 classes, bool in_vectors, Visit visit) {
  int member = threadIdx.x % TEAM;
  i64 head = in_vectors ? tide_min(classes, -uint64_t(row) % 16 / sizeof(T)) : classes;
  i64 end = head + (classes - head) / WIDTH * WIDTH, at = head + member * WIDTH;
  auto visit_vector = [&](const Vector<T, WIDTH> &vector, i64 column) {
    REAL values[WIDTH];
    widen(values, vector);
    visit(values, column);
  };
  for (; at + (BATCH - 1) * TEAM * WIDTH < end; at += BATCH * TEAM * WIDTH) {
    Vector<T, WIDTH> vectors[BATCH];
    UNROLL for (int k = 0; k < BATCH; k++) vectors[k] = fetch<T, WIDTH>(row, at + k * TEAM * WIDTH);
    UNROLL for (int k = 0; k < BATCH; k++) visit_vector(vectors[k], at + k * TEAM * WIDTH);
  }
  for (; at < end; at += TEAM * WIDTH) visit_vector(fetch<T, WIDTH>(row, at), at);
  for (i64 loose = member; loose < head + classes - end; loose += TEAM) {
    i64 column = loose < head ? loose : loose - head + end;
    REAL values[] = {convert<REAL>(row[column])};
    visit(values, column);
  }
}

// The row's target, or -1 if the row does not count.
TIDE_SHARED i64 target_of(const cross_entropy_params &p, i64 row) {
  i64 target = load_one<TARGET, i64>(p.targets.data, row * p.targets.stride[0]);
  if (target == p.ignore) return -1;
  if (target >= 0 && target < p.classes) return target;
  tide_report(p.fault, target, p.classes);
  return -1;
}

constexpr int THREADS = TEAM > 256 ? TEAM : 256;

struct Softmax {
  REAL most, log_sum;
};

TIDE_SHARED Softmax measure_row(const cross_entropy_params &p, i64 row, i64 target) {
  const T *logits = static_cast<const T *>(p.logits.data) + row * p.logits.stride[0];
  REAL most = is_same<REAL, f32> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023, sum = 0; // finite: -inf - -inf is NaN
  walk(logits, target < 0 ? 0 : p.classes, true, [&]<int N>(REAL(&values)[N], i64) {
    REAL before = most;
    UNROLL for (int i = 0; i < N; i++) most = fmax(most, values[i]);
    sum *= exp_for<T>(before - most);
    UNROLL for (int i = 0; i < N; i++) sum += exp_for<T>(values[i] - most);
  });
  REAL chosen = target < 0 ? 0 : convert<REAL>(logits[target]); // before the team meets, and may overwrite it
  __syncwarp();
  REAL row_most = team_max<TEAM>(most), row_sum = team_sum<TEAM>(sum * exp(most - row_most));
  REAL log_sum = row_sum == 0 ? 0 : log(row_sum); // as in softmax, a fully masked row has probabilities of 0
  if (threadIdx.x % TEAM == 0) {
    REAL *statistics = static_cast<REAL *>(p.statistics.data) + row;
    i64 stride = p.statistics.stride[0];
    statistics[ROW_LOSS * stride] = target < 0 ? 0 : row_most - chosen + log_sum;
    statistics[ROW_COUNTED * stride] = target >= 0;
    statistics[ROW_MOST * stride] = row_most;
    statistics[ROW_LOG_SUM * stride] = log_sum;
  }
  return {row_most, log_sum};
}

TIDE_SHARED void write_gradient(const cross_entropy_params &p, i64 row, i64 target, Softmax softmax, REAL grad) {
  const T *logits = static_cast<const T *>(p.logits.data) + row * p.logits.stride[0];
  T *out = static_cast<T *>(p.out.data) + row * p.out.stride[0];
  walk(logits, p.classes, (uint64_t(logits) - uint64_t(out)) % 16 == 0, [&]<int N>(REAL(&values)[N], i64 column) {
    int hit = uint64_t(target - column) < N ? int(target - column) : -1;
    UNROLL for (int i = 0; i < N; i++) values[i] =
        target < 0 ? 0 : grad * (exp_for<T>(values[i] - softmax.most - softmax.log_sum) - (i == hit ? 1 : 0));
    store<T>(out, column, values);
  });
}

// Left to itself, ptxas spills on sm_80 to fit more blocks; a minimum of 5 spills too. Two large teams fit up
// to sm_90. 0 sets no minimum.
constexpr int LEAST_BLOCKS = TEAM > 256                                            ? (__CUDA_ARCH__ > 900 ? 1 : 2)
                             : __CUDA_ARCH__ < 900 && is_same<T, f32> &&TEAM == 32 ? 4
                                                                                   : 0;

// With both FORWARD and BACKWARD it writes the gradient of the summed loss, reading the row again from the cache.
KERNEL(cross_entropy, cross_entropy_params, THREADS, LEAST_BLOCKS) {
  i64 row = global_thread() / TEAM;
  if (row >= p.rows) return;
  i64 target = target_of(p, row);
  if constexpr (FORWARD) {
    Softmax softmax = measure_row(p, row, target);
    if (BACKWARD) write_gradient(p, row, target, softmax, 1);
  } else {
    auto statistic = [&](int which) {
      return load_one<REAL, REAL>(p.statistics.data, which * p.statistics.stride[0] + row);
    };
    REAL grad = load_one<REAL, REAL>(p.grad.data, row * p.grad.stride[0]);
    if (grad == 0) target = -1; // a loss that was masked afterwards may be NaN
    write_gradient(p, row, target, {statistic(ROW_MOST), statistic(ROW_LOG_SUM)}, grad);
  }
}
