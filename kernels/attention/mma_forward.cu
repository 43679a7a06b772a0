// Attention forward through mma.sync: out = softmax(scores) v, and each row's statistics.
//
// Tile    A block owns ROWS rows and walks the keys KEYS at a time. A row is a query of one head or,
//         with GROUP above 1, of each of the heads that share keys in turn.
// Warps   Each has STRIPS strips of the rows. If those are few, as in decoding, KEY_WARPS warps take the same rows and
//         a share of each step's keys, and the first merges their sums at the end.
// Copies  The values arrive while the scores are made, and the next keys while the values are summed.
// Splits  With SPLIT, a block takes one part of the keys and writes f32 results, which attention_combine merges.
// Invariants
//   - Rows that are not used are never read: their tiles hold zeros, because 0 * NaN is NaN.
//   - A query that sees no key yields 0.
#include "kernels/attention/mma.cuh"
#include "kernels/attention/softmax.cuh"

constexpr int WARP_ROWS = 16 * STRIPS, ROW_WARPS = WARPS / KEY_WARPS, ROWS = ROW_WARPS * WARP_ROWS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;

struct Shared {
  SharedTile<KEYS, D, (KEY_WARPS > 1)> k;
  SharedTile<KEYS, DV, (KEY_WARPS > 1)> v;
  SharedTile<ROWS, D> q;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Waits for the tile that is on its way, and starts to refill the other. With few rows memory sets the pace, so a
// second barrier is worth it: the refill starts first, and memory is never idle.
template <class Refill> TIDE_INLINE void await_and_refill(Refill refill) {
  if (ROWS > 32) return await_copies(), refill();
  __syncthreads();
  asm volatile("cp.async.commit_group;" ::: "memory");
  refill();
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
  __syncthreads();
}

// Gives the first of the warps that share a strip the sums of them all. They pass through the tiles' memory.
TIDE_INLINE void merge_key_warps(const attention_params &p, Shared &shared, Softmax &softmax, float (&out)[DV / 8][4]) {
  using Sums = float4[DV / 8 + 1][WARP];
  static_assert(KEY_WARPS == 1 || (STRIPS == 1 && (WARPS - ROW_WARPS) * sizeof(Sums) <= SHARED_BYTES));
  Sums *sums = reinterpret_cast<Sums *>(&shared);
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  __syncthreads();
  if (warp >= ROW_WARPS) {
    UNROLL for (int block = 0; block < DV / 8; block++) store<f32>(sums[warp - ROW_WARPS][block], 4 * lane, out[block]);
    sums[warp - ROW_WARPS][DV / 8][lane] = {softmax.row_max[0], softmax.row_max[1], softmax.sum[0], softmax.sum[1]};
  }
  __syncthreads();
  if (warp >= ROW_WARPS) return;
  UNROLL for (int from = warp, turn = 1; turn < KEY_WARPS; from += ROW_WARPS, turn++) {
    float other[4], own_factor[2], other_factor[2];
    load<f32>(other, sums[from][DV / 8], 4 * lane);
    UNROLL for (int r = 0; r < 2; r++) {
      float before = softmax.row_max[r];
      softmax.row_max[r] = fmaxf(before, other[r]);
      own_factor[r] = fast_exp2((before - softmax.base(r)) * score_to_log2(p));
      other_factor[r] = fast_exp2((other[r] - softmax.base(r)) * score_to_log2(p));
      softmax.sum[r] = softmax.sum[r] * own_factor[r] + other[2 + r] * other_factor[r];
    }
    UNROLL for (int block = 0; block < DV / 8; block++) {
      load<f32>(other, sums[from][block], 4 * lane);
      UNROLL for (int i = 0; i < 4; i++) out[block][i] =
          out[block][i] * own_factor[i / 2] + other[i] * other_factor[i / 2];
    }
  }
}

KERNEL(attention_forward, attention_params, WARPS *WARP, RESIDENT) {
  extern __shared__ Shared shared[];
  int splits = SPLIT ? p.splits : 1, part = blockIdx.x % splits;
  Work work = find_work(p, blockIdx.x / splits, gridDim.x / splits, p.heads / GROUP);
  const auto &[s, first, head, reach, inner] = plan_block(p, false, work, ROWS, KEYS, GROUP);
  if (first >= s.q.owned * GROUP) return;
  int kv_head = uniform(head / (p.heads / p.kv_heads)), warp_row = uniform(threadIdx.x / WARP % ROW_WARPS * WARP_ROWS);
  int warp_key = KEY_WARPS > 1 ? uniform(threadIdx.x / WARP / ROW_WARPS * WARP_KEYS) : 0;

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
      tile.fetch_from(s.k.used - key, size, [&, index = s.index, last = s.k.used - 1](unsigned row) {
        // Steps and pages are powers of two, so the compiler can tell which of a thread's rows share a page.
        __builtin_assume(threadIdx.x < WARPS * WARP);
        constexpr int SIZE = PAGE ? PAGE : 1; // the compiler also reads this branch when there are no pages
        unsigned page = tide_page_of(&p.pages, index, min(key + int(row / SIZE * SIZE), last), SIZE);
        unsigned in_page = (SIZE > KEYS ? key % SIZE : 0) + row % SIZE;
        return static_cast<const T *>(x.data) + kv_head * x.head + in_page * x.row + page * x.batch;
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
    float scores[STRIPS][WARP_KEYS / 8][4] = {};
    multiply_rows(scores, shared->q, warp_row, shared->k, warp_key);
    await_and_refill([&] {
      if (key + KEYS < end) fetch_keys(shared->k, p.k, p.head_size, key + KEYS);
    });

    UNROLL for (int m = 0; m < STRIPS; m++) {
      float rescale[2];
      // Testing each score's place is costly, and only steps on the edge of what the tile sees need it.
      bool at_edge = VISIBLE ? step.hides : key < inner.first || key + KEYS > inner.end;
      if (softmax_step(scores[m], softmax[m], rescale, p, dropout_key, s, rows_of(m), step.first + warp_key, at_edge))
        scale_rows(out[m], rescale);
    }
    multiply_scores(out, scores, shared->v, warp_key, 0);
  }

  if constexpr (KEY_WARPS > 1) merge_key_warps(p, *shared, softmax[0], out[0]);
  if (warp_key > 0) return;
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
