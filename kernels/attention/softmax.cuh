// The softmax of the forward pass, a step at a time, and the statistics that it leaves of each row.
#pragma once
#include "kernels/attention/scores.cuh"

TIDE_INLINE i64 statistics_per_part(const attention_params &p) {
  return i64(PACKED ? 1 : int(p.queries.count)) * p.heads * p.queries.rows;
}

TIDE_INLINE void store_statistics(const attention_params &p, i64 row, i64 part, float row_max, float sum) {
  static_cast<float2 *>(p.statistics)[part + row] = {row_max, sum};
  if (p.lse)
    static_cast<float *>(p.lse)[row] = sum == 0 ? -INFINITY : row_max * (PRESCALED ? 1 : float(p.scale)) + logf(sum);
}

// The running softmax of this lane's two rows. `row_max` need only be near the largest score, so it moves only when a
// weight would pass 2^HEADROOM, and after the first keys that is rare.
struct Softmax {
  static constexpr float HEADROOM = 6;
  float row_max[2] = {-INFINITY, -INFINITY}, sum[2] = {}; // the sum is of this lane's columns, until finish

  TIDE_INLINE float base(int r) const { return row_max[r] == -INFINITY ? 0 : row_max[r]; }

  template <int BLOCKS> TIDE_INLINE static float largest_in_row(const float (&s)[BLOCKS][4], int r) {
    float even = s[0][2 * r], odd = s[0][2 * r + 1]; // two chains, as each maximum waits for the last
    UNROLL for (int block = 1; block < BLOCKS; block++) even = fmaxf(even, s[block][2 * r]),
                                                        odd = fmaxf(odd, s[block][2 * r + 1]);
    return fmaxf(even, odd);
  }

  // Raises the maximum of row r to the lanes' largest scores. Earlier sums must be scaled by `rescale`.
  TIDE_INLINE void move_row(int r, float top, float to_log2, float &rescale) {
    float before = row_max[r];
    row_max[r] = across_row(fmaxf(top, before), [](float a, float b) { return fmaxf(a, b); });
    sum[r] *= rescale = fast_exp2((before - base(r)) * to_log2);
  }

  // Turns scores into weights. If it returns true, for the whole warp, earlier sums must be scaled by `rescale`.
  template <int BLOCKS> TIDE_INLINE bool step(float (&s)[BLOCKS][4], float to_log2, float (&rescale)[2]) {
    float top[2], offset[2];
    bool unusual = false;
    UNROLL for (int r = 0; r < 2; r++) {
      top[r] = largest_in_row(s, r), offset[r] = base(r) * to_log2;
      unusual |= (top[r] - row_max[r]) * to_log2 > HEADROOM || fabsf(offset[r]) > HUGE_EXPONENT;
    }
    // One vote skips the shuffles and the rescaling in the usual step. f32 always moves, for its accuracy.
    bool moves = !is_half<T> || __any_sync(ALL_LANES, unusual);
    if (moves) {
      UNROLL for (int r = 0; r < 2; r++) move_row(r, top[r], to_log2, rescale[r]), offset[r] = base(r) * to_log2;
      if (!is_half<T> || __any_sync(ALL_LANES, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > HUGE_EXPONENT)) {
        UNROLL for (int i = 0; i < 4 * BLOCKS; i++) s[i / 4][i % 4] -= base(i % 4 / 2);
        offset[0] = offset[1] = 0;
      }
    }
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      UNROLL for (int i = 0; i < 4; i++) sum[i / 2] += s[block][i] =
          fast_exp2(fmaf(s[block][i], to_log2, -offset[i / 2]));
    }
    return moves;
  }

  // Counts a head's sink as one more score of row r, and gives the factor by which earlier sums must be scaled.
  TIDE_INLINE float add_sink(const attention_params &p, int head, int r, float &total) {
    float logit = load_one<f32, float>(p.sinks, head), sink = PRESCALED ? logit : logit / p.scale_f32;
    if (sink == -INFINITY) return 1;
    if (sink == INFINITY && logit < INFINITY) sink = 0x1.fffffep127F;
    float before = row_max[r];
    row_max[r] = fmaxf(before, sink);
    float rescale = fast_exp2((before - row_max[r]) * score_to_log2(p));
    total = total * rescale + fast_exp2((sink - row_max[r]) * score_to_log2(p));
    return rescale;
  }

  // Sums each row, and gives the factors that make the weighted sums the output.
  TIDE_INLINE void total(const attention_params &p, const attention_sequence &s, const Rows &rows, i64 part,
                         float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; r++) {
      float &total = sum[r] = row_sum(sum[r]);
      float kept_scale = DROPOUT ? float(p.dropout.scale) : 1;
      if (SINKS && part == 0) kept_scale *= add_sink(p, rows.head[r], r, total);
      if (rows.position[r] >= s.q.used) total = 0;
      factor[r] = total == 0 ? 0 : is_half<T> ? __fdividef(kept_scale, total) : kept_scale / total;
    }
  }

  // As `total`, and stores the statistics of the rows that are owned.
  TIDE_INLINE void finish(const attention_params &p, const attention_sequence &s, const Rows &rows, i64 part,
                          float (&factor)[2]) {
    total(p, s, rows, part, factor);
    UNROLL for (int r = 0; r < 2; r++) {
      if (lane_column() == 0 && rows.position[r] < s.q.owned)
        store_statistics(p, attention_statistic_offset(&p, &s, rows.head[r], rows.position[r]), part, row_max[r],
                         sum[r]);
    }
  }
};

// The forward pass's whole step, from raw products to the weights that dropout keeps. Returns as Softmax::step does.
template <int BLOCKS>
TIDE_INLINE bool softmax_step(float (&scores)[BLOCKS][4], Softmax &softmax, float (&rescale)[2],
                              const attention_params &p, tide_key key, const attention_sequence &s, const Rows &rows,
                              int first_key, bool at_edge) {
  float slopes[BLOCKS][4];
  if (change_scores<false>(scores, slopes, p, s, rows, first_key)) report_bad_indices<BLOCKS>(p, s, rows, first_key);
  if (at_edge) hide_unreached<false>(scores, p, s, rows, first_key);
  bool moved = softmax.step(scores, score_to_log2(p), rescale);
  UNROLL for (int block = 0; block < BLOCKS && DROPOUT; block += 2)
      each_dropout_choice<false>(p, key, s, rows, first_key + 8 * block, [&](int i, bool kept) {
        if (!kept) scores[block + i / 4][i % 4] = 0;
      });
  return moved;
}
