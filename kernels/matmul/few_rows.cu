// y = x weight^T + bias for ROWS rows of x, at the speed of reading the weights once.
//
// A TEAM of threads owns one row of the weights. If those are settled, their first loads start while earlier
// kernels still run.
#include "kernels/common/device.cuh"
#include "kernels/matmul/params.h"

constexpr int WIDTH = 16 / sizeof(T);

// The weights leave the cache first, so that they do not push out the small tensors and the code of other kernels.
TIDE_SHARED Vector<T, WIDTH> fetch_once(const T *from) {
  Vector<T, WIDTH> v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3])
               : "l"(from));
  return v;
}

BARE_KERNEL(few_rows, few_rows_params, FEW_ROWS_THREADS, RESIDENT) {
  int output = blockIdx.x * (FEW_ROWS_THREADS / TEAM) + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  const T *weights = static_cast<const T *>(p.weight) + min(output, p.outputs - 1) * p.weight_stride;
  // Loads past the end repeat the last: with a branch, the compiler would wait for each load before the next.
  auto place = [&](int start, int i) { return min(start + i * TEAM * WIDTH, p.inputs - WIDTH); };
  Vector<T, WIDTH> loaded[FEW_ROWS_LOADS];
  auto load_weights = [&](int start) {
    UNROLL for (int i = 0; i < FEW_ROWS_LOADS; i++) loaded[i] = fetch_once(weights + place(start, i));
  };
  if (!p.weight_settled) await_earlier_kernels();
  load_weights(member * WIDTH);
  await_earlier_kernels();

  float sums[ROWS] = {};
#pragma unroll 1
  for (int start = member * WIDTH;;) {
    UNROLL for (int i = 0; i < FEW_ROWS_LOADS; i++) {
      UNROLL for (int row = 0; row < ROWS; row++) {
        float x[WIDTH], weight[WIDTH], sum = 0;
        load<T>(x, p.x, row * p.x_stride + place(start, i)), widen(weight, loaded[i]);
        UNROLL for (int k = 0; k < WIDTH; k++) sum += x[k] * weight[k];
        sums[row] += start + i * TEAM * WIDTH < p.inputs ? sum : 0;
      }
    }
    if ((start += FEW_ROWS_LOADS * TEAM * WIDTH) >= p.inputs) break;
    load_weights(start);
  }
  team_sums<TEAM>(sums);
  if (member > 0 || output >= p.outputs) return;
  float bias = p.bias ? load_one<T, float>(p.bias, output * p.bias_stride) : 0;
  UNROLL for (int row = 0; row < ROWS; row++) store_one<T>(p.y, row * p.y_stride + output, sums[row] + bias);
}
