// The decay's gradient, as linear_attention.h defines it. A block takes every `splits`th piece of one head.
#include "kernels/common/device.cuh"
#include "kernels/linear_attention/params.h"

// It waits on memory, so four resident blocks gain more than the registers that the compiler would like.
KERNEL(linear_decay_grad, linear_decay_params, LINEAR_PIECE, 4) {
  __shared__ float changes[LINEAR_PIECE];
  int thread = threadIdx.x, head = blockIdx.x / p.splits % p.heads;
  linear_sequence s = linear_sequence_at(&p.sequences, blockIdx.x / p.splits / p.heads);
  for (int piece = blockIdx.x % p.splits; piece * LINEAR_PIECE < s.length; piece += p.splits) {
    int first = piece * LINEAR_PIECE, rows = min(LINEAR_PIECE, s.length - first);
    for (int row = thread / WARP; row < rows; row += LINEAR_PIECE / WARP) {
      auto at = [&](const linear_rows &x) { return linear_row_offset(&x, &s, first + row, head); };
      i64 q = at(p.q), k = at(p.k), grad = at(p.dq);
      float change = 0;
#pragma unroll 4
      for (int i = thread % WARP; i < p.size; i += WARP)
        change += load_one<T, float>(p.k.data, k + i) * load_one<f32, float>(p.dk.data, grad + i) -
                  load_one<T, float>(p.q.data, q + i) * load_one<f32, float>(p.dq.data, grad + i);
      change = team_sum<WARP>(change);
      if (thread % WARP == 0) changes[row] = change;
    }
    i64 state = ((s.first_piece + piece) * p.heads + head) * p.state_size;
    float grad = 0;
    for (i64 i = thread; i < p.state_size; i += LINEAR_PIECE) grad += p.states[state + i] * p.state_grads[state + i];
    grad = team_sum<LINEAR_PIECE>(grad); // its barriers also publish `changes`
    if (thread < rows) {
      for (int row = 0; row < thread; row++) grad += changes[row];
      store_one<f32>(p.out.data, linear_row_offset(&p.out, &s, first + thread, head), grad);
    }
    __syncthreads();
  }
}
