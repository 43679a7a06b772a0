// Finishes the delta rule's gradients where they join channels or heads: sums dq and dk over the value heads of a key
// head and takes them back through `unit`, adds up the parts of beta's and the decay's, and turns Z into dV in place.
//
// Tile    A block has one chunk of one key head, and TEAM lanes each token.
#include "kernels/delta_rule/mma.cuh"

constexpr int TEAM = WARPS * WARP / CHUNK, WIDTH = 4, STRIDE = TEAM * WIDTH;

TIDE_INLINE void finish_key(const delta_chunks &in, const T *x, const float *by_head, T *to, int size) {
  int first = threadIdx.x % TEAM * WIDTH;
  float values[WIDTH], grads[WIDTH], sums[2] = {};
  auto load_both = [&](int column) {
    load<T>(values, x, column), load<f32>(grads, by_head, column);
#pragma unroll 1
    for (int member = 1; member < in.q.group; member++) {
      float more[WIDTH];
      load<f32>(more, by_head, i64(member) * in.size + column);
      UNROLL for (int n = 0; n < WIDTH; n++) grads[n] += more[n];
    }
  };
#pragma unroll 1
  for (int column = first; in.unit && column < size; column += STRIDE) {
    load_both(column);
    UNROLL for (int n = 0; n < WIDTH; n++) sums[0] += values[n] * values[n], sums[1] += values[n] * grads[n];
  }
  team_sums<TEAM>(sums);
  float scale = rsqrtf(sums[0] + float(DELTA_UNIT_EPS)), along = sums[1] * scale * scale;
#pragma unroll 1
  for (int column = first; column < size; column += STRIDE) {
    load_both(column);
    UNROLL for (int n = 0; n < WIDTH; n++) grads[n] = in.unit ? scale * (grads[n] - along * values[n]) : grads[n];
    store<T>(to, column, grads);
  }
}

TIDE_INLINE void finish_value(const delta_mma_gradient_params &p, const linear_sequence &s, int token, int head) {
  const delta_chunks &in = p.chunks;
  int member = threadIdx.x % TEAM;
  auto own = [&](const linear_rows &x) { return s.batch * x.batch + (s.start + token) * x.row + head * x.head; };
  bool real = token < s.length;
  float sums[2] = {};
#pragma unroll 1
  for (int part = member; real && part < in.state_size / WARP; part += TEAM) {
    sums[0] += load_one<f32, float>(p.dbeta.data, own(p.dbeta) + part);
    if (p.decay_grad.data) sums[1] += load_one<f32, float>(p.ddecay.data, own(p.ddecay) + part);
  }
  if (real && in.beta.data) {
    float beta = load_one<f32, float>(in.beta.data, own(in.beta)), z[VECTOR], v[VECTOR];
#pragma unroll 1
    for (int column = member * VECTOR; column < in.value_size; column += TEAM * VECTOR) {
      load<T>(z, p.errors.data, own(p.errors) + column), load<T>(v, in.v.data, own(in.v) + column);
      UNROLL for (int n = 0; n < VECTOR; n++) sums[0] += z[n] * v[n], z[n] *= beta;
      store<T>(p.errors.data, own(p.errors) + column, z);
    }
  }
  team_sums<TEAM>(sums);
  if (real && member == 0 && p.beta_grad.data) store_one<f32>(p.beta_grad.data, own(p.beta_grad), sums[0]);
  if (real && member == 0 && p.decay_grad.data) store_one<f32>(p.decay_grad.data, own(p.decay_grad), sums[1]);
}

KERNEL(delta_finish, delta_mma_gradient_params, WARPS *WARP, 1) {
  const delta_chunks &in = p.chunks;
  unsigned groups = in.heads / in.q.group;
  int head = blockIdx.x % groups * in.q.group, token = threadIdx.x / TEAM;
  linear_sequence s = tokens_from(in.sequences, blockIdx.x / groups);
  if (s.length <= 0) return;
  int size = token < s.length ? in.size : 0;
  finish_key(in, row_of<T>(in.q, s, token, head), row_of<float>(p.dq, s, token, head),
             row_of<T>(p.q_grad, s, token, head), size);
  finish_key(in, row_of<T>(in.k, s, token, head), row_of<float>(p.dk, s, token, head),
             row_of<T>(p.k_grad, s, token, head), size);
#pragma unroll 1
  for (int member = 0; member < in.q.group; member++) finish_value(p, s, token, head + member);
}
