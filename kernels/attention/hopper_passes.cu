// Attention backward for sm_90a, one gradient to a PASS. That takes eight products where one pass takes five, but it
// has the registers for heads of 256, and no sum in it depends on timing.
//
// Tile    A block owns 128 rows, of keys or for dq of queries, and walks the other side 64 rows at a time.
// Warps   The last warpgroup draws tiles and issues the copies. Each of the other two sums 64 rows in registers.
// Walked  Of a step's two tiles, the one that goes into the sum is needed to its end and has two buffers. The other is
//         released after the first product, so for wide heads one buffer does.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/hopper.cuh"

constexpr bool BY_KEY = PASS != PASS_DQ;
constexpr int OWNED = HOPPER_BACKWARD_KEYS, WALKED = GROUP_ROWS, WARPS = 8;
constexpr int OWNED_TILES = PASS == PASS_DV ? 1 : 2, EARLY_STAGES = D > 128 && PASS != PASS_DV ? 1 : 2;

struct Shared {
  Panels<OWNED, D> owned[OWNED_TILES]; // keys and values, or queries and the output's gradient
  Panels<WALKED, D> summed[2], early[EARLY_STAGES];
  RowTerms terms[2][WALKED]; // by key; they come with `summed`
  Ring<1> owned_ring;
  Ring<2> summed_ring;
  Ring<EARLY_STAGES> early_ring;
  Work drawn, work[2];
};
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES);

TIDE_INLINE void load(const hopper_params &h, Shared &shared) {
  const attention_params &p = h.attention;
  unsigned tile = 0, step = 0;
  each_work<BY_KEY, OWNED, WALKED>(h, shared.drawn, [&](const Work &work) {
    Barrier &owned_loaded = shared.owned_ring.await_free(tile);
    shared.work[tile++ % 2] = work;
    owned_loaded.arrive_expecting(sizeof shared.owned);
    UNROLL for (int i = 0; i < OWNED_TILES; i++) shared.owned[i].fetch(
        BY_KEY ? (i ? h.v : h.k) : (i ? h.grad : h.q), source_of(p, work.s, BY_KEY, work.first, work.head),
        owned_loaded);
    each_step<BY_KEY, WALKED>(p, work, [&](int head, Step columns) {
      int first = columns.first;
      Source rows = source_of(p, work.s, !BY_KEY, first, BY_KEY ? head : head / (p.heads / p.kv_heads));
      int terms_bytes = BY_KEY ? max(min(work.s.q.used - first, WALKED), 0) * sizeof(RowTerms) : 0;
      Barrier &early_loaded = shared.early_ring.await_free(step);
      early_loaded.arrive_expecting(sizeof shared.early[0]);
      shared.early[step % EARLY_STAGES].fetch(PASS == PASS_DV   ? h.q
                                              : PASS == PASS_DK ? h.grad
                                                                : h.v,
                                              rows, early_loaded);
      Barrier &loaded = shared.summed_ring.await_free(step);
      loaded.arrive_expecting(sizeof shared.summed[0] + terms_bytes);
      shared.summed[step % 2].fetch(PASS == PASS_DV ? h.grad : PASS == PASS_DK ? h.q : h.k, rows, loaded);
      if (terms_bytes > 0)
        fetch_bytes(shared.terms[step % 2],
                    static_cast<RowTerms *>(p.row_terms) + attention_statistic_offset(&p, &work.s, head, first),
                    terms_bytes, loaded);
      step++;
    });
  });
  Barrier &told = shared.owned_ring.await_free(tile);
  shared.work[tile % 2].steps = 0;
  told.arrive();
}

TIDE_INLINE void compute(const attention_params &p, Shared &shared, int group) {
  int strip = group * GROUP_ROWS + strip_in_group();
  unsigned step = 0;
  for (unsigned tile = 0;; tile++) {
    shared.owned_ring.await_loaded(tile);
    const Work &work = shared.work[tile % 2];
    const attention_sequence &s = work.s;
    if (uniform(work.steps) == 0) return;
    RowTerms own_terms[2] = {};
    UNROLL for (int r = 0; r < 2 && !BY_KEY; r++) {
      int query = work.first + strip + 8 * r + lane_row();
      if (query < s.q.used)
        own_terms[r] = static_cast<RowTerms *>(p.row_terms)[attention_statistic_offset(&p, &s, work.head, query)];
    }

    float sums[D / 8][4] = {};
    each_step<BY_KEY, WALKED, true>(p, work, [&](int head, Step columns) {
      int first = columns.first;
      float scores[WALKED / 8][4], grads[WALKED / 8][4] = {};
      shared.early_ring.await_loaded(step);
      begin_products();
      multiply_rows(PASS == PASS_DV ? scores : grads, shared.owned[OWNED_TILES - 1], group * GROUP_ROWS,
                    shared.early[step % EARLY_STAGES]);
      shared.summed_ring.await_loaded(step);
      if (PASS != PASS_DV)
        begin_products(), multiply_rows(scores, shared.owned[0], group * GROUP_ROWS, shared.summed[step % 2]);
      bool at_edge = VISIBLE ? columns.hides : uniform(first < work.inner.first || first + WALKED > work.inner.end);
      await_products<OWNED_TILES - 1>();
      shared.early_ring.release(step); // at once, as it may be the only buffer
      await_products<0>();
      pin(scores);
      if (PASS != PASS_DV) pin(grads);

      Rows rows = strip_rows(work.first + strip, head);

      auto terms = [&](int block, int i) {
        return BY_KEY ? shared.terms[step % 2][8 * block + lane_column() + i % 2] : own_terms[i / 2];
      };
      differentiate<BY_KEY>(
          scores, grads, p, kept_bits<BY_KEY, WALKED / 8>(p, s, rows, first), s, rows, first, false, false, terms,
          [] {}, [] {});
      auto &factors = PASS == PASS_DV ? scores : grads;
      if (at_edge) hide_unreached<BY_KEY>(factors, p, s, rows, first, 0); // afterwards, as unused queries have no terms
      Fragments<WALKED> fragments;
      fragments.take(factors);
      begin_products();
      multiply_scores(sums, fragments, shared.summed[step % 2], true);
      await_products<0>();
      pin(sums);
      shared.summed_ring.release(step++);
    });
    shared.owned_ring.release(tile);

    const tide_sequence &own = BY_KEY ? s.k : s.q;
    UNROLL for (int r = 0; r < 2; r++) {
      int position = work.first + strip + 8 * r + lane_row();
      T *row = row_at<T>(PASS == PASS_DV ? p.dv : PASS == PASS_DK ? p.dk : p.dq, s, own.start + position, work.head);
      store_row(position < own.owned ? row : nullptr, PASS == PASS_DV ? p.value_size : p.head_size, sums, r,
                position < own.used ? float(PASS == PASS_DV ? p.dropout.scale : p.scale) : 0);
    }
  }
}

KERNEL(attention_backward, hopper_params, 3 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  divide_roles<2>(
      [&] { shared->owned_ring.start(WARPS), shared->summed_ring.start(WARPS), shared->early_ring.start(WARPS); },
      [&] { load(p, *shared); }, [&](int group) { compute(p.attention, *shared, group); });
}
