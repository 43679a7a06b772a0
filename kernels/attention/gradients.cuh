// From raw products to the weights, and from the weights' gradients to those of the products, for both families.
#pragma once
#include "kernels/attention/row_terms.cuh"
#include "kernels/attention/scores.cuh"

TIDE_INLINE tide_key dropout_key(const attention_params &p) { return DROPOUT ? *p.dropout.key : tide_key{}; }

// A bit for each of this lane's scores that dropout kept. Backward is short of registers, so the draws take turns.
template <bool KEY_ROWS, int BLOCKS, class Key>
TIDE_INLINE uint64_t kept_bits(const attention_params &p, const Key &key, const attention_sequence &s, const Rows &rows,
                               int first_column) {
  if (!DROPOUT) return ~0ULL;
  constexpr int PAIRS = BLOCKS < 4 ? 1 : 2;
  uint64_t bits = 0;
#pragma unroll 1
  for (int block = BLOCKS - 2 * PAIRS; block >= 0; block -= 2 * PAIRS) {
    uint32_t more = 0;
    UNROLL for (int pair = 0; pair < PAIRS; pair++)
        each_dropout_choice<KEY_ROWS>(p, key, s, rows, first_column + 8 * block + 16 * pair,
                                      [&](int i, bool kept) { more |= kept ? 1 << (8 * pair + i) : 0; });
    bits = bits << 16 | more;
  }
  return bits;
}

// On entry `scores` holds raw products, and `grads` the products of the output's gradient with the values. On return
// they hold the kept weights, without dropout's scale, and the products' gradients, without the scores' scale.
//
// terms(block, i) gives the RowTerms of that score's query. adjust() may change the scores before they are used, and
// await_grads() comes before `grads` is first read.
template <bool KEY_ROWS, int BLOCKS, class Terms, class Adjust, class Await>
TIDE_INLINE void differentiate(float (&scores)[BLOCKS][4], float (&grads)[BLOCKS][4], const attention_params &p,
                               uint64_t kept, const attention_sequence &s, const Rows &rows, int first_column,
                               bool at_edge, bool adds_bias_grad, Terms terms, Adjust adjust, Await await_grads) {
  float slopes[BLOCKS][4], to_log2 = score_to_log2(p), kept_scale = p.dropout.scale;
  change_scores<KEY_ROWS>(scores, slopes, p, s, rows, first_column);
  if (at_edge) hide_unreached<KEY_ROWS>(scores, p, s, rows, first_column);
  adjust();
  UNROLL for (int i = 0; i < 4 * BLOCKS; i++) {
    RowTerms t = terms(i / 4, i % 4);
    float &score = scores[i / 4][i % 4];
    score = is_half<T> ? fast_exp2(fmaf(score - t.row_max, to_log2, -t.log2_sum))
                       : fast_exp2((score - t.row_max) * to_log2) * t.over_sum;
  }
  await_grads();
  UNROLL for (int i = 0; i < 4 * BLOCKS; i++) {
    float mean = terms(i / 4, i % 4).mean, &weight = scores[i / 4][i % 4], &grad = grads[i / 4][i % 4];
    float kept_weight = kept >> i & 1 ? weight : 0;
    grad = DROPOUT ? fmaf(kept_weight * kept_scale, grad, -weight * mean) : weight * (grad - mean);
    // Where one key has all the weight, the two terms cancel. Their roundings would show in f32, and with dropout,
    // whose scale makes the output that `mean` comes from inexact.
    bool alone = is_half<T> ? DROPOUT && weight > 1 - 0x1p-12F : terms(i / 4, i % 4).over_sum == 1 && weight > 0.5F;
    float lse_grad = terms(i / 4, i % 4).lse_grad;
    grad = alone ? lse_grad : grad;
    weight = kept_weight;
  }
  if (adds_bias_grad)
    each_place<KEY_ROWS, BLOCKS>(p.bias_grad, s, rows, first_column, [&](int block, int i, i64 offset, bool used) {
      if (used) atomicAdd(static_cast<float *>(p.bias_grad.data) + offset, grads[block][i]);
    });
  UNROLL for (int i = 0; i < 4 * BLOCKS && (SOFTCAP || SCORE_DERIVATIVE); i++) {
    float &grad = grads[i / 4][i % 4];
    grad = SCORE_DERIVATIVE && grad == 0 ? 0 : grad * slopes[i / 4][i % 4]; // a hidden score's slope may be NaN
  }
}
