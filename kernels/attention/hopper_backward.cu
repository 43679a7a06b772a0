// Attention backward for sm_90a, for heads of up to 128.
//
// Tile    A block takes 128 keys at a time, and walks the queries of every head that shares them, QUERIES at a time.
// Warps   The last warpgroup draws tiles and issues the copies. Each of the other two owns 64 keys, and sums their dk
//         and dv in registers.
// Turns   The two take turns to leave their scores' gradients in shared memory. That keeps them apart, so that the
//         tensor cores have one's products while the other does its arithmetic.
// dq      Needs the gradients of all 128 keys. Warpgroup 1, whose turn comes second, multiplies its square of this
//         step's; warpgroup 0 that of the previous step's. Atomics add the squares to the f32 sums.
// Invariants
//   - A buffer of gradients is rewritten two steps later, in a turn that follows both of its readers'.
//   - Rows that are not used arrive as zeros, and their weights are 0.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/hopper.cuh"
#include "kernels/attention/hopper_terms.cuh"

constexpr int KEYS = HOPPER_BACKWARD_KEYS, WARPS = 8, STAGES = 2;
constexpr int PART = DROPOUT || PRESCALED ? 64 : QUERIES; // those need registers of their own

struct Shared {
  Panels<KEYS, D> k[2], v[2]; // dk and dv leave through these, while the next tile uses the others
  Panels<QUERIES, D> q[STAGES], grad[STAGES];
  Panels<KEYS, QUERIES> score_grads[2];
  TileTerms terms[STAGES];
  Ring<2> key_ring;
  Ring<STAGES> query_ring;
  Work drawn, work[2];
};
static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES);

TIDE_INLINE void load(const hopper_params &h, Shared &shared) {
  const attention_params &p = h.attention;
  unsigned tile = 0, step = 0;
  each_work<true, KEYS, QUERIES>(h, shared.drawn, [&](const Work &work) {
    Barrier &keys_loaded = shared.key_ring.await_free(tile);
    shared.work[tile % 2] = work;
    keys_loaded.arrive_expecting(2 * sizeof shared.k[0]);
    shared.k[tile % 2].fetch(h.k, source_of(p, work.s, true, work.first, work.head), keys_loaded);
    shared.v[tile++ % 2].fetch(h.v, source_of(p, work.s, true, work.first, work.head), keys_loaded);
    each_step<true, QUERIES>(p, work, [&](int head, Step columns) {
      Source queries = source_of(p, work.s, false, columns.first, head);
      Barrier &loaded = shared.query_ring.await_free(step);
      loaded.arrive_expecting(2 * sizeof shared.q[0] + sizeof(TileTerms));
      shared.q[step % STAGES].fetch(h.q, queries, loaded);
      shared.grad[step % STAGES].fetch(h.grad, queries, loaded);
      TileTerms *terms = static_cast<TileTerms *>(h.terms) + query_tile_index(h, work.s, head, columns.first);
      fetch_bytes(&shared.terms[step++ % STAGES], terms, sizeof *terms, loaded);
    });
  });
  Barrier &told = shared.key_ring.await_free(tile);
  shared.work[tile % 2].steps = 0;
  told.arrive();
}

TIDE_INLINE void add_dq(const hopper_params &h, int tile, const float (&sums)[PANEL / 8][4]) {
  UNROLL for (int block = 0; block < PANEL / 8; block++)
      atomic_add(&sums_of_warp(h, tile)->at[block][threadIdx.x % WARP].x, sums[block]);
}

// Makes the weights and the scores' gradients for PART of a step's queries, from `at` on.
TIDE_INLINE void score_part(const attention_params &p, Shared &shared, unsigned tile, unsigned step, int group,
                            int head, Step columns, int at, Fragments<QUERIES> &weights,
                            Fragments<QUERIES> &score_grads) {
  const Work &work = shared.work[tile % 2];
  const TileTerms &terms = shared.terms[step % STAGES];
  Rows rows = strip_rows(work.first + group * GROUP_ROWS + strip_in_group(), head);
  int first = columns.first;
  float scores[PART / 8][4], grads[PART / 8][4];
  if (at == 0) shared.query_ring.await_loaded(step);
  begin_products();
  multiply_rows(scores, shared.k[tile % 2], group * GROUP_ROWS, shared.q[step % STAGES], at);
  multiply_rows(grads, shared.v[tile % 2], group * GROUP_ROWS, shared.grad[step % STAGES], at);
  // Asked for now, as shared memory is slow to answer while products run.
  bool huge = uniform(terms.huge),
       at_edge = VISIBLE ? columns.hides : uniform(first + at < work.inner.first || first + at + PART > work.inner.end);
  uint64_t kept = kept_bits<true, PART / 8>(p, work.s, rows, first + at);
  await_products<1>(); // the exponentials need only the scores, and run while `grads` is still being made
  pin(scores);

  auto term = [&](const float *of_queries, int block, int i) {
    float four[4];
    load<f32>(four, of_queries, at + block / 2 * 16 + 2 * lane_column());
    return four[block % 2 * 2 + i % 2];
  };
  auto terms_of = [&](int block, int i) {
    return RowTerms{0, {term(terms.log2_sum, block, i)}, term(terms.mean, block, i), term(terms.lse_grad, block, i)};
  };
  auto subtract_huge = [&] {
    if (!huge) return;
    UNROLL for (int i = 0; i < PART / 2; i++) scores[i / 4][i % 4] -= term(terms.row_max, i / 4, i % 4);
  };
  auto await_grads = [&] { pin(scores), await_products<0>(), pin(grads); };
  differentiate<true>(scores, grads, p, kept, work.s, rows, first + at, at_edge, BIAS_WIDTH > 0 && p.bias_grad.data,
                      terms_of, subtract_huge, await_grads);
  weights.take(scores, at), score_grads.take(grads, at);
}

TIDE_INLINE void compute(const hopper_params &h, Shared &shared, int group) {
  const attention_params &p = h.attention;
  int strip = group * GROUP_ROWS + strip_in_group();
  unsigned step = 0;
  for (unsigned tile = 0;; tile++) {
    shared.key_ring.await_loaded(tile);
    const Work &work = shared.work[tile % 2];
    const attention_sequence &s = work.s;
    if (uniform(work.steps) == 0) break;
    float dk[D / 8][4] = {}, dv[D / 8][4] = {}, dq[PANEL / 8][4];
    auto start_dq = [&](unsigned of_step) {
      multiply_columns(dq, shared.score_grads[of_step % 2], square_row(group), shared.k[tile % 2],
                       square_column(group));
    };
    int previous = -1; // the last step's tile of dq
    each_step<true, QUERIES, true>(p, work, [&](int head, Step columns) {
      Fragments<QUERIES> weights, score_grads;
      UNROLL for (int at = 0; at < QUERIES; at += PART)
          score_part(p, shared, tile, step, group, head, columns, at, weights, score_grads);
      int current = uniform(query_tile_index(h, s, head, columns.first));
      begin_products();
      multiply_scores(dv, weights, shared.grad[step % STAGES], true);
      if (group == 1 || previous >= 0) await_turn(group);
      shared.score_grads[step % 2].put_strip<QUERIES>(strip, [&](int i, int j) { return score_grads.at[i][j]; });
      pass_turn_to(1 - group);

      if (group == 1) asm volatile("bar.sync 3, 128;" ::: "memory"); // its dq reads what all its warps have just put

      begin_products();
      start_dq(step - 1 + group); // in a tile's first step, warpgroup 0 has none yet and drops the result
      multiply_scores(dk, score_grads, shared.q[step % STAGES], true);
      if (previous < 0 && tile > 0) await_stores(), shared.key_ring.release(tile - 1);
      await_products<1>(); // dq was started first, so that its atomics run beside the product for dk
      pin(dq);
      if (group == 1 || previous >= 0) add_dq(h, group == 1 ? current : previous, dq);
      await_products<0>();
      pin(dk), pin(dv);
      shared.query_ring.release(step++);
      previous = current;
    });
    if (group == 0) {
      await_turn(0);
      begin_products();
      start_dq(step - 1);
      await_products<0>();
      pin(dq);
      add_dq(h, previous, dq);
    }

    Source target = target_of(p, s, true, work.first + strip, work.head);
    int rows_used = s.k.used - work.first - strip - lane_row();
    auto send = [&](Panels<KEYS, D> &through, const float(&sums)[D / 8][4], float factor, const tile_map &map) {
      through.send_strip(strip, sums, {rows_used > 0 ? factor : 0, rows_used > 8 ? factor : 0}, map, target);
    };
    send(shared.v[tile % 2], dv, p.dropout.scale, h.dv);
    asm volatile("bar.sync 4, 256;" ::: "memory"); // both have made their last dq, so the keys are free
    send(shared.k[tile % 2], dk, p.scale, h.dk);
  }
  await_stores<true>();
}

KERNEL(attention_backward, hopper_params, 3 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  divide_roles<2>([&] { shared->key_ring.start(WARPS), shared->query_ring.start(WARPS); }, [&] { load(p, *shared); },
                  [&](int group) { compute(p, *shared, group); });
}
