// y = x weight^T + bias for ROWS rows of x, at the speed of reading the weights once. ROW_THREADS threads share one row
// of the weights.
#include "kernels/common/device.cuh"
#include "kernels/matmul/params.h"

constexpr int WIDTH = 16 / sizeof(T);

// The weights leave the cache first, so that they do not push out the small tensors and the code of other kernels.
TIDE_INLINE Vector<T, WIDTH> fetch_once(const T *from) {
  Vector<T, WIDTH> v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3])
               : "l"(from));
  return v;
}

KERNEL(few_rows, few_rows_params, FEW_ROWS_THREADS, 2) {
  int output = blockIdx.x * (FEW_ROWS_THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS,
      lane = threadIdx.x % ROW_THREADS;
  const T *own = static_cast<const T *>(p.weight) + min(output, p.outputs - 1) * p.weight_stride;
  float sums[ROWS] = {};
#pragma unroll 1 // the inner loop already keeps enough loads in flight
  for (int start = lane * WIDTH; start < p.inputs; start += FEW_ROWS_LOADS * ROW_THREADS * WIDTH) {
    Vector<T, WIDTH> weights[FEW_ROWS_LOADS], xs[FEW_ROWS_LOADS][ROWS];
    UNROLL for (int i = 0; i < FEW_ROWS_LOADS; i++) { // no branch, or the compiler waits for each load before the next
      int at = min(start + i * ROW_THREADS * WIDTH, p.inputs - WIDTH);
      weights[i] = fetch_once(own + at);
      UNROLL for (int row = 0; row < ROWS; row++) xs[i][row] = fetch<T, WIDTH>(p.x, row * p.x_stride + at);
    }
    UNROLL for (int i = 0; i < FEW_ROWS_LOADS; i++) {
      UNROLL for (int row = 0; row < ROWS; row++) {
        float x[WIDTH], weight[WIDTH], sum = 0;
        widen(x, xs[i][row]), widen(weight, weights[i]);
        UNROLL for (int k = 0; k < WIDTH; k++) sum += x[k] * weight[k];
        sums[row] += start + i * ROW_THREADS * WIDTH < p.inputs ? sum : 0;
      }
    }
  }
  team_sums<ROW_THREADS>(sums);
  if (lane > 0 || output >= p.outputs) return;
  float bias = p.bias ? load_one<T, float>(p.bias, output * p.bias_stride) : 0;
  UNROLL for (int row = 0; row < ROWS; row++) store_one<T>(p.y, row * p.y_stride + output, sums[row] + bias);
}
