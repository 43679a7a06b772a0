// Attention backward through mma.sync, recomputing the weights from each query's RowTerms.
//
// BY_KEY  A block owns a tile of keys and values, and walks the queries of every head that shares them, WALKED at a
//         time. It sums dk and dv in registers. With ADDS_DQ it also passes the scores' gradients through shared
//         memory, and adds their product with the keys to the f32 sums of dq.
// Else    The mirror image: a block owns queries, walks the keys, and sums dq in registers.
// Warps   Each has STRIPS strips of the owned rows, and takes a walked tile STEP columns at a time. With HALVES 2, two
//         warps make the same scores, and each sums half of the head's columns.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/mma.cuh"

constexpr int WARP_ROWS = 16 * STRIPS, OWNED = WARPS / HALVES * WARP_ROWS;

// Keys and values, or queries and the output's gradient.
template <int ROWS> struct Pair {
  SharedTile<ROWS, D> heads;
  SharedTile<ROWS, DV> values;

  TIDE_SHARED void fetch(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
    attention_span span = keys ? s.k : s.q;
    const attention_rows &x = keys ? p.k : p.q, &y = keys ? p.v : p.grad;
    heads.fetch(row_at<T>(x, s, span.start + first, head), x.row, span.used - first, p.head_size);
    values.fetch(row_at<T>(y, s, span.start + first, head), y.row, span.used - first, p.value_size);
  }
};

struct Shared {
  Pair<OWNED> owned;
  Pair<WALKED> walked[STAGES];
  RowTerms terms[STAGES][WALKED];
  SharedTile<OWNED, WALKED> score_grads; // allocated only with ADDS_DQ
};

TIDE_SHARED void add_dq(const attention_params &p, const attention_sequence &s, const Shared &shared, int first,
                        int head) {
  constexpr int M = WALKED >= 32 ? 2 : 1, COLUMNS = 32, ACROSS = D / COLUMNS;
  float scale = p.scale;
  for (int piece = threadIdx.x / WARP; piece < WALKED / (16 * M) * ACROSS; piece += WARPS) {
    int top = piece / ACROSS * 16 * M, left = piece % ACROSS * COLUMNS;
    float sums[M][COLUMNS / 8][4] = {};
    auto grads = [&](uint32_t(&x)[4], int m, int depth) {
      load_columns<true>(x, shared.score_grads, depth, top + 16 * m);
    };
    multiply_columns<OWNED>(sums, grads, shared.owned.heads, 0, left);
    UNROLL for (int half = 0; half < 2 * M; half++) {
      int query = first + top + 8 * half + lane_row();
      float *row = row_at<float>(p.dq, s, s.q.start + query, head) + left + lane_column();
      UNROLL for (int block = 0; block < COLUMNS / 8; block++) {
        const float *pair = sums[half / 2][block] + half % 2 * 2;
        if (query < s.q.used && left + 8 * block + lane_column() < p.head_size)
          atomic_add(row + 8 * block, pair[0] * scale, pair[1] * scale);
      }
    }
  }
}

KERNEL(attention_backward, attention_params, WARPS *WARP, 1) {
  extern __shared__ Shared shared[];
  int group = p.heads / p.kv_heads, warp_row = threadIdx.x / WARP / HALVES * WARP_ROWS,
      half = threadIdx.x / WARP % HALVES;
  Work work = find_work(p, blockIdx.x, gridDim.x, BY_KEY ? p.kv_heads : p.heads);
  const Tile &tile = share_tile(find_tile(p, BY_KEY, work.tile, OWNED, !BY_KEY));
  const attention_sequence &s = tile.s;
  const int &first = tile.first;
  const attention_span &own = BY_KEY ? s.k : s.q;
  if (first >= own.owned) return;
  attention_range reach = reach_of_rows(p, s, BY_KEY, first, first + OWNED - 1);
  attention_range inner = common_reach(p, s, BY_KEY, first + warp_row, first + warp_row + WARP_ROWS - 1);
  int start = reach.first / WALKED * WALKED, first_head = BY_KEY ? work.head * group : work.head;
  int end_head = start >= reach.end ? first_head : first_head + (BY_KEY ? group : 1);
  const RowTerms *all_terms = static_cast<const RowTerms *>(p.row_terms);

  auto fetch = [&](int stage, int column, int head) {
    if (head >= end_head) return;
    shared->walked[stage].fetch(p, s, !BY_KEY, column, BY_KEY ? head : head / group);
    for (int i = threadIdx.x; BY_KEY && i < WALKED; i += WARPS * WARP)
      copy_async(&shared->terms[stage][i], all_terms + attention_statistic_offset(&p, &s, head, column + i),
                 column + i < s.q.used);
  };
  if (first_head < end_head) shared->owned.fetch(p, s, BY_KEY, first, work.head);
  fetch(0, start, first_head);
  RowTerms own_terms[2 * STRIPS] = {};
  UNROLL for (int i = 0; i < 2 * STRIPS && !BY_KEY; i++) {
    int query = first + warp_row + 8 * i + lane_row();
    if (query < s.q.used) own_terms[i] = all_terms[attention_statistic_offset(&p, &s, work.head, query)];
  }

  tide_key dropout_key = DROPOUT ? *p.dropout.key : tide_key{};
  float head_sums[STRIPS][D / HALVES / 8][4] = {}, value_sums[STRIPS][DV / HALVES / 8][4] = {};
  for (int stage = 0, column = start, head = first_head; head < end_head; stage = (stage + 1) % STAGES) {
    bool wraps = column + WALKED >= reach.end;
    int next_column = wraps ? start : column + WALKED, next_head = head + wraps;
    await_copies();
    if (STAGES > 1) fetch(1 - stage, next_column, next_head);
    const Pair<WALKED> &walked = shared->walked[stage];
#pragma unroll 1
    for (int at = 0; at < WALKED; at += STEP) {
      float scores[STRIPS][STEP / 8][4] = {}, grads[STRIPS][STEP / 8][4] = {};
      multiply_rows(scores, shared->owned.heads, warp_row, walked.heads, at);
      multiply_rows(grads, shared->owned.values, warp_row, walked.values, at);
      bool at_edge = column + at < inner.first || column + at + STEP > inner.end;
      UNROLL for (int m = 0; m < STRIPS; m++) {
        auto terms = [&](int block, int i) {
          return BY_KEY ? shared->terms[stage][at + 8 * block + lane_column() + i % 2] : own_terms[2 * m + i / 2];
        };
        differentiate<BY_KEY>(scores[m], grads[m], p, dropout_key, s, strip_rows(first + warp_row + 16 * m, head),
                              column + at, at_edge, BIAS_GRAD && half == 0, terms, [] {});
        UNROLL for (int i = 0; i < STEP / 4 && ADDS_DQ; i++) {
          float pair[] = {grads[m][i / 2][i % 2 * 2], grads[m][i / 2][i % 2 * 2 + 1]};
          T *row = shared->score_grads.at[warp_row + 16 * m + i % 2 * 8 + lane_row()];
          if (half == 0) store<T>(row, at + i / 2 * 8 + lane_column(), pair);
        }
      }
      if (BY_KEY) multiply_scores(value_sums, scores, walked.values, at, half * DV / HALVES);
      multiply_scores(head_sums, grads, walked.heads, at, half * D / HALVES);
    }
    if (ADDS_DQ || STAGES == 1) __syncthreads();
    if (STAGES == 1) fetch(0, next_column, next_head);
    if (ADDS_DQ) add_dq(p, s, *shared, column, head);
    column = next_column, head = next_head;
  }

  UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
    int position = first + warp_row + 8 * i + lane_row();
    auto store_sums = [&](const attention_rows &x, int size, int left, const auto &sums, float factor) {
      T *row = position < own.owned ? row_at<T>(x, s, own.start + position, work.head) + left : nullptr;
      store_row(row, size - left, sums[i / 2], i % 2, position < own.used ? factor : 0);
    };
    store_sums(BY_KEY ? p.dk : p.dq, p.head_size, half * D / HALVES, head_sums, p.scale);
    if (BY_KEY) store_sums(p.dv, p.value_size, half * DV / HALVES, value_sums, p.dropout.scale);
  }
}
