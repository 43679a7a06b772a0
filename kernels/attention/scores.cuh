// All that happens to a tile of scores between the matmuls, for both kernel families and both passes.
//
// A warp holds a strip of 16 rows as blocks of 8 columns. Lane l has s[block][2 r + c], the score in row 8 r + l / 4
// and column 8 block + 2 (l % 4) + c. Rows are queries and columns keys, or with KEY_ROWS the other way round.
//
// Without PRESCALED, scores stay raw products and the scale is folded into the exponential.
#pragma once
#include "kernels/attention/params.h"
#include "kernels/common/device.cuh"

TIDE_SHARED int lane_row() { return threadIdx.x % WARP / 4; }
TIDE_SHARED int lane_column() { return threadIdx.x % 4 * 2; }
TIDE_SHARED float score_to_log2(const attention_params &p) { return PRESCALED ? LOG2E : float(p.scale) * LOG2E; }

// The sequence that tile number `tile` of a head belongs to, and the tile's first row in it. A sequence's tiles are
// numbered from the end if `last_first`. In packed input, sequence i has numbers from offsets[i] / rows + i on, which
// leaves spare ones: they get a row past those owned.
struct Tile {
  attention_sequence s;
  int first;
};

TIDE_SHARED Tile find_tile(const attention_params &p, bool by_key, unsigned tile, int rows, bool last_first,
                           int group = 1) {
  int index = 0, count = 0;
  if (PACKED) {
    if (tile <= p.sequences) attention_sequence_at(&p, tile); // a search through bad offsets could miss them
    const i32 *offsets = by_key ? p.k_offsets : p.q_offsets;
    for (int last = p.sequences; index < last;) {
      int middle = (index + last + 1) / 2;
      if (unsigned(offsets[middle]) / rows + middle <= tile)
        index = middle;
      else
        last = middle - 1;
    }
  } else {
    count = ((by_key ? p.k_rows : p.q_rows) * group + rows - 1) / rows;
    index = tile / count;
  }
  Tile found = {attention_sequence_at(&p, index)};
  attention_span span = by_key ? found.s.k : found.s.q;
  unsigned place = tile - (PACKED ? span.start / rows + index : index * count);
  if (PACKED) count = (span.owned + rows - 1) / rows;
  found.first = (place >= count ? count : last_first ? count - 1 - place : place) * rows;
  return found;
}

// The columns that any of the rows from `first` to `last` reaches.
TIDE_SHARED attention_range reach_of_rows(const attention_params &p, const attention_sequence &s, bool by_key,
                                          int first, int last) {
  last = min(last, (by_key ? s.k.used : s.q.used) - 1);
  if (last < first) return {0, 0};
  return {attention_reach(&p, &s, by_key, first).first, attention_reach(&p, &s, by_key, last).end};
}

// The columns that all of them reach. Tiles inside this range need no hiding.
TIDE_SHARED attention_range common_reach(const attention_params &p, const attention_sequence &s, bool by_key, int first,
                                         int last) {
  if (last >= (by_key ? s.k.used : s.q.used)) return {0, 0};
  return {attention_reach(&p, &s, by_key, last).first, attention_reach(&p, &s, by_key, first).end};
}

// This lane's two rows of a strip.
struct Rows {
  int position[2], head[2];
};

TIDE_SHARED Rows strip_rows(int first, int head) {
  return {{first + lane_row(), first + lane_row() + 8}, {head, head}};
}

TIDE_SHARED float squash(float x) {
  if constexpr (is_same<T, bf16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  return tanhf(x);
}

// Calls visit(block, i, head, query, key) for this lane's scores, with positions clamped so that they are safe to look
// up.
template <bool KEY_ROWS, int BLOCKS, class Visit>
TIDE_SHARED void each_score(const attention_sequence &s, const Rows &rows, int first_column, Visit visit) {
  UNROLL for (int r = 0; r < 2; r++) {
    int row = min(rows.position[r], (KEY_ROWS ? s.k.used : s.q.used) - 1);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      UNROLL for (int c = 0; c < 2; c++) {
        int column = min(first_column + 8 * block + lane_column() + c, (KEY_ROWS ? s.q.used : s.k.used) - 1);
        visit(block, 2 * r + c, rows.head[r], KEY_ROWS ? column : row, KEY_ROWS ? row : column);
      }
    }
  }
}

// Scale, cap, bias, ALiBi and mask, in that order. `slopes` gets the cap's derivative.
template <bool KEY_ROWS, int BLOCKS>
TIDE_SHARED void change_scores(float (&scores)[BLOCKS][4], float (&slopes)[BLOCKS][4], const attention_params &p,
                               const attention_sequence &s, const Rows &rows, int first_column) {
  if (!PRESCALED) return;
  float cap = p.softcap, scale = SOFTCAP ? p.scale / p.softcap : p.scale;
  each_score<KEY_ROWS, BLOCKS>(s, rows, first_column, [&](int block, int i, int head, int query, int key) {
    float score = scores[block][i] * scale;
    if (SOFTCAP) {
      float squashed = squash(score);
      score = cap * squashed, slopes[block][i] = 1 - squashed * squashed;
    }
    if (HAS_BIAS) score += load_one<BIAS, float>(p.bias.data, attention_grid_offset(&p.bias, &s, head, query, key));
    if (ALIBI)
      score -= load_one<f32, float>(p.alibi.data, s.index * p.alibi.batch + head * p.alibi.head) *
               abs(query + s.shift - key);
    if (MASK && !load_one<bool, bool>(p.mask.data, attention_grid_offset(&p.mask, &s, head, query, key)))
      score = -INFINITY;
    scores[block][i] = score;
  });
}

// Hides what lies outside the sequence, the causal triangle or the window.
template <bool KEY_ROWS, int BLOCKS>
TIDE_SHARED void hide_unreached(float (&scores)[BLOCKS][4], const attention_params &p, const attention_sequence &s,
                                const Rows &rows, int first_column) {
  UNROLL for (int r = 0; r < 2; r++) {
    attention_range reach = attention_reach(&p, &s, KEY_ROWS, rows.position[r]);
    int first = reach.first - first_column - lane_column(), end = reach.end - first_column - lane_column();
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      UNROLL for (int c = 0; c < 2; c++) {
        if (8 * block + c < first || 8 * block + c >= end) scores[block][2 * r + c] = -INFINITY;
      }
    }
  }
}

// Calls visit(block, i, kept) for this lane's scores. The strip and its columns start at multiples of 16.
template <bool KEY_ROWS, int BLOCKS, class Visit>
TIDE_SHARED void each_dropout_choice(const attention_params &p, tide_key key, const attention_sequence &s,
                                     const Rows &rows, int first_column, Visit visit) {
  uint32_t threshold = p.dropout.threshold << 16;
  UNROLL for (int pair = 0; pair < BLOCKS / 2; pair++) {
    int row_block = rows.position[0] / 16, column_block = first_column / 16 + pair;
    tide_bits bits = attention_dropout_bits(key, s.index * p.heads + rows.head[0], KEY_ROWS ? column_block : row_block,
                                            KEY_ROWS ? row_block : column_block, threadIdx.x % WARP);
    UNROLL for (int w = 0; w < 4; w++) {
      uint32_t word = bits.word[w];
      if (KEY_ROWS) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      int block = 2 * pair + (KEY_ROWS ? w % 2 : w / 2), r = KEY_ROWS ? w / 2 : w % 2;
      visit(block, 2 * r, word << 16 >= threshold);
      visit(block, 2 * r + 1, word >= threshold);
    }
  }
}

template <class Combine> TIDE_SHARED float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

TIDE_SHARED void store_statistics(const attention_params &p, i64 row, i64 part, float most, float sum) {
  static_cast<float2 *>(p.statistics)[part + row] = {most, sum};
  if (p.lse)
    static_cast<float *>(p.lse)[row] = sum == 0 ? -INFINITY : most * (PRESCALED ? 1 : float(p.scale)) + logf(sum);
}

// The running softmax of this lane's two rows.
struct Softmax {
  float most[2] = {-INFINITY, -INFINITY}, sum[2] = {}; // the sum is of this lane's columns, until finish

  // Turns scores into weights, and gives the factors that earlier sums shrink by.
  template <int BLOCKS> TIDE_SHARED void step(float (&s)[BLOCKS][4], float to_log2, float (&shrink)[2]) {
    float base[2], offset[2];
    UNROLL for (int r = 0; r < 2; r++) {
      float even = most[r], odd = s[0][2 * r + 1];
      UNROLL for (int block = 0; block < BLOCKS; block++) even = fmaxf(even, s[block][2 * r]),
                                                          odd = fmaxf(odd, s[block][2 * r + 1]);
      float now = across_row(fmaxf(even, odd), [](float a, float b) { return fmaxf(a, b); });
      base[r] = now == -INFINITY ? 0 : now;
      shrink[r] = fast_exp2((most[r] - base[r]) * to_log2);
      most[r] = now, offset[r] = base[r] * to_log2;
    }
    // One fused multiply-add leaves the rounding error of `offset` in the exponent. For huge scores that overflows.
    constexpr float HUGE_EXPONENT = 4096;
    if (!is_half<T> ||
        __builtin_expect(__any_sync(ALL_LANES, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > HUGE_EXPONENT), 0)) {
      UNROLL for (int block = 0; block < BLOCKS; block++) {
        UNROLL for (int i = 0; i < 4; i++) s[block][i] -= base[i / 2];
      }
      offset[0] = offset[1] = 0;
    }
    sum[0] *= shrink[0], sum[1] *= shrink[1];
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      UNROLL for (int i = 0; i < 4; i++) sum[i / 2] += s[block][i] =
          fast_exp2(fmaf(s[block][i], to_log2, -offset[i / 2]));
    }
  }

  // Stores the statistics of the rows that are owned, and gives the factors that make the weighted sums the output.
  TIDE_SHARED void finish(const attention_params &p, const attention_sequence &s, const Rows &rows, i64 part,
                          float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; r++) {
      float total = across_row(sum[r], [](float a, float b) { return a + b; });
      if (rows.position[r] >= s.q.used) total = 0;
      factor[r] = total == 0 ? 0 : (DROPOUT ? float(p.dropout.scale) : 1) / total;
      if (lane_column() > 0 || rows.position[r] >= s.q.owned) continue;
      store_statistics(p, attention_statistic_offset(&p, &s, rows.head[r], rows.position[r]), part, most[r], total);
    }
  }
};

template <int BLOCKS> TIDE_SHARED void scale_rows(float (&sums)[BLOCKS][4], const float (&factor)[2]) {
  UNROLL for (int block = 0; block < BLOCKS; block++) {
    UNROLL for (int i = 0; i < 4; i++) sums[block][i] *= factor[i / 2];
  }
}

// Stores row r of a strip, scaled, up to `columns`. Lanes trade half-precision values so that each writes 16 bytes. All
// lanes must call it; those with a null row write nothing.
template <class Out, int BLOCKS>
TIDE_SHARED void store_row(Out *row, int columns, const float (&sums)[BLOCKS][4], int r, float factor) {
  auto value = [&](int block, int c) { return factor == 0 ? 0 : sums[block][2 * r + c] * factor; };
  if constexpr (is_half<Out>) {
    int lane = threadIdx.x % 4;
    UNROLL for (int block = 0; block < BLOCKS; block += 4) {
      uint32_t w[4];
      UNROLL for (int i = 0; i < 4; i++) w[i] = pack<Out>(value(block + i, 0), value(block + i, 1));
      UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
        UNROLL for (int low = 0; low < 4; low++) {
          if (low & bit) continue;
          uint32_t got = __shfl_xor_sync(ALL_LANES, lane & bit ? w[low] : w[low + bit], bit);
          w[low] = lane & bit ? got : w[low], w[low + bit] = lane & bit ? w[low + bit] : got;
        }
      }
      if (row && 8 * (block + lane) < columns)
        *reinterpret_cast<uint4 *>(row + 8 * (block + lane)) = {w[0], w[1], w[2], w[3]};
    }
  } else {
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      int column = 8 * block + lane_column();
      if (row && column < columns) *reinterpret_cast<float2 *>(row + column) = {value(block, 0), value(block, 1)};
    }
  }
}

template <class Element>
TIDE_SHARED Element *row_at(const attention_rows &x, const attention_sequence &s, int row, int head) {
  return static_cast<Element *>(x.data) + attention_row_offset(&x, s.batch, row, head);
}
