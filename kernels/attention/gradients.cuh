// From scores and the gradients of their weights to the weights and the gradients of the scores, for both families.
#pragma once
#include "kernels/attention/row_terms.cuh"
#include "kernels/attention/scores.cuh"

// On entry `scores` holds raw products, and `grads` the products of the output's gradient with the values. On return
// they hold the kept weights, without dropout's scale, and the products' gradients, without the scores' scale.
// terms(block, i) gives the RowTerms of that score's query, and adjust() may change the scores before they are used.
template <bool KEY_ROWS, int BLOCKS, class Terms, class Adjust>
TIDE_SHARED void differentiate(float (&scores)[BLOCKS][4], float (&grads)[BLOCKS][4], const attention_params &p,
                               tide_key key, const attention_sequence &s, const Rows &rows, int first_column,
                               bool at_edge, bool adds_bias_grad, Terms terms, Adjust adjust) {
  float slopes[BLOCKS][4], to_log2 = score_to_log2(p), kept_scale = p.dropout.scale;
  change_scores<KEY_ROWS>(scores, slopes, p, s, rows, first_column);
  if (at_edge) hide_unreached<KEY_ROWS>(scores, p, s, rows, first_column);
  adjust();
  auto apply = [&](int block, int i, bool kept) {
    RowTerms t = terms(block, i);
    float weight = fast_exp2(fmaf(scores[block][i] - t.most, to_log2, -t.log2_sum));
    grads[block][i] =
        weight * (DROPOUT ? fmaf(grads[block][i], kept ? kept_scale : 0, -t.mean) : grads[block][i] - t.mean);
    scores[block][i] = kept ? weight : 0;
  };
  if (DROPOUT) each_dropout_choice<KEY_ROWS, BLOCKS>(p, key, s, rows, first_column, apply);
  UNROLL for (int i = 0; i < 4 * BLOCKS && !DROPOUT; i++) apply(i / 4, i % 4, true);
  each_score<KEY_ROWS, BLOCKS>(s, rows, first_column, [&](int block, int i, int head, int query, int key) {
    // A clamped position was hidden, so it adds 0.
    if (adds_bias_grad)
      atomicAdd(static_cast<float *>(p.bias_grad.data) + attention_grid_offset(&p.bias_grad, &s, head, query, key),
                grads[block][i]);
    if (SOFTCAP) grads[block][i] *= slopes[block][i];
  });
}
