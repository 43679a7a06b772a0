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

TIDE_INLINE i64 statistics_per_part(const attention_params &p) {
  return i64(PACKED ? 1 : int(p.queries.count)) * p.heads * p.queries.rows;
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
    tile.fetch(row_at<T>(x, s, s.k.start + key, kv_head), x.row, s.k.used - key, size);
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

#if SPLIT
// A block merges one query's parts, whose outputs are in `grad` and statistics in `row_terms`. Decoding waits for this,
// so the warps share out the parts, and each asks for its outputs before it knows their weights.
KERNEL(attention_combine, attention_params, ATTENTION_COMBINE_WARPS *WARP) {
  constexpr int AT_ONCE = ATTENTION_PARTS_AT_ONCE, TURNS = (DV + 4 * WARP - 1) / (4 * WARP);
  __shared__ float4 sums[ATTENTION_COMBINE_WARPS][TURNS * WARP];
  unsigned token = blockIdx.x / p.heads, head = blockIdx.x % p.heads, batch = token / p.queries.rows;
  int query = token - batch * p.queries.rows, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int warps = blockDim.x / WARP;
  i64 count = statistics_per_part(p), row = (i64(batch) * p.heads + head) * p.queries.rows + query;
  const float2 *parts = static_cast<const float2 *>(p.row_terms) + row;

  Vector<f32, 4> values[AT_ONCE][TURNS];
  float2 own; // lane i has the statistics of values[i]
  auto fetch_parts = [&](int first) {
    own = lane < AT_ONCE && first + lane < p.splits ? parts[(first + lane) * count] : float2{};
    UNROLL for (int i = 0; i < AT_ONCE * TURNS; i++) {
      int part = first + i / TURNS, column = 4 * (i % TURNS * WARP + lane);
      bool real = part < p.splits && column < p.value_size;
      values[i / TURNS][i % TURNS] =
          real ? fetch<f32, 4>(p.grad.data, (part * count + blockIdx.x) * p.value_size + column) : Vector<f32, 4>{};
    }
  };
  fetch_parts(warp * AT_ONCE);

  float row_max = -INFINITY, sum = 0;
#pragma unroll 4
  for (int part = lane; part < p.splits; part += WARP) row_max = fmaxf(row_max, parts[part * count].x);
  row_max = team_max<WARP>(row_max);
  auto weight = [&](float2 part) {
    return part.y == 0 ? 0 : part.y * fast_exp2((part.x - row_max) * score_to_log2(p));
  };
  for (int part = lane; part < p.splits; part += WARP) sum += weight(parts[part * count]);
  sum = team_sum<WARP>(sum);

  float out[TURNS][4] = {};
  for (int first = warp * AT_ONCE;;) {
    float own_share = sum == 0 ? 0 : weight(own) / sum;
    UNROLL for (int i = 0; i < AT_ONCE * TURNS; i++) {
      float four[4], share = __shfl_sync(ALL_LANES, own_share, i / TURNS);
      widen(four, values[i / TURNS][i % TURNS]);
      UNROLL for (int c = 0; c < 4; c++) out[i % TURNS][c] += share * four[c];
    }
    if ((first += warps * AT_ONCE) >= p.splits) break;
    fetch_parts(first);
  }
  UNROLL for (int turn = 0; turn < TURNS; turn++) store<f32>(sums[warp], 4 * (turn * WARP + lane), out[turn]);
  __syncthreads();
  for (int column = 4 * threadIdx.x; column < p.value_size; column += 4 * blockDim.x) {
    float total[4] = {}, four[4];
#pragma unroll 4
    for (int from = 0; from < warps; from++) {
      load<f32>(four, sums[from], column);
      UNROLL for (int c = 0; c < 4; c++) total[c] += four[c];
    }
    store<T>(p.out.data, attention_row_offset(&p.out, batch, query, head) + column, total);
  }
  if (threadIdx.x == 0) store_statistics(p, row, 0, row_max, sum);
}
#endif
