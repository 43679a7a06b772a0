// All that happens to a tile of scores between the matmuls, for both kernel families and both passes.
//
// A warp holds a strip of 16 rows as blocks of 8 columns. Lane l has s[block][2 r + c], the score in row 8 r + l / 4
// and column 8 block + 2 (l % 4) + c. Rows are queries and columns keys, or with KEY_ROWS the other way round.
//
// Without PRESCALED, scores stay raw products and the scale is folded into the exponential.
#pragma once
#include "kernels/attention/functions.cuh"
#include "kernels/common/strips.cuh"

TIDE_INLINE float score_to_log2(const attention_params &p) { return PRESCALED ? LOG2E : p.scale_log2; }

// The sequence that tile number `tile` of a head belongs to, and the tile's first row in it. A sequence's tiles are
// numbered from the end if `last_first`. The numbers that packed input leaves unused get a row past those owned.
struct Tile {
  attention_sequence s;
  int first;
};

TIDE_INLINE Tile find_tile(const attention_params &p, bool by_key, unsigned tile, int rows, bool last_first,
                           int group = 1) {
  int index = 0, count = 0;
  if (PACKED) {
    if (tile <= int(p.queries.count)) attention_sequence_at(&p, tile); // a search through bad offsets could miss them
    index = tide_bisect(by_key ? p.keys.offsets : p.queries.offsets, int(p.queries.count), tile, rows, 1);
  } else {
    count = ((by_key ? p.keys.rows : p.queries.rows) * group + rows - 1) / rows;
    index = tile / count;
  }
  Tile found = {attention_sequence_at(&p, index)};
  tide_sequence span = by_key ? found.s.k : found.s.q;
  unsigned place = tile - (PACKED ? span.start / rows + index : index * count);
  if (PACKED) count = (span.owned + rows - 1) / rows;
  found.first = (place >= count ? count : last_first ? count - 1 - place : place) * rows;
  return found;
}

// The columns that any of the rows from `first` to `last` reaches.
TIDE_INLINE attention_range reach_of_rows(const attention_params &p, const attention_sequence &s, bool by_key,
                                          int first, int last) {
  last = min(last, (by_key ? s.k.used : s.q.used) - 1);
  if (last < first) return {0, 0};
  return {attention_reach(&p, &s, by_key, first).first, attention_reach(&p, &s, by_key, last).end};
}

// The columns that all of them reach. Tiles inside this range need no hiding.
TIDE_INLINE attention_range common_reach(const attention_params &p, const attention_sequence &s, bool by_key, int first,
                                         int last) {
  if (last >= (by_key ? s.k.used : s.q.used)) return {0, 0};
  return {attention_reach(&p, &s, by_key, last).first, attention_reach(&p, &s, by_key, first).end};
}

// Where a tile's step list is. It has the tile's count of steps there.
TIDE_INLINE int step_list_of(const attention_params &p, unsigned tile, unsigned head) {
  return (tile * p.step_lists.heads + (p.step_lists.heads > 1 ? head : 0)) * (p.step_lists.room + 1);
}

struct Step {
  int first;
  bool hides;
};

// Step `index` of a step list. Past its end it is junk, but safe to read.
TIDE_INLINE int step_list_entry(const attention_params &p, int list, int index, int columns) {
  int listed = min(index, p.step_lists.room - 1);
  return __ldg(p.step_lists.data + list + 1 + listed) + (index - listed) * columns;
}

TIDE_INLINE Step step_of(int entry) { return {entry & ~1, bool(entry & 1)}; }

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
    if (KEY_ROWS) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    int i = KEY_ROWS ? w % 2 * 4 + w / 2 * 2 : 2 * w;
    visit(i, word << 16 >= threshold);
    visit(i + 1, word >= threshold);
  }
}

TIDE_INLINE i64 statistics_per_part(const attention_params &p) {
  return i64(PACKED ? 1 : int(p.queries.count)) * p.heads * p.queries.rows;
}

TIDE_INLINE void store_statistics(const attention_params &p, i64 row, i64 part, float row_max, float sum) {
  static_cast<float2 *>(p.statistics)[part + row] = {row_max, sum};
  if (p.lse)
    static_cast<float *>(p.lse)[row] = sum == 0 ? -INFINITY : row_max * (PRESCALED ? 1 : float(p.scale)) + logf(sum);
}

// One fused multiply-add leaves the rounding error of row_max * to_log2 in an exponent. Past this, `row_max` is
// subtracted first.
constexpr float HUGE_EXPONENT = 1024;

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
      float &total = sum[r] = across_row(sum[r], [](float a, float b) { return a + b; });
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
                              int first_key, bool at_edge, const Hoisted &hoisted = {}) {
  float slopes[BLOCKS][4];
  if (change_scores<false>(scores, slopes, p, s, rows, first_key, hoisted))
    report_bad_indices<BLOCKS>(p, s, rows, first_key);
  if (at_edge) hide_unreached<false>(scores, p, s, rows, first_key);
  bool moved = softmax.step(scores, score_to_log2(p), rescale);
  UNROLL for (int block = 0; block < BLOCKS && DROPOUT; block += 2)
      each_dropout_choice<false>(p, key, s, rows, first_key + 8 * block, [&](int i, bool kept) {
        if (!kept) scores[block + i / 4][i % 4] = 0;
      });
  return moved;
}

template <class Element>
TIDE_INLINE Element *row_at(const attention_rows &x, const attention_sequence &s, int row, int head) {
  return static_cast<Element *>(x.data) + attention_row_offset(&x, s.batch, row, head);
}
