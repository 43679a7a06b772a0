// Attention forward through mma.sync: out = softmax(scores) v, and each row's statistics.
//
// Tile    A block owns WARPS * STRIPS * 16 rows and walks the keys KEYS at a time. A row is a query of one head or,
//         with GROUP above 1, of each of the heads that share keys in turn.
// Copies  The values arrive while the scores are made, and the next keys while the values are summed.
// Splits  With SPLIT, a block takes one part of the keys and writes f32 results, which attention_combine merges.
// Invariants
//   - Rows that are not used are never read: their tiles hold zeros, because 0 * NaN is NaN.
//   - A query that sees no key yields 0.
#include "kernels/attention/mma.cuh"

constexpr int WARP_ROWS = 16 * STRIPS, ROWS = WARPS * WARP_ROWS;

struct Shared {
  SharedTile<ROWS, D> q;
  SharedTile<KEYS, D> k;
  SharedTile<KEYS, DV> v;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Waits for the tile that is on its way, and starts to refill the other. A warp that is alone, as in decoding, needs no
// barrier to know that the other is free, so it starts first and never leaves memory idle.
template <class Refill> TIDE_INLINE void await_and_refill(Refill refill) {
  if (WARPS > 1) return await_copies(), refill();
  __syncwarp();
  asm volatile("cp.async.commit_group;" ::: "memory");
  refill();
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
  __syncwarp();
}

KERNEL(attention_forward, attention_params, WARPS *WARP, RESIDENT) {
  extern __shared__ Shared shared[];
  int splits = SPLIT ? p.splits : 1, part = blockIdx.x % splits;
  Work work = find_work(p, blockIdx.x / splits, gridDim.x / splits, p.heads / GROUP);
  const auto &[s, first, head, reach, inner] = plan_block(p, false, work, ROWS, KEYS, GROUP);
  if (first >= s.q.owned * GROUP) return;
  int kv_head = uniform(head / (p.heads / p.kv_heads)), warp_row = uniform(threadIdx.x / WARP * WARP_ROWS);

  int start = reach.first / KEYS * KEYS,
      share = (max(reach.end - start, 0) + splits * KEYS - 1) / (splits * KEYS) * KEYS;
  start += part * share;
  int end = uniform(min(reach.end, start + share));

  auto rows_of = [&](int m) {
    Rows rows = strip_rows(first + warp_row + 16 * m, head);
    UNROLL for (int r = 0; r < 2; r++) rows.head[r] += rows.position[r] % GROUP, rows.position[r] /= GROUP;
    return rows;
  };
  auto fetch_keys = [&](auto &tile, const attention_rows &x, int size, int column) {
    int key = step_at<KEYS>(p, work, column).first;
    if constexpr (PAGE == 0)
      tile.fetch(row_at<T>(x, s, s.k.start + key, kv_head), x.row, s.k.used - key, size);
    else
      tile.fetch_from(s.k.used - key, size, [&, index = s.index, last = s.k.used - 1](int row) {
        return static_cast<const T *>(x.data) +
               attention_paged_offset(&p, &x, index, min(key + row, last), kv_head, PAGE);
      });
  };
  if (start < end) {
    shared->q.fetch_from(s.q.used * GROUP - first, p.head_size, [&](int row) {
      return row_at<T>(p.q, s, s.q.start + (first + row) / GROUP, head + (first + row) % GROUP);
    });
    fetch_keys(shared->k, p.k, p.head_size, start);
  }

  tide_key dropout_key = DROPOUT ? *p.dropout.key : tide_key{};
  Softmax softmax[STRIPS];
  float out[STRIPS][DV / 8][4] = {};
  for (int key = start; key < end; key += KEYS) {
    // k and v have one buffer each, which leaves room for more blocks: each is refilled while the other is multiplied.
    Step step = step_at<KEYS>(p, work, key);
    await_and_refill([&] { fetch_keys(shared->v, p.v, p.value_size, key); });
    float scores[STRIPS][KEYS / 8][4] = {};
    multiply_rows(scores, shared->q, warp_row, shared->k, 0);
    await_and_refill([&] {
      if (key + KEYS < end) fetch_keys(shared->k, p.k, p.head_size, key + KEYS);
    });

    UNROLL for (int m = 0; m < STRIPS; m++) {
      float rescale[2];
      // Testing each score's place is costly, and only steps on the edge of what the tile sees need it.
      bool at_edge = VISIBLE ? step.hides : key < inner.first || key + KEYS > inner.end;
      if (softmax_step(scores[m], softmax[m], rescale, p, dropout_key, s, rows_of(m), step.first, at_edge))
        scale_rows(out[m], rescale);
    }
    multiply_scores(out, scores, shared->v, 0, 0);
  }

  using Out = Choose<SPLIT, f32, T>;
  i64 earlier = part * statistics_per_part(p);
  UNROLL for (int m = 0; m < STRIPS; m++) {
    float factor[2];
    Rows rows = rows_of(m);
    softmax[m].finish(p, s, rows, earlier, factor);
    UNROLL for (int r = 0; r < 2; r++) {
      Out *row = row_at<Out>(p.out, s, s.q.start + rows.position[r], rows.head[r]) + earlier * p.value_size;
      store_row(rows.position[r] < s.q.owned ? row : nullptr, p.value_size, out[m], r, factor[r]);
    }
  }
}
