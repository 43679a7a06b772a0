// One token of the delta rule or of linear attention. It reads the state once and writes it once, in f32 throughout.
//
// Tile    A block has ACROSS vectors of columns of one head's state, and a thread ROWS rows of one vector. A taller
//         state is taken in bands, and read twice.
// Sums    With S decayed, the output is q S + (q.k) beta (v - k S). So one sum over the rows gives all that it needs,
//         the lengths of q and k too.
#include "kernels/common/device.cuh"
#include "kernels/delta_rule/params.h"

constexpr int DOWN = THREADS / ACROSS, BAND = ROWS * DOWN;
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

  __shared__ float4 of_row[BAND]; // q, k and the factor
  float state[ROWS][WIDTH], k[ROWS], v[WIDTH], sums[SUMS] = {};
  auto load_band = [&](int top) {
    const float *from = static_cast<const float *>(p.initial.data) + in_state(p.initial, top + first_row);
    UNROLL for (int i = 0; i < ROWS; i++, from += DOWN * p.initial.stride[2]) {
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] = 0;
      if (top + i * DOWN + first_row < p.size && inside && p.initial.data) load<f32>(state[i], from, 0);
    }
    if (BANDED) __syncthreads();
    UNROLL for (int first = 0; first < BAND; first += THREADS) {
      int i = first + threadIdx.x, row = top + i;
      if (i >= BAND) break;
      float4 own = {};
      if (row < p.size) {
        own.x = load_one<T, float>(p.q.data, in_token(p.q, key_head, row));
        own.y = load_one<T, float>(p.k.data, in_token(p.k, key_head, row));
        if (p.decay.data) own.z = load_one<Decay, float>(p.decay.data, in_token(p.decay, head, row));
      }
      own.z = used ? exp(own.z) : 1, of_row[i] = own;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < ROWS; i++) {
      float4 own = of_row[i * DOWN + first_row];
      float q = own.x;
      k[i] = own.y, sums[QK] += q * k[i], sums[QQ] += q * q, sums[KK] += k[i] * k[i];
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] *= own.z, sums[KS + n] += k[i] * state[i][n],
          sums[QS + n] += q * state[i][n];
    }
  };
  float beta = p.beta.data ? load_one<Beta, float>(p.beta.data, in_token(p.beta, head, 0)) : 1;
  UNROLL for (int n = 0; n < WIDTH; n++) v[n] =
      inside ? load_one<T, float>(p.v.data, in_token(p.v, head, column + n)) : 0;
  int height = BANDED ? p.size : 1;
  for (int top = 0; top < height; top += BAND) load_band(top);
  sum_down(sums);

  auto inverse_length = [&](float squares) { return p.unit ? rsqrtf(squares + float(DELTA_UNIT_EPS)) : 1; };
  float q_scale = p.scale * inverse_length(sums[QQ]), k_scale = inverse_length(sums[KK]), written[WIDTH];
  UNROLL for (int n = 0; n < WIDTH; n++) {
    written[n] = k_scale * beta * (p.corrects ? v[n] - k_scale * sums[KS + n] : v[n]);
    float out = used ? q_scale * (sums[QS + n] + sums[QK] * written[n]) : 0;
    if (first_row == 0 && inside) store_one<Out>(p.out, i64(task) * p.value_size + column + n, out);
  }
  for (int top = 0; p.final.data && top < height; top += BAND) {
    if (BANDED) load_band(top);
    float *to = static_cast<float *>(p.final.data) + in_state(p.final, top + first_row);
    UNROLL for (int i = 0; i < ROWS; i++, to += DOWN * p.final.stride[2]) {
      UNROLL for (int n = 0; n < WIDTH; n++) state[i][n] += used ? k[i] * written[n] : 0;
      if (top + i * DOWN + first_row < p.size && inside) store<f32>(to, 0, state[i]);
    }
  }
}
