// Softmax, or with LOG its logarithm. ROW_THREADS threads own a row, and read it from cache for each pass.
#include "kernels/common/device.cuh"
#include "kernels/softmax/params.h"

// Calls visit(x, grad) on this thread's share of the row. With WRITE, its results are the output.
template <bool BACKWARD, bool WRITE, class Visit> TIDE_INLINE void each_element(const softmax_params &p, Visit visit) {
  i64 row = global_thread() / ROW_THREADS;
  if (row >= p.rows) return;
#pragma unroll 2 // a second load hides some of the first's latency
  for (i64 at = threadIdx.x % ROW_THREADS * WIDTH; at < p.length; at += ROW_THREADS * WIDTH) {
    REAL x[WIDTH], grad[WIDTH] = {};
    load<T>(x, p.x.data, row * p.x.stride[0] + at);
    if (BACKWARD) load<T>(grad, p.grad.data, row * p.grad.stride[0] + at);
    UNROLL for (int i = 0; i < WIDTH; i++) x[i] = visit(x[i], grad[i]);
    if (WRITE) store<T>(p.out.data, row * p.length + at, x);
  }
}

KERNEL(softmax_forward, softmax_params, THREADS) {
  REAL largest = -INFINITY, sum = 0;
  each_element<false, false>(p, [&](REAL x, REAL) { return largest = fmax(largest, x); });
  largest = team_max<ROW_THREADS>(largest);
  if (largest == -INFINITY) largest = 0; // a fully masked row, where -inf - -inf would be NaN
  each_element<false, false>(p, [&](REAL x, REAL) { return sum += exp_for<T>(x - largest); });
  sum = team_sum<ROW_THREADS>(sum);
  if (sum == 0) sum = 1;
  REAL norm = LOG ? log(sum) : 1 / sum;
  each_element<false, true>(p, [&](REAL x, REAL) { return LOG ? x - largest - norm : exp_for<T>(x - largest) * norm; });
}

KERNEL(softmax_backward, softmax_params, THREADS) {
  REAL sum = 0;
  each_element<true, false>(p, [&](REAL y, REAL grad) { return sum += LOG ? grad : grad * y; });
  sum = team_sum<ROW_THREADS>(sum);
  each_element<true, true>(
      p, [&](REAL y, REAL grad) { return LOG ? grad - (sum == 0 ? 0 : exp_for<T>(y)) * sum : y * (grad - sum); });
  if (LOG || !__any_sync(ALL_LANES, sum != sum)) return;
  sum = 0; // only a row that came out as NaN pays for testing each factor
  each_element<true, false>(p, [&](REAL y, REAL grad) { return sum += SOFTMAX_TIMES(grad, y); });
  sum = team_sum<ROW_THREADS>(sum);
  each_element<true, true>(p, [&](REAL y, REAL grad) { return SOFTMAX_TIMES(y, grad - sum); });
}
