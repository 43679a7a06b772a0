// Attention's dq for sm_90a, in a pass of its own in which no sum depends on timing.
//
// Tile    A block owns 128 queries of one head, and walks their keys 64 at a time.
// Warps   The last warpgroup issues the copies. Each of the other two sums 64 rows in registers.
// Walked  A step's keys are needed to its end, and have two buffers. Its values are released after the first product,
//         so for wide heads one buffer does.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/hopper_products.cuh"
#include "kernels/attention/hopper_terms.cuh"

constexpr int OWNED = DQ_PASS_QUERIES, WALKED = DQ_PASS_KEYS, WARPS = 8, V_STAGES = D > 192 || DV > 192 ? 1 : 2;

struct Shared {
  Padded<OWNED, D> q;
  Padded<OWNED, DV> grad;
  Padded<WALKED, D> k[2];
  Padded<WALKED, DV> v[V_STAGES];
  Ring<2> k_ring;
  Ring<V_STAGES> v_ring;
  Barrier own_loaded;
  backward_work work;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE void load(const backward_params &h, Shared &shared, int head) {
  const attention_params &p = h.attention;
  const backward_work &work = shared.work;
  Source queries = source_of(p, work.s, false, work.first, head);
  shared.own_loaded.arrive_expecting(sizeof shared.q + sizeof shared.grad);
  shared.q.fetch(h.q, queries, shared.own_loaded), shared.grad.fetch(h.grad, queries, shared.own_loaded);
#pragma unroll 1
  for (int step = 0; step < work.steps; step++) {
    Source keys = source_of(p, work.s, true, step_at(p, work, step, WALKED).first, work.kv_head);
    fetch_when_free(shared.v_ring, shared.v, step, h.v, keys),
        fetch_when_free(shared.k_ring, shared.k, step, h.k, keys);
  }
}

TIDE_INLINE void compute(const backward_params &h, Shared &shared, int head, int group) {
  const attention_params &p = h.attention;
  const backward_work &work = shared.work;
  const attention_sequence &s = work.s;
  int strip = work.first + group * GROUP_ROWS + strip_in_group(), steps = uniform(work.steps), step = 0;
  Rows rows = strip_rows(strip, head);
  RowTerms terms[2];
  UNROLL for (int r = 0; r < 2; r++) {
    const TileTerms &tile = terms_of_tile(h, query_tile_index(h, s, head, strip));
    terms[r] = rows.position[r] < s.q.used ? tile.of_row(rows.position[r] % QUERIES) : RowTerms{0, {INFINITY}};
  }

  float dq[D / 8][4] = {};
  shared.own_loaded.await(0);
  do {
    float scores[WALKED / 8][4], grads[WALKED / 8][4];
    shared.v_ring.await_loaded(step);
    begin_products();
    multiply_across<DV>(grads, shared.grad, group * GROUP_ROWS, shared.v[step % V_STAGES], 0);
    shared.k_ring.await_loaded(step);
    begin_products();
    multiply_across<D>(scores, shared.q, group * GROUP_ROWS, shared.k[step % 2], 0);
    Step columns = step_at(p, work, step, WALKED);
    bool at_edge = uniform(columns.hides);
    uint64_t kept = kept_bits<false, WALKED / 8>(p, dropout_key(p), s, rows, columns.first);
    await_products<1>();
    shared.v_ring.release(step); // at once, as it may be the only buffer
    await_products<0>();
    pin(scores), pin(grads);
    differentiate<false>(
        scores, grads, p, kept, s, rows, columns.first, at_edge, false, [&](int, int i) { return terms[i / 2]; }, [] {},
        [] {});
    Fragments<WALKED> score_grads;
    score_grads.take(grads);
    begin_products();
    add_weighted(dq, score_grads, shared.k[step % 2], 0, [](int) {});
    await_products<0>();
    pin(dq);
    shared.k_ring.release(step);
  } while (++step < steps);
  store_strip(p.dq, s, s.q, strip, head, 0, p.head_size, dq, p.scale_f32);
}

KERNEL(attention_dq, backward_params, 3 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  unsigned heads = p.attention.heads, head = blockIdx.x % heads;
  if (threadIdx.x == 0) {
    shared->work = find_work(p.attention, false, blockIdx.x / heads, head, OWNED, WALKED);
    shared->k_ring.start(WARPS), shared->v_ring.start(WARPS), shared->own_loaded.start(1);
    publish_shared();
  }
  __syncthreads();
  if (shared->work.steps == 0) return;
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group == 2) {
    keep_registers<40, 3>();
    if (threadIdx.x % WARPGROUP == 0) load(p, *shared, head);
  } else {
    keep_registers<232, 3>();
    compute(p, *shared, head, group);
  }
}
