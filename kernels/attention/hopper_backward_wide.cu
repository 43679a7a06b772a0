// Attention backward for sm_90a, for heads so wide that dk and dv need a warpgroup each.
//
// Tile    A block takes 64 keys at a time, and walks the queries of the heads that share them: see hopper_by_key.cuh.
// Warps   Warpgroup 0 makes the scores, does all the arithmetic, and sums dv. Warpgroup 1 makes the weights' gradients
//         for it, and sums dk from the scores' gradients that it gets back. Warpgroup 3 loads.
// dq      Its atomics are what bounds the kernel, so two warpgroups keep them flowing: number 2, and number 1 while it
//         waits for the next step's gradients.
// Invariant
//   The weights' gradients are rewritten only after the scores' gradients that were made from them have come.
#include "kernels/attention/hopper_by_key.cuh"

static_assert(KEYS == GROUP_ROWS && PART == QUERIES);
constexpr int WARPS = 4, SPARE_SQUARES = SQUARES / 2; // of a warpgroup; those that warpgroup 1 makes

struct Shared {
  Tiles tiles;
  StripSums<QUERIES> weight_grads[WARPS];
  Books books;
  Ring<2> score_ring;
  Barrier weight_grads_made;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE void sum_dv(const backward_params &h, Shared &shared) {
  Tiles &tiles = shared.tiles;
  Books &books = shared.books;
  int strip = strip_in_group();
  unsigned step = 0;
  each_tile(books, [&](unsigned tile, int steps) {
    float dv[DV / 8][4] = {};
#pragma unroll 1
    do {
      books.query_ring.await_loaded(step);
      Part part(h.attention, books, tile, step, strip, 0);
      part.seed_scores();
      begin_products();
      multiply_across<D>(part.scores, tiles.k[tile % K_STAGES], 0, tiles.q[step % 2], 0, SEEDS_SCORES);
      Fragments<PART> weights, score_grads;
      part.weigh(dropout_key(h.attention), weights, score_grads, await_products<0>, [&] {
        shared.weight_grads_made.await(step % 2);
        UNROLL for (int block = 0; block < PART / 8; block++) shared.weight_grads[strip / 16].get(block,
                                                                                                  part.grads[block]);
      });
      Barrier &put = shared.score_ring.await_free(step);
      put_score_grads(tiles, step, strip, 0, score_grads);
      publish_shared(), put.arrive_as_warp();
      begin_products();
      add_weighted(dv, weights, tiles.grad[step % 2], 0, [](int) {});
      if (steps == 1) books.k_ring.release(tile);
      await_products<0>();
      pin(dv);
      books.query_ring.release(step++);
    } while (--steps > 0);
    store_sums<false>(h, books, tile, strip, dv);
  });
}

TIDE_INLINE void sum_dk(const backward_params &h, Shared &shared) {
  Tiles &tiles = shared.tiles;
  Books &books = shared.books;
  int strip = strip_in_group();
  unsigned step = 0;
  each_tile(books, [&](unsigned tile, int steps) {
    auto end_last_step = [&] {
      make_dq<1>(h, tiles, books, tile, step - 1, 0, SPARE_SQUARES);
      shared.score_ring.release(step - 1);
    };
    float dk[D / 8][4] = {};
    int done = 0;
    books.v_ring.await_loaded(tile);
#pragma unroll 1
    do {
      books.query_ring.await_loaded(step);
      Part part(h.attention, books, tile, step, strip, 0);
      part.seed_grads();
      begin_products();
      multiply_across<DV>(part.grads, tiles.v[tile % V_STAGES], 0, tiles.grad[step % 2], 0, SEEDS_GRADS);
      await_products<0>();
      pin(part.grads);
      UNROLL for (int block = 0; block < PART / 8; block++) shared.weight_grads[strip / 16].put(block,
                                                                                                part.grads[block]);
      shared.weight_grads_made.arrive_as_warp();
      if (done == steps - 1) books.v_ring.release(tile);
      if (done > 0) end_last_step();

      shared.score_ring.await_loaded(step);
      begin_products();
      UNROLL for (int at = 0; at < QUERIES; at += 16) add_product<Operands::ROWS_BY_COLUMNS>(
          dk, tiles.q[step % 2], at, moved_to<KEYS>(describe(tiles.score_grads[step % 2]), 0, at));
      commit_products();
      await_products<0>();
      pin(dk);
      books.query_ring.release(step++);
    } while (++done < steps);
    end_last_step();
    books.k_ring.release(tile);
    store_sums<true>(h, books, tile, strip, dk);
  });
}

TIDE_INLINE void sum_dq(const backward_params &h, Shared &shared) {
  unsigned step = 0;
  each_tile(shared.books, [&](unsigned tile, int steps) {
#pragma unroll 1
    for (; steps > 0; steps--) {
      shared.score_ring.await_loaded(step);
      make_dq<1>(h, shared.tiles, shared.books, tile, step, SPARE_SQUARES, SQUARES);
      shared.score_ring.release(step++);
    }
    shared.books.k_ring.release(tile);
  });
}

KERNEL(attention_backward, backward_params, 4 * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->books.start(3 * WARPS, WARPS), shared->score_ring.start(2 * WARPS, WARPS);
    shared->weight_grads_made.start(WARPS), publish_shared();
  }
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group == 0) {
    keep_registers<224, 4>(), sum_dv(p, *shared);
  } else if (group == 1) {
    keep_registers<192, 4>(), sum_dk(p, *shared);
  } else if (group == 2) {
    keep_registers<64, 4>(), sum_dq(p, *shared);
  } else {
    keep_registers<32, 4>();
    if (threadIdx.x % WARPGROUP == 0) load_all(p, shared->tiles, shared->books);
  }
}
