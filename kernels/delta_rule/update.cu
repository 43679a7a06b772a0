// One token of the delta rule or of linear attention. It reads the state once and writes it once, in f32 throughout.
//
// Tile    A block has ACROSS vectors of columns of one head's state, and a thread ROWS rows of one vector. A taller
// state
//         is taken in bands, and read twice.
// Sums    With S decayed, the output is q S + (q.k) beta (v - k S). So one sum over the rows gives all that it needs,
//         the lengths of q and k too.
#include "kernels/common/device.cuh"
#include "kernels/delta_rule/params.h"

constexpr int THREADS = DELTA_UPDATE_THREADS, ACROSS = DELTA_UPDATE_ACROSS, DOWN = THREADS / ACROSS;
enum { KS, QS = WIDTH, QK = 2 * WIDTH, QQ, KK, SUMS };

TIDE_INLINE void sum_down(float (&sums)[SUMS]) {
  __shared__ float of_warp[THREADS / WARP][SUMS][ACROSS];
  UNROLL for (int i = 0; i < SUMS; i++) {
    UNROLL for (int apart = ACROSS; apart < WARP; apart *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], apart);
    if (threadIdx.x % WARP < ACROSS) of_warp[threadIdx.x / WARP][i][threadIdx.x % ACROSS] = sums[i];
  }
  __syncthreads();
  UNROLL for (int i = 0; i < SUMS; i++) {
    sums[i] = 0;
    UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) sums[i] += of_warp[warp][i][threadIdx.x % ACROSS];
  }
}

KERNEL(delta_update, delta_update_params, THREADS) {
  unsigned task = blockIdx.x / p.slices;
  int head = task % p.heads, sequence = task / p.heads, first_row = threadIdx.x / ACROSS;
  int column = (blockIdx.x % p.slices * ACROSS + threadIdx.x % ACROSS) * WIDTH, key_head = head / p.group;
  bool used = tide_sequence_at(&p.sequences, sequence).used > 0, inside = column < p.value_size;
  auto in_token = [&](const tide_heads &x, int of_head, int i) {
    return sequence * x.stride[0] + of_head * x.stride[2] + i * x.stride[3];
  };
  auto in_state = [&](const tide_heads &x, int row) {
    return sequence * x.stride[0] + head * x.stride[1] + row * x.stride[2] + column * x.stride[3];
  };

  float state[ROWS][WIDTH], q[ROWS], k[ROWS], decays[ROWS], v[WIDTH], sums[SUMS] = {};
  auto load_band = [&](int top) {
    UNROLL for (int i = 0; i < ROWS; i++) {
      int row = top + i * DOWN + first_row;
      bool real = row < p.size;
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] = 0;
      if (real && inside && p.initial.data) load<f32>(state[i], p.initial.data, in_state(p.initial, row));
      q[i] = real ? load_one<T, float>(p.q.data, in_token(p.q, key_head, row)) : 0;
      k[i] = real ? load_one<T, float>(p.k.data, in_token(p.k, key_head, row)) : 0;
      decays[i] = real && p.decay.data ? load_one<Decay, float>(p.decay.data, in_token(p.decay, head, row)) : 0;
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
      float factor = used ? exp(decays[i]) : 1;
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] *= factor;
    }
  };
  float beta = p.beta.data ? load_one<Beta, float>(p.beta.data, in_token(p.beta, head, 0)) : 1;
  UNROLL for (int n = 0; n < WIDTH; n++) v[n] =
      inside ? load_one<T, float>(p.v.data, in_token(p.v, head, column + n)) : 0;
  int height = BANDED ? p.size : 1;
  for (int top = 0; top < height; top += ROWS * DOWN) {
    load_band(top);
    UNROLL for (int i = 0; i < ROWS; i++) {
      UNROLL for (int n = 0; n < WIDTH; n++) sums[KS + n] += k[i] * state[i][n], sums[QS + n] += q[i] * state[i][n];
      sums[QK] += q[i] * k[i], sums[QQ] += q[i] * q[i], sums[KK] += k[i] * k[i];
    }
  }
  sum_down(sums);
  if (!inside) return;

  auto inverse_length = [&](float squares) { return p.unit ? rsqrtf(squares + float(DELTA_UNIT_EPS)) : 1; };
  float q_scale = p.scale * inverse_length(sums[QQ]), k_scale = inverse_length(sums[KK]), written[WIDTH];
  UNROLL for (int n = 0; n < WIDTH; n++) {
    written[n] = k_scale * beta * (p.corrects ? v[n] - k_scale * sums[KS + n] : v[n]);
    float out = used ? q_scale * (sums[QS + n] + sums[QK] * written[n]) : 0;
    if (first_row == 0) store_one<Out>(p.out, i64(task) * p.value_size + column + n, out);
  }
  for (int top = 0; p.final.data && top < height; top += ROWS * DOWN) {
    if (BANDED) load_band(top);
    UNROLL for (int i = 0; i < ROWS; i++) {
      int row = top + i * DOWN + first_row;
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] += used ? k[i] * written[n] : 0;
      if (row < p.size) store<f32>(p.final.data, in_state(p.final, row), state[i]);
    }
  }
}
