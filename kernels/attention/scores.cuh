// What the options do to a tile of scores, for both kernel families and both passes.
//
// A warp holds a strip of 16 rows as blocks of 8 columns. Lane l has s[block][2 r + c], the score in row 8 r + l / 4
// and column 8 block + 2 (l % 4) + c. Rows are queries and columns keys, or with KEY_ROWS the other way round.
//
// Without PRESCALED, scores stay raw products and the scale is folded into the exponential.
#pragma once
#include "kernels/attention/functions.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/common/strips.cuh"

TIDE_INLINE float score_to_log2(const attention_params &p) { return PRESCALED ? LOG2E : p.scale_log2; }

// One fused multiply-add leaves the rounding error of row_max * to_log2 in an exponent. Past this, `row_max` is
// subtracted first.
constexpr float HUGE_EXPONENT = 1024;

// This lane's two rows of a strip.
struct Rows {
  int position[2], head[2];
};

TIDE_INLINE Rows strip_rows(int first, int head) {
  return {{first + lane_row(), first + lane_row() + 8}, {head, head}};
}

TIDE_INLINE float fast_tanh(float x) {
  if constexpr (is_same<T, bf16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  return tanhf(x);
}

// Calls visit(block, i, offset, used) for this lane's scores. The offset is in a [B,H,Lq,Lk] grid, and may be followed
// only if the query and key are used. With WIDTH 2, which needs dense keys as columns, a call stands for two
// neighbours.
template <bool KEY_ROWS, int BLOCKS, int WIDTH = 1, class Visit>
TIDE_INLINE void each_place(const attention_grid &grid, const attention_sequence &s, const Rows &rows, int first_column,
                            Visit visit) {
  int column = first_column + lane_column();
  i64 step = WIDTH == 2 ? 1 : KEY_ROWS ? grid.query : grid.key;
  UNROLL for (int r = 0; r < 2; r++) {
    int row = rows.position[r], room = row < (KEY_ROWS ? s.k : s.q).used ? (KEY_ROWS ? s.q : s.k).used - column : 0;
    i64 origin = attention_grid_offset(&grid, &s, rows.head[r], KEY_ROWS ? column : row, KEY_ROWS ? row : column);
    UNROLL for (int i = 0; i < 2 * BLOCKS; i += WIDTH)
        visit(i / 2, 2 * r + i % 2, origin + (i / 2 * 8 + i % 2) * step, i / 2 * 8 + i % 2 < room);
  }
}

// The place of this lane's score i in row r.
template <bool KEY_ROWS>
TIDE_INLINE Place place_of(const attention_sequence &s, const Rows &rows, int first_column, int r, int i) {
  int row = rows.position[r], column = first_column + lane_column();
  int across = i / 2 * 8 + i % 2, diagonal = across - (row - rows.position[0]);
  int origin = column - rows.position[0] + (KEY_ROWS ? s.shift : -s.shift);
  asm("" : "+r"(origin)); // kept whole, it lets the compiler see that the two rows share most of their distances
  if (KEY_ROWS) return {s.index, rows.head[r], column + s.shift + across, row, -origin, -diagonal};
  return {s.index, rows.head[r], row + s.shift, column + across, origin, diagonal};
}

// An index out of range is a fault only for a score that is seen.
template <int BLOCKS>
TIDE_INLINE void report_bad_indices(const attention_params &p, const attention_sequence &s, const Rows &rows,
                                    int first_key) {
  UNROLL for (int r = 0; r < 2; r++) {
    attention_range reach = attention_reach(&p, &s, false, rows.position[r]);
#pragma unroll 1
    for (int i = 0; i < 2 * BLOCKS; i++) {
      Place at = place_of<false>(s, rows, first_key, r, i);
      Reader reader = {p.functions};
      if (at.key < reach.first || at.key >= reach.end || !is_visible(p.functions, at)) continue;
      i64 offset = attention_grid_offset(&p.mask, &s, at.head, rows.position[r], at.key);
      if (MASK && !load_one<bool, bool>(p.mask.data, offset)) continue;
      change_score(reader, 0, at);
      reader.report();
    }
  }
}

// Scale, cap, `score`, bias and ALiBi, in that order. `slopes` gets the derivative of the cap and `score`.
// Returns whether `score` had an index out of range.
template <bool KEY_ROWS, int BLOCKS>
TIDE_INLINE bool change_scores(float (&scores)[BLOCKS][4], float (&slopes)[BLOCKS][4], const attention_params &p,
                               const attention_sequence &s, const Rows &rows, int first_column,
                               const Hoisted &hoisted = {}) {
  if (!PRESCALED) return false;
  float cap = p.softcap, scale = SOFTCAP ? p.scale / p.softcap : p.scale_f32;
  UNROLL for (int i = 0; i < 4 * BLOCKS; i++) {
    float &score = scores[i / 4][i % 4], capped = fast_tanh(score * scale);
    score = SOFTCAP ? cap * capped : score * scale, slopes[i / 4][i % 4] = 1 - capped * capped;
  }
  Reader reader = {p.functions, hoisted};
  UNROLL for (int i = 0; i < 4 * BLOCKS && SCORE; i++) {
    float &score = scores[i / 4][i % 4], &slope = slopes[i / 4][i % 4];
    Changed changed =
        change_score(reader, score, place_of<KEY_ROWS>(s, rows, first_column, i % 4 / 2, i / 4 * 2 + i % 2));
    score = changed.score, slope = SOFTCAP ? slope * changed.slope : changed.slope;
  }
  constexpr int WIDTH = KEY_ROWS || BIAS_WIDTH < 2 ? 1 : 2;
  if (BIAS_WIDTH > 0)
    each_place<KEY_ROWS, BLOCKS, WIDTH>(p.bias, s, rows, first_column, [&](int block, int i, i64 offset, bool used) {
      float bias[WIDTH];
      widen(bias, used ? fetch<BIAS, WIDTH>(p.bias.data, offset) : Vector<BIAS, WIDTH>{});
      UNROLL for (int c = 0; c < WIDTH; c++) scores[block][i + c] += bias[c];
    });
  UNROLL for (int r = 0; r < 2 && ALIBI; r++) {
    float slope = load_one<f32, float>(p.alibi.data, min(s.index, int(p.queries.count) - 1) * p.alibi.batch +
                                                         rows.head[r] * p.alibi.head);
    float ahead = first_column + lane_column() - rows.position[r] + (KEY_ROWS ? s.shift : -s.shift);
    UNROLL for (int i = 0; i < 2 * BLOCKS; i++) scores[i / 2][2 * r + i % 2] -=
        slope * fabsf(ahead + (i / 2 * 8 + i % 2));
  }
  return reader.out_of_range;
}

// What the mask shows of row r: a bit for each of this lane's columns. Past the mask's edges they are junk.
template <bool KEY_ROWS, int BLOCKS>
TIDE_INLINE uint32_t mask_bits(const attention_params &p, const attention_sequence &s, const Rows &rows, int r,
                               int first_column) {
  constexpr int WORDS = (BLOCKS + 3) / 4;
  const attention_grid &x = KEY_ROWS ? p.packed_mask.by_key : p.packed_mask.by_query;
  unsigned row = min((KEY_ROWS ? s.k : s.q).start + rows.position[r], (KEY_ROWS ? p.keys : p.queries).rows - 1);
  unsigned column = (KEY_ROWS ? s.q : s.k).start + first_column + lane_column();
  unsigned last = ((KEY_ROWS ? p.queries : p.keys).rows - 1) / 32;
  const uint32_t *line = static_cast<const uint32_t *>(x.data) + s.batch * x.batch + rows.head[r] * x.head +
                         row * (KEY_ROWS ? x.key : x.query);
  uint32_t words[WORDS + 1], bits = 0;
  UNROLL for (int i = 0; i <= WORDS; i++) words[i] =
      __ldg(line + min(column / 32 + i, last) * (KEY_ROWS ? x.query : x.key));
  UNROLL for (int i = 0; i < WORDS; i++) { // the product gathers the low two bits of each byte into the top one
    uint32_t pairs = __funnelshift_r(words[i], words[i + 1], column) & 0x03030303;
    bits |= pairs * 0x01041040 >> 24 << 8 * i;
  }
  return bits;
}

// Hides what lies outside the sequence, the causal triangle or the window, and what `visible` or the mask hides.
// `visible` is called for AT_ONCE squares together: more hide the waits for what it reads, but take more registers.
template <bool KEY_ROWS, int AT_ONCE = 1, int BLOCKS>
TIDE_INLINE void hide_unreached(float (&scores)[BLOCKS][4], const attention_params &p, const attention_sequence &s,
                                const Rows &rows, int first_column, float hidden = -INFINITY) {
  static_assert(BLOCKS <= 16);
  uint32_t visible[2] = {~0U, ~0U};
#pragma unroll AT_ONCE
  for (int block = BLOCKS - 2; VISIBLE && block >= 0; block -= 2) {
    UNROLL for (int r = 0; r < 2; r++) {
      visible[r] <<= 4;
      UNROLL for (int i = 0; i < 4; i++) visible[r] |=
          is_visible(p.functions, place_of<KEY_ROWS>(s, rows, first_column + 8 * block, r, i)) << i;
    }
  }
  auto before = [&](int column) { // a bit for each of this lane's columns that come before it
    int past = min(max(column - first_column - lane_column(), 0), 8 * BLOCKS);
    return __funnelshift_lc(~0U, 0, past / 8 * 2 + min(past % 8, 2));
  };
  UNROLL for (int r = 0; r < 2; r++) {
    attention_range reach = attention_reach(&p, &s, KEY_ROWS, rows.position[r]);
    uint32_t seen = before(reach.end) & ~before(reach.first) & visible[r];
    if (MASK) seen &= mask_bits<KEY_ROWS, BLOCKS>(p, s, rows, r, first_column);
    UNROLL for (int i = 0; i < 2 * BLOCKS; i++) {
      if (!(seen >> i & 1)) scores[i / 2][2 * r + i % 2] = hidden;
    }
  }
}

// Dropout's key with each round's own worked out, which the compiler would do again for every draw.
struct ExpandedKey {
  uint64_t offset;
  uint32_t rounds[TIDE_DROPOUT_ROUNDS][2];

  TIDE_INLINE ExpandedKey(tide_key key) : offset(key.offset) {
    UNROLL for (int i = 0; i < 2 * TIDE_DROPOUT_ROUNDS && DROPOUT; i++) rounds[i / 2][i % 2] =
        uniform(tide_round_key(key.seed, i / 2, i % 2));
  }
};

TIDE_INLINE tide_bits attention_dropout_mix(const ExpandedKey &key, tide_bits bits) {
  UNROLL for (auto &round : key.rounds) bits = tide_philox_round(bits, round[0], round[1]);
  return bits;
}

// Calls visit(i, kept) for this lane's eight scores in a pair of blocks, counted as in s[2][4]. The strip and the pair
// start at multiples of 16.
template <bool KEY_ROWS, class Key, class Visit>
TIDE_INLINE void each_dropout_choice(const attention_params &p, const Key &key, const attention_sequence &s,
                                     const Rows &rows, int first_column, Visit visit) {
  uint32_t threshold = p.dropout.threshold << 16, row_block = rows.position[0] >> 4, column_block = first_column >> 4;
  tide_bits bits = attention_dropout_mix(
      key, attention_dropout_start(key.offset, s.index * p.heads + rows.head[0], KEY_ROWS ? column_block : row_block,
                                   KEY_ROWS ? row_block : column_block, threadIdx.x % WARP));
  UNROLL for (int w = 0; w < 4; w++) {
    uint32_t word = bits.word[w];
    if (KEY_ROWS) word = transposed(word);
    int i = KEY_ROWS ? w % 2 * 4 + w / 2 * 2 : 2 * w;
    visit(i, word << 16 >= threshold);
    visit(i + 1, word >= threshold);
  }
}
