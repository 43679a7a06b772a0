// Applies RULE to a batch of tensors of type T. A block owns one chunk of one tensor.
//
// A half-precision parameter is updated through its f32 master. Where the two no longer round to the same value, the
// parameter has been written to, and the master follows it.
#include "kernels/common/device.cuh"

using real = REAL;
#include "kernels/optimizer/rules.h"

constexpr int WIDTH = 4; // the state is f32, so this makes each of its accesses the widest there is, 16 bytes

// Applies the rule to N elements, and gives their sum of squares for RULE_SQUARES. A step is bound by memory, so each
// array is read and written once, and tests of RULE and T, which are constants, drop the arrays that a rule lacks.
template <int N> TIDE_INLINE real apply(const sweep_tensor &t, const factors &f, i64 at) {
  real grad[N] = {}, squares = 0;
  if (RULE == RULE_ZERO) store<T>(t.grad, at, grad);
  if (RULE == RULE_SQUARES) {
    load<T>(grad, t.grad, at);
    UNROLL for (int i = 0; i < N; i++) squares += grad[i] * grad[i];
  }
  if (RULE < RULE_SGD) return squares;

  // All loads come before any store, which might alias them, so that they are in flight together.
  real weight[N] = {}, master[N] = {}, rounded[N], first[N] = {}, second[N] = {};
  load<real>(grad, t.grad, at);
  if (RULE != RULE_MOMENTUM) load<T>(weight, t.parameter, at);
  if (is_half<T>) load<real>(master, t.master, at);
  if (RULE == RULE_ADAMW || t.first) load<real>(first, t.first, at);
  if (RULE == RULE_ADAMW) load<real>(second, t.second, at);
  widen(rounded, narrow<T>(master));
  UNROLL for (int i = 0; i < N; i++) {
    bool master_is_current = is_half<T> && rounded[i] == weight[i];
    weight[i] = updated(RULE, &f, master_is_current ? master[i] : weight[i], grad[i], &first[i], &second[i]);
  }
  store<T>(t.parameter, at, weight);
  if (is_half<T>) store<real>(t.master, at, weight);
  if (RULE == RULE_ADAMW || t.first) store<real>(t.first, at, first);
  if (RULE == RULE_ADAMW) store<real>(t.second, at, second);
  return 0;
}

KERNEL(sweep, sweep_params, SWEEP_THREADS) {
  if (RULE >= RULE_SGD && p.verdict[VERDICT_SKIP] != 0) return;
  // A binary search for this block's tensor. The list is in the kernel's arguments, so it needs no upload, and one
  // launch serves small tensors that would each leave the GPU nearly idle.
  int tensor = 0;
  for (int step = 32; step > 0; step /= 2)
    if (tensor + step < p.count && p.tensors[tensor + step].first_chunk <= blockIdx.x) tensor += step;
  const sweep_tensor &t = p.tensors[tensor];
  // Once for the block's chunk, as the factors are worked out in f64, which is slow.
  factors f = RULE >= RULE_SGD ? factors_for(&p, RULE, tensor) : factors{};
  i64 start = (blockIdx.x - t.first_chunk) * SWEEP_CHUNK;
  uint64_t addresses =
      uint64_t(t.grad) | uint64_t(t.parameter) | uint64_t(t.master) | uint64_t(t.first) | uint64_t(t.second);
  real squares = 0;
  if (addresses % 16 == 0 && start + SWEEP_CHUNK <= t.count) {
    // A whole chunk needs no bounds checks. Neighbouring threads take neighbouring vectors, so accesses coalesce.
    UNROLL for (int at = 0; at < SWEEP_CHUNK; at += SWEEP_THREADS * WIDTH) squares +=
        apply<WIDTH>(t, f, start + at + threadIdx.x * WIDTH);
  } else { // a tensor's last chunk, or a parameter that is a view at an odd offset
    for (i64 at = start + threadIdx.x; at < tide_min(t.count, start + SWEEP_CHUNK); at += SWEEP_THREADS)
      squares += apply<1>(t, f, at);
  }
  if (RULE != RULE_SQUARES) return;
  squares = team_sum<SWEEP_THREADS>(squares);
  if (threadIdx.x == 0) p.scratch[blockIdx.x] = squares; // summed later, as atomics would vary the order
}

// A launch of its own, since all of a tensor's blocks read what it writes, and `pow` in f64 is slow.
KERNEL(advance_steps, sweep_params, SWEEP_THREADS) {
  if (threadIdx.x < p.count) advance_step(&p, threadIdx.x);
}

KERNEL(judge, verdict_params, SWEEP_THREADS) {
  if (threadIdx.x == 0) give_verdict(&p);
}
