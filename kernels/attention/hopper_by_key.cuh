// What the two kernels of Hopper's backward by key share: the loading thread, and the parts of a step.
//
// Blocks stay resident, and draw entries from the list that attention_prepare made. An entry is a tile of KEYS keys, or
// a piece of its walk. Each step brings QUERIES queries of one head, with their output's gradient and their terms.
// Rows that are not used arrive as zeros, and their weights are 0.
#pragma once
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/hopper_products.cuh"
#include "kernels/attention/hopper_terms.cuh"

// A step's dq is made in squares of 64 queries and one panel.
constexpr int ACROSS = (D + PANEL - 1) / PANEL, SQUARES = DQ == DQ_LEFT ? 0 : QUERIES / GROUP_ROWS * ACROSS;

// The queries whose scores are in registers at a time, beside the sums and what options need.
constexpr int PART = KEYS > GROUP_ROWS &&D + DV > 256 ? 32 : DROPOUT || PRESCALED ? 64 : QUERIES;

// Shared memory may have room for a second tile of keys, and for one of values or else for dq to be STAGED.
constexpr int K_STAGES = ACROSS + (DV + PANEL - 1) / PANEL <= 4 ? 2 : 1;
constexpr bool STAGED = DQ == DQ_SUMMED && SQUARES == 2 && K_STAGES == 2;
constexpr int V_STAGES = STAGED ? 1 : K_STAGES;

// Products that read both sides from shared memory leave it no time for other loads, so arithmetic that needed any
// could not run beside them. Where they can, the sums therefore start from the terms that they are to lose.
constexpr bool SEEDS_GRADS = !DROPOUT, SEEDS_SCORES = SEEDS_GRADS && !PRESCALED;

struct alignas(16) Note {
  int first, head, at_edge, tile; // of a step's queries
};

struct Tiles {
  Padded<KEYS, D> k[K_STAGES];
  Padded<KEYS, DV> v[V_STAGES];
  Padded<QUERIES, D> q[2];
  Padded<QUERIES, DV> grad[2];
  Panels<KEYS, QUERIES> score_grads[2];
};

// Work and notes have no barriers of their own, but enough slots for all that the loader can be ahead of their readers.
struct Books {
  TileTerms terms[2];
  backward_work works[4];
  unsigned entries[4];
  Note notes[8];
  Ring<K_STAGES> k_ring;
  Ring<V_STAGES> v_ring;
  Ring<2> query_ring;
  Barrier work_loaded;

  TIDE_INLINE backward_work &work(unsigned tile) { return works[tile % 4]; }
  TIDE_INLINE Note &note(unsigned step) { return notes[step % 8]; }
  TIDE_INLINE void start(int k_warps, int v_warps) {
    k_ring.start(k_warps), v_ring.start(v_warps), query_ring.start(8), work_loaded.start(1);
  }
};

TIDE_INLINE void load_step(const backward_params &h, Tiles &tiles, Books &books, const backward_work &work,
                           unsigned step, int head, int index) {
  Step columns = step_at(h.attention, work, work.descends ? work.steps_a_head - 1 - index : index, QUERIES);
  int tile = query_tile_index(h, work.s, head, columns.first);
  Barrier &loaded = books.query_ring.await_free(step);
  books.note(step) = {columns.first, head, columns.hides, tile};
  loaded.arrive_expecting(sizeof tiles.q[0] + sizeof tiles.grad[0] + sizeof(TileTerms));
  fetch_bytes(&books.terms[step % 2], &terms_of_tile(h, tile), sizeof(TileTerms), loaded);
  Source queries = source_of(h.attention, work.s, false, columns.first, head);
  tiles.q[step % 2].fetch(h.q, queries, loaded), tiles.grad[step % 2].fetch(h.grad, queries, loaded);
}

// The entry that a draw stands for: of a pair, the first.
TIDE_INLINE unsigned entry_of(const backward_schedule &order, unsigned draw) {
  if (!order.paired || draw < order.whole / 2) return draw << order.paired;
  unsigned past = draw - order.whole / 2;
  return order.whole + 2 * past - past % order.splits;
}

TIDE_INLINE void load_all(const backward_params &h, Tiles &tiles, Books &books) {
  constexpr int SHORT_WALK = 2;
  const attention_params &p = h.attention;
  unsigned tile = 0, step = 0;
  for (unsigned entry = entry_of(h.schedule, blockIdx.x), taken = 0; entry < h.schedule.entries; taken++) {
    const backward_work &work = books.work(tile);
    books.entries[tile % 4] = entry;
    books.work_loaded.arrive_expecting(sizeof work);
    fetch_bytes(&books.work(tile), h.work + entry, sizeof work, books.work_loaded);
    books.work_loaded.await(taken % 2);
    auto next = [&] { return work.partner ? work.partner : entry_of(h.schedule, gridDim.x + atomicAdd(h.drawn, 1)); };
    if (work.steps == 0) {
      entry = next();
      continue;
    }
    auto keys = [&] { return source_of(p, work.s, true, work.first, work.kv_head); };
    // A short walk cannot hide the wait for memory, so its keys and values wait for their buffers in the cache.
    if (tile > 0 && work.steps <= SHORT_WALK) {
      UNROLL for (int column = 0; column < D; column += PANEL) prefetch_box(h.k, keys(), column);
      UNROLL for (int column = 0; column < DV; column += PANEL) prefetch_box(h.v, keys(), column);
    }
    if (K_STAGES > 1) fetch_when_free(books.k_ring, tiles.k, tile, h.k, keys());
    if (V_STAGES > 1) fetch_when_free(books.v_ring, tiles.v, tile, h.v, keys());
#pragma unroll 1
    for (int done = 0; done < work.steps; done++) {
      if (done == work.steps - 1) entry = next(); // late, so that blocks end together
      unsigned at = work.from + done, turn = at / work.band, bands = turn / work.steps_a_head;
      load_step(h, tiles, books, work, step++, work.head + bands * work.band + at % work.band,
                turn % work.steps_a_head);
      // A lone buffer is not free until the last tile ends, so the first step goes ahead of it.
      if (V_STAGES == 1 && done == 0) fetch_when_free(books.v_ring, tiles.v, tile, h.v, keys());
      if (K_STAGES == 1 && done == 0) fetch_when_free(books.k_ring, tiles.k, tile, h.k, keys());
    }
    tile++;
  }
  Barrier &told = books.k_ring.await_free(tile);
  books.work(tile).steps = 0;
  told.arrive();
}

// Calls visit(tile, steps) for each entry that the block draws, once its keys are there, and gives their count.
template <class Visit> TIDE_INLINE unsigned each_tile(Books &books, Visit visit) {
  for (unsigned tile = 0;; tile++) {
    books.k_ring.await_loaded(tile);
    int steps = uniform(books.work(tile).steps);
    if (steps == 0) return tile;
    visit(tile, steps);
  }
}

// A warp's scores for PART of a step's queries, from `at` on.
struct Part {
  const attention_params &p;
  const TileTerms &terms;
  const attention_sequence &s;
  int at, first;
  Rows rows;
  bool huge, at_edge;
  float scores[PART / 8][4], grads[PART / 8][4];

  TIDE_INLINE Part(const attention_params &p, Books &books, unsigned tile, unsigned step, int strip, int at)
      : p(p), terms(books.terms[step % 2]), s(books.work(tile).s), at(at), first(books.note(step).first + at),
        rows(strip_rows(books.work(tile).first + strip, books.note(step).head)), huge(uniform(terms.huge)),
        at_edge(uniform(books.note(step).at_edge)) {}

  TIDE_INLINE float term(const float *of_queries, int block, int i) const {
    float four[4];
    load<f32>(four, of_queries, at + block / 2 * 16 + 2 * lane_column());
    return four[block % 2 * 2 + i % 2];
  }

  TIDE_INLINE void seed(float (&sums)[PART / 8][4], const float *of_queries, float factor) const {
    UNROLL for (int i = 0; i < PART / 2; i++) sums[i / 4][i % 4] = factor * term(of_queries, i / 4, i % 4);
    pin(sums);
  }
  TIDE_INLINE void seed_scores() {
    if (SEEDS_SCORES) seed(scores, terms.log2_sum, huge ? 0 : -p.over_scale_log2);
  }
  TIDE_INLINE void seed_grads() {
    if (SEEDS_GRADS) seed(grads, terms.mean, -1);
  }

  // Turns the products into the weights and the scores' gradients. Each await comes before the first use of one.
  template <class Key, class AwaitScores, class AwaitGrads>
  TIDE_INLINE void weigh(const Key &key, Fragments<PART> &weights, Fragments<PART> &score_grads,
                         AwaitScores await_scores, AwaitGrads await_grads) {
    uint64_t kept = kept_bits<true, PART / 8>(p, key, s, rows, first);
    await_scores(), pin(scores);
    auto terms_left = [&](int block, int i) {
      return RowTerms{0,
                      {SEEDS_SCORES ? 0 : term(terms.log2_sum, block, i)},
                      SEEDS_GRADS ? 0 : term(terms.mean, block, i),
                      term(terms.lse_grad, block, i)};
    };
    auto subtract_huge = [&] {
      if (!huge) return;
      UNROLL for (int i = 0; i < PART / 2; i++) {
        float &score = scores[i / 4][i % 4];
        score -= term(terms.row_max, i / 4, i % 4);
        if (SEEDS_SCORES) score -= term(terms.log2_sum, i / 4, i % 4) * p.over_scale_log2;
      }
    };
    differentiate<true>(scores, grads, p, kept, s, rows, first, at_edge, BIAS_WIDTH > 0 && p.bias_grad.data, terms_left,
                        subtract_huge, [&] { pin(scores), await_grads(), pin(grads); });
    weights.take(scores), score_grads.take(grads);
  }
};

TIDE_INLINE void put_score_grads(Tiles &tiles, unsigned step, int strip, int at, const Fragments<PART> &score_grads) {
  int lane = threadIdx.x % WARP;
  uint32_t row =
      shared_address(tiles.score_grads[step % 2].bytes[0][strip + lane % 16]) + ((lane / 16 ^ lane % 8) << 4);
  UNROLL for (int i = 0; i < PART / 16; i++) {
    const uint32_t *x = score_grads.at[i];
    int square = at / 16 + i;
    store_matrices((row ^ square % 4 << 5) + square / 4 * KEYS * PANEL_ROW_BYTES, x[0], x[1], x[2], x[3]);
  }
}

TIDE_INLINE int square_row(unsigned square) { return square / ACROSS * GROUP_ROWS; }
TIDE_INLINE int square_column(unsigned square) { return square % ACROSS * PANEL; }
TIDE_INLINE int square_width(unsigned square) { return D % PANEL ? min(D - square_column(square), PANEL) : PANEL; }

TIDE_INLINE void start_dq(float (&dq)[PANEL / 8][4], const Tiles &tiles, unsigned tile, unsigned step, int square) {
  multiply_columns(dq, tiles.score_grads[step % 2], square_row(square), tiles.k[tile % K_STAGES],
                   square_column(square));
}

// Makes every STRIDE-th square of a step's dq from `first` up to `end`, and sends it straight from the registers.
template <int STRIDE>
TIDE_INLINE void make_dq(const backward_params &h, const Tiles &tiles, Books &books, unsigned tile, unsigned step,
                         int first, int end) {
  const attention_params &p = h.attention;
  const Note note = books.note(step);
#pragma unroll 1
  for (int square = first; square < end; square += STRIDE) {
    float dq[PANEL / 8][4];
    begin_products();
    start_dq(dq, tiles, tile, step, square);
    await_products<0>();
    pin(dq);
    int strip = square_row(square) + strip_in_group(), column = square_column(square);
    const attention_sequence &s = books.work(tile).s;
    if (DQ == DQ_STORED) store_strip(p.dq, s, s.q, note.first + strip, note.head, column, p.head_size, dq, p.scale_f32);
    UNROLL for (int block = 0; block < PANEL / 8 && DQ == DQ_SUMMED; block++) {
      if (8 * block < square_width(square))
        atomic_add(&dq_sums_of(h, note.tile, strip).at[column / 8 + block][threadIdx.x % WARP].x, dq[block]);
    }
  }
}

// A whole tile's sums go to dk or dv, and a piece's are left for attention_finish.
template <bool OF_K, int BLOCKS>
TIDE_INLINE void store_sums(const backward_params &h, Books &books, unsigned tile, int strip,
                            const float (&sums)[BLOCKS][4]) {
  const attention_params &p = h.attention;
  const backward_work &work = books.work(tile);
  if (uniform(work.pieces) > 1) {
    StripSums<D + DV> &to = piece_sums_of(h, books.entries[tile % 4], strip);
    UNROLL for (int block = 0; block < BLOCKS; block++) to.put((OF_K ? 0 : D / 8) + block, sums[block]);
  } else {
    store_strip(OF_K ? p.dk : p.dv, work.s, work.s.k, work.first + strip, work.kv_head, 0,
                OF_K ? p.head_size : p.value_size, sums, OF_K ? p.scale_f32 : float(p.dropout.scale));
  }
}
