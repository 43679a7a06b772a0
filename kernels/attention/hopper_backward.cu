// Attention backward for sm_90a, for heads whose dk and dv fit one warpgroup's registers together.
//
// Tile    A block takes 128 keys at a time, and walks the queries of the heads that share them: see hopper_by_key.cuh.
// Warps   The last warpgroup loads. Each of the other two owns 64 keys, and sums their dk and dv in registers.
// Turns   The two take turns at their arithmetic, so that the tensor cores have one's products meanwhile.
// dq      Needs the scores' gradients of all 128 keys, which meet in shared memory, so it is made a step late. If
//         STAGED, each warpgroup makes one square ahead of its dv and dk, and the copy engine adds that to the f32
//         sums. Otherwise the squares follow the step, and a tile ends with those of its last.
// Invariant
//   A warpgroup tells the other of a step's gradients only when it has read the last step's. So that one barrier also
//   frees their buffer.
#include "kernels/attention/hopper_by_key.cuh"

constexpr int WARPS = 8;
constexpr bool TURNS = !PRESCALED; // changing the scores is so much arithmetic that the two gain from doing it at once
constexpr bool EARLY = !PRESCALED && !DROPOUT && PART <= 64; // a part's terms are read while the last one's dk is made

struct Shared {
  Tiles tiles;
  float4 staging[STAGED ? WARPS * sizeof(StripSums<PANEL>) / sizeof(float4) : 1];
  Books books;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// These are named barriers, which unlike the rings' do not wait for shared memory.
TIDE_INLINE void tell_of_score_grads(unsigned step, int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(3 + step % 2 * 2 + 1 - group) : "memory");
}
TIDE_INLINE void await_score_grads(unsigned step, int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(3 + step % 2 * 2 + group) : "memory");
}

TIDE_INLINE void add_staged(float4 *to, const void *from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
  commit_stores();
}

TIDE_INLINE void compute(const backward_params &h, Shared &shared, int group) {
  Tiles &tiles = shared.tiles;
  Books &books = shared.books;
  unsigned warp = uniform(threadIdx.x / WARP), step = 0;
  int strip = 16 * warp;
  StripSums<PANEL> *staging = reinterpret_cast<StripSums<PANEL> *>(shared.staging);
  if (TURNS && group == 1) pass_turn_to(0);
  if (STAGED) tell_of_score_grads(step - 1, group); // the first step waits as the others do
  unsigned drawn = each_tile(books, [&](unsigned tile, int steps) {
    float dk[D / 8][4] = {}, dv[DV / 8][4] = {};
    int done = 0;
    books.v_ring.await_loaded(tile);
#pragma unroll 1
    do {
      books.query_ring.await_loaded(step);
      UNROLL for (int at = 0; at < QUERIES; at += PART) {
        bool ends = at + PART == QUERIES;
        Part part(h.attention, books, tile, step, strip, at);
        int dq_tile = uniform(books.note(step - 1).tile);
        part.seed_scores();
        if (EARLY) await_products<0>();
        if (EARLY && at == 0 && done > 0) books.query_ring.release(step - 1);
        part.seed_grads();
        begin_products();
        multiply_across<D>(part.scores, tiles.k[tile % K_STAGES], group * GROUP_ROWS, tiles.q[step % 2], at,
                           SEEDS_SCORES);
        multiply_across<DV>(part.grads, tiles.v[tile % V_STAGES], group * GROUP_ROWS, tiles.grad[step % 2], at,
                            SEEDS_GRADS);
        Fragments<PART> weights, score_grads;
        part.weigh(
            dropout_key(h.attention), weights, score_grads,
            [&] {
              await_products<1>();
              if (TURNS) await_turn(group);
            },
            await_products<0>);
        if (TURNS) pass_turn_to(1 - group);
        if (ends && done == steps - 1) books.v_ring.release(tile);
        if (SQUARES > 0 && at == 0 && (STAGED || done > 0)) await_score_grads(step - 1, group);

        // The very first step has no dq to make, and drops the result.
        unsigned last_tile = tile - (done == 0 && step > 0);
        float dq[PANEL / 8][4];
        bool stages = STAGED && ends;
        begin_products();
        if (stages) start_dq(dq, tiles, last_tile, step - 1, group);
        if (SQUARES > 0) put_score_grads(tiles, step, strip, at, score_grads);
        add_weighted(dv, weights, tiles.grad[step % 2], at, [](int) {});
        if (stages) await_stores(), __syncwarp(), await_products<1>(), pin(dq);
        // The stores go between the products, as a warp can start only a few of those ahead.
        add_weighted(dk, score_grads, tiles.q[step % 2], at, [&](int i) {
          UNROLL for (int block = 2 * i; stages && block < min(2 * i + 2, PANEL / 8); block++) staging[warp].put(
              block, dq[block]);
        });
        if (stages) {
          publish_shared(), tell_of_score_grads(step, group), __syncwarp();
          if (step > 0 && threadIdx.x % WARP == 0)
            add_staged(dq_sums_of(h, dq_tile, square_row(group) + strip % GROUP_ROWS).at[square_column(group) / 8],
                       &staging[warp], square_width(group) * 16 * sizeof(float));
          if (last_tile != tile) books.k_ring.release(last_tile);
        }
        await_products<EARLY>();
        if (!EARLY) pin(dk), pin(dv);
      }
      if (!EARLY) books.query_ring.release(step);
      if (!STAGED && SQUARES > 0) {
        publish_shared();
        if (done > 0) make_dq<2>(h, tiles, books, tile, step - 1, (group + step) % 2, SQUARES);
        tell_of_score_grads(step, group);
      }
      step++;
    } while (++done < steps);
    if (EARLY) await_products<0>(), pin(dk), pin(dv), books.query_ring.release(step - 1);
    if (SQUARES == 0) books.k_ring.release(tile);
    store_sums<false>(h, books, tile, strip, dv);
    if (!STAGED && SQUARES > 0) {
      await_score_grads(step - 1, group);
      make_dq<2>(h, tiles, books, tile, step - 1, group, SQUARES);
      books.k_ring.release(tile);
    }
    store_sums<true>(h, books, tile, strip, dk);
  });
  if (STAGED) {
    await_score_grads(step - 1, group);
    if (step > 0) make_dq<2>(h, tiles, books, drawn - 1, step - 1, group, SQUARES);
    await_stores<true>();
  }
  if (TURNS && group == 0) await_turn(0);
}

KERNEL(attention_backward, backward_params, 3 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) shared->books.start(WARPS, WARPS), publish_shared();
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group == 2) {
    keep_registers<40, 3>();
    if (threadIdx.x % WARPGROUP == 0) load_all(p, shared->tiles, shared->books);
  } else {
    keep_registers<232, 3>();
    compute(p, *shared, group);
  }
}
