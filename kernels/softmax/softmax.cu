// Softmax, or with LOG its logarithm. A TEAM of threads owns a row, and reads it again from cache for each pass.
#include "kernels/common/device.cuh"
#include "kernels/softmax/params.h"

constexpr int THREADS = TEAM > 256 ? TEAM : 256;

// Calls visit(x, grad) on this thread's share of the row. With WRITE, its results are the output.
template <bool BACKWARD, bool WRITE, class Visit> TIDE_SHARED void walk(const softmax_params &p, Visit visit) {
  i64 row = global_thread() / TEAM;
  if (row >= p.rows) return;
#pragma unroll 2
  for (i64 at = threadIdx.x % TEAM * WIDTH; at < p.length; at += TEAM * WIDTH) {
    REAL x[WIDTH], grad[WIDTH] = {};
    load<T>(x, p.x.data, row * p.x.stride[0] + at);
    if (BACKWARD) load<T>(grad, p.grad.data, row * p.grad.stride[0] + at);
    UNROLL for (int i = 0; i < WIDTH; i++) x[i] = visit(x[i], !LOG && x[i] == 0 ? 0 : grad[i]);
    if (WRITE) store<T>(p.out.data, row * p.length + at, x);
  }
}

KERNEL(softmax_forward, softmax_params, THREADS) {
  REAL most = -INFINITY, sum = 0;
  walk<false, false>(p, [&](REAL x, REAL) { return most = fmax(most, x); });
  most = team_max<TEAM>(most);
  if (most == -INFINITY) most = 0; // a fully masked row, where -inf - -inf would be NaN
  walk<false, false>(p, [&](REAL x, REAL) { return sum += exp_for<T>(x - most); });
  sum = team_sum<TEAM>(sum);
  if (sum == 0) sum = 1;
  REAL norm = LOG ? log(sum) : 1 / sum;
  walk<false, true>(p, [&](REAL x, REAL) { return LOG ? x - most - norm : exp_for<T>(x - most) * norm; });
}

KERNEL(softmax_backward, softmax_params, THREADS) {
  REAL sum = 0;
  walk<true, false>(p, [&](REAL y, REAL grad) { return sum += LOG ? grad : grad * y; });
  sum = team_sum<TEAM>(sum);
  walk<true, true>(p, [&](REAL y, REAL grad) { return LOG ? grad - exp_for<T>(y) * sum : y * (grad - sum); });
}
