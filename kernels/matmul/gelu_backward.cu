// The gradient of the tanh form of GELU, and its sums over rows, which are the gradient of the bias before it. A thread
// owns one vector of columns in every `parts`-th row, and writes its own row of partial sums, so their order is fixed.
#include "kernels/common/device.cuh"
#include "kernels/matmul/params.h"

constexpr int WIDTH = 16 / sizeof(T), BATCH = 4;

// GELU is x s, where s = sigmoid(x (A + B x^2)).
TIDE_SHARED float slope_at(float x) {
  constexpr float A = 1.5957691216057308F, B = 0.044715F * A, SATURATED = 10;
  x = x < -SATURATED ? -SATURATED : x > SATURATED ? SATURATED : x;
  float s = __fdividef(1, 1 + fast_exp2(x * (-A * LOG2E - B * LOG2E * x * x)));
  return s + s * (1 - s) * x * (A + 3 * B * x * x);
}

KERNEL(gelu_backward, gelu_backward_params, GELU_BACKWARD_THREADS, GELU_BACKWARD_RESIDENT) {
  i64 part = global_thread() * WIDTH / p.columns, column = global_thread() * WIDTH % p.columns;
  if (part >= p.parts) return;
  float sums[WIDTH] = {};
  auto take = [&](const Vector<T, WIDTH> &grads, const Vector<T, WIDTH> &inputs, i64 at) {
    float grad[WIDTH], x[WIDTH];
    widen(grad, grads), widen(x, inputs);
    UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += grad[i] *= slope_at(x[i]);
    store<T>(p.out, at, grad);
  };
  i64 at = part * p.columns + column, step = p.parts * p.columns, end = p.rows * p.columns;
#pragma unroll 1
  for (; at + (BATCH - 1) * step < end; at += BATCH * step) {
    Vector<T, WIDTH> grads[BATCH], inputs[BATCH];
    UNROLL for (int k = 0; k < BATCH; k++)
      grads[k] = fetch<T, WIDTH>(p.grad, at + k * step), inputs[k] = fetch<T, WIDTH>(p.x, at + k * step);
    UNROLL for (int k = 0; k < BATCH; k++) take(grads[k], inputs[k], at + k * step);
  }
#pragma unroll 1
  for (; at < end; at += step) take(fetch<T, WIDTH>(p.grad, at), fetch<T, WIDTH>(p.x, at), at);
  store<f32>(p.partials, part * p.columns + column, sums);
}
