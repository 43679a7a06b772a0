// Attention backward for sm_90a, for heads of up to 128.
//
// Tile    A block takes 128 keys at a time, and walks the queries of every head that shares them, QUERIES at a time.
// Warps   The last warpgroup draws tiles and issues the copies. Each of the other two owns 64 keys, and sums their dk
//         and dv in registers.
// Turns   The two take turns at the arithmetic between the products, so that the tensor cores always have the other's
//         work. Each ends its turn by leaving its scores' gradients in shared memory.
// dq      Needs the gradients of all 128 keys. Warpgroup 1, whose turn comes second, multiplies its square of this
//         step's; warpgroup 0 that of the previous step's. The copy engine adds the squares to the f32 sums.
// Invariants
//   - A buffer of gradients is rewritten two steps later, in a turn that follows both of its readers'.
//   - Rows that are not used arrive as zeros, and their weights are 0.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/hopper_terms.cuh"
#include "kernels/attention/wgmma.cuh"

constexpr int KEYS = HOPPER_BACKWARD_KEYS, WARPS = 8;

struct Shared {
  Panels<KEYS, D> k, v;
  Panels<QUERIES, D> q[STAGES], grad[STAGES];
  Panels<KEYS, QUERIES> score_grads[2];
#if !DIRECT
  WarpSums dq[WARPS];
#endif
  TileTerms terms[STAGES];
  Ring<1> key_ring;
  Ring<STAGES> query_ring;
  Work drawn;
  Work work[2]; // arrives with the keys, and is still needed after they are released
};

TIDE_SHARED void load(const hopper_params &h, Shared &shared) {
  const attention_params &p = h.attention;
  unsigned tile = 0, step = 0;
  each_work<true, KEYS, QUERIES>(h, shared.drawn, [&](const Work &work) {
    int group = p.heads / p.kv_heads;
#pragma unroll 1
    for (int i = 0; i < group * work.steps; i++, step++) {
      int head = work.head * group + i / work.steps, first = work.start + i % work.steps * QUERIES;
      Source queries = source_of(p, work.s, false, first, head);
      Barrier &loaded = shared.query_ring.await_free(step);
      loaded.arrive_expecting(2 * sizeof shared.q[0] + sizeof(TileTerms));
      shared.q[step % STAGES].fetch(h.q, queries, loaded);
      shared.grad[step % STAGES].fetch(h.grad, queries, loaded);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(&shared.terms[step % STAGES])),
                   "l"(static_cast<TileTerms *>(h.terms) + query_tile_index(h, work.s, head, first)), "n"(sizeof(TileTerms)), "r"(shared_address(&loaded))
                   : "memory");
      if (i > 0) continue;
      Barrier &keys_loaded = shared.key_ring.await_free(tile); // after the first queries, which need not wait as long
      shared.work[tile++ % 2] = work;
      keys_loaded.arrive_expecting(2 * sizeof shared.k);
      shared.k.fetch(h.k, source_of(p, work.s, true, work.first, work.head), keys_loaded);
      shared.v.fetch(h.v, source_of(p, work.s, true, work.first, work.head), keys_loaded);
    }
  });
  Barrier &told = shared.key_ring.await_free(tile);
  shared.work[tile % 2].steps = 0;
  told.arrive();
}

TIDE_SHARED void share(Panels<KEYS, QUERIES> &tile, const Fragments<QUERIES> &fragments, int strip) {
  int lane = threadIdx.x % WARP;
  uint32_t row = shared_address(tile.bytes[0][strip + lane % 16]) + ((lane / 16 ^ lane % 8) << 4);
  UNROLL for (int i = 0; i < QUERIES / 16; i++) {
    const uint32_t *x = fragments.at[i];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"((row ^ i % 4 << 5) + i / 4 * uint32_t(sizeof tile.bytes[0])),
                 "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
  }
  publish_shared();
}

TIDE_SHARED void add_dq(WarpSums *to, Shared &shared, const float (&sums)[PANEL / 8][4]) {
  int lane = threadIdx.x % WARP;
#if DIRECT
  UNROLL for (int block = 0; block < PANEL / 8; block++) atomic_add(&to->at[block][lane].x, sums[block]);
#else
  WarpSums &staged = shared.dq[threadIdx.x / WARP];
  if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
  UNROLL for (int block = 0; block < PANEL / 8; block++) store<f32>(&staged.at[block][lane], 0, sums[block]);
  publish_shared();
  __syncwarp();
  if (lane == 0)
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to), "r"(shared_address(&staged)), "n"(sizeof staged)
                 : "memory");
#endif
}

TIDE_SHARED void compute(const hopper_params &h, Shared &shared, int group) {
  const attention_params &p = h.attention;
  int strip = group * GROUP_ROWS + strip_in_group();
  unsigned step = 0;
  for (unsigned tile = 0;; tile++) {
    shared.key_ring.await_loaded(tile);
    const Work &work = shared.work[tile % 2];
    const attention_sequence &s = work.s;
    if (work.steps == 0) break;
    attention_range inner = common_reach(p, s, true, work.first + strip, work.first + strip + 15);
    float dk[D / 8][4] = {}, dv[D / 8][4] = {}, dq[PANEL / 8][4];
    auto start_dq = [&](unsigned of_step) {
      multiply_columns(dq, shared.score_grads[of_step % 2], square_row(group), shared.k, square_column(group));
    };
    WarpSums *previous = nullptr;
    int heads = p.heads / p.kv_heads;
    for (int head = work.head * heads, first = work.start; heads > 0; step++) {
      float scores[QUERIES / 8][4], grads[QUERIES / 8][4];
      shared.query_ring.await_loaded(step);
      begin_products();
      multiply_rows(scores, shared.k, group * GROUP_ROWS, shared.q[step % STAGES]);
      multiply_rows(grads, shared.v, group * GROUP_ROWS, shared.grad[step % STAGES]);
      if (EARLY && (group == 1 || previous)) await_turn(group);
      await_products<0>();
      pin(scores), pin(grads);

      const TileTerms &terms = shared.terms[step % STAGES];
      Rows rows = strip_rows(work.first + strip, head);
      auto terms_of = [&](int block, int i) {
        float pair[4];
        load<f32>(pair, &terms.pairs[4 * block + threadIdx.x % 4], 0);
        return RowTerms{0, pair[i % 2], pair[2 + i % 2]};
      };
      auto subtract_huge = [&] {
        if (!terms.huge) return;
        each_score<true, QUERIES / 8>(s, rows, first, [&](int block, int i, int, int query, int) {
          float most = static_cast<const float2 *>(p.statistics)[attention_statistic_offset(&p, &s, head, query)].x;
          scores[block][i] -= most == -INFINITY ? 0 : most;
        });
      };
      differentiate<true>(scores, grads, p, DROPOUT ? *p.dropout.key : tide_key{}, s, rows, first,
                          first < inner.first || first + QUERIES > inner.end, false, terms_of, subtract_huge);
      Fragments<QUERIES> weights, score_grads;
      weights.take(scores), score_grads.take(grads);
      begin_products();
      multiply_scores(dv, weights, shared.grad[step % STAGES], true);
      if (!EARLY && (group == 1 || previous)) await_turn(group);
      share(shared.score_grads[step % 2], score_grads, strip);
      pass_turn_to(1 - group);
      if (group == 1) asm volatile("bar.sync 3, 128;" ::: "memory");

      begin_products();
      start_dq(step - 1 + group); // in a tile's first step, warpgroup 0 has none yet and drops the result
      multiply_scores(dk, score_grads, shared.q[step % STAGES], true);
      WarpSums *current = sums_of_warp(h, query_tile_index(h, s, head, first));
      await_products<1>();
      pin(dq);
      if (group == 1 || previous) add_dq(group == 1 ? current : previous, shared, dq);
      await_products<0>();
      pin(dk), pin(dv);
      shared.query_ring.release(step);
      previous = current, first += QUERIES;
      if (first == work.start + work.steps * QUERIES) first = work.start, head++, heads--;
    }
    if (group == 0) {
      await_turn(0);
      begin_products();
      start_dq(step - 1);
      await_products<0>();
      pin(dq);
    }
    shared.key_ring.release(tile);
    if (group == 0) add_dq(previous, shared, dq);

    UNROLL for (int r = 0; r < 2; r++) {
      int key = work.first + strip + 8 * r + lane_row();
      bool owned = key < s.k.owned, used = key < s.k.used;
      store_row(owned ? row_at<T>(p.dk, s, s.k.start + key, work.head) : nullptr, p.head_size, dk, r, used ? float(p.scale) : 0);
      store_row(owned ? row_at<T>(p.dv, s, s.k.start + key, work.head) : nullptr, p.value_size, dv, r, used ? float(p.dropout.scale) : 0);
    }
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

KERNEL(attention_backward, hopper_params, 3 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->key_ring.start(WARPS), shared->query_ring.start(WARPS);
    publish_shared();
  }
  __syncthreads();
  int group = warpgroup_index();
  if (group == 2) {
    give_up_registers<40>();
    if (threadIdx.x % WARPGROUP == 0) load(p, *shared);
  } else {
    claim_registers<232>();
    compute(p, *shared, group);
  }
}
