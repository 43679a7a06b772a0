// Attention backward through mma.sync, recomputing the weights from each query's RowTerms.
//
// BY_KEY  A block owns a tile of keys and values, and walks the queries of every head that shares them, WALKED at a
//         time. It sums dk and dv in registers. With ADDS_DQ it also passes the scores' gradients through shared
//         memory, and adds their product with the keys to the f32 sums of dq.
// Else    The mirror image: a block owns queries, walks the keys, and sums dq in registers.
// Warps   Each has STRIPS strips of the owned rows, and takes a walked tile STEP columns at a time. SHARERS
//         warps make the same scores, and each sums a share of the head's columns.
#include "kernels/attention/gradients.cuh"
#include "kernels/attention/mma.cuh"

constexpr int WARP_ROWS = 16 * STRIPS, OWNED = WARPS / SHARERS * WARP_ROWS;

// Keys and values, or queries and the output's gradient.
template <int ROWS> struct Pair {
  SharedTile<ROWS, D> heads;
  SharedTile<ROWS, DV> values;

  TIDE_INLINE void fetch(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
    tide_sequence span = keys ? s.k : s.q;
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
static_assert(sizeof(Shared) - (ADDS_DQ ? 0 : sizeof(Shared::score_grads)) == SHARED_BYTES);

TIDE_INLINE void add_dq(const attention_params &p, const attention_sequence &s, const Shared &shared, int first,
                        int head) {
  constexpr int COLUMNS = 32, ACROSS = D / COLUMNS, M = WALKED / 32 * ACROSS >= WARPS ? 2 : 1;
  int rows = s.q.used - first - lane_row();
  float *origin = row_at<float>(p.dq, s, s.q.start + first + lane_row(), head);
  for (int piece = threadIdx.x / WARP; piece < WALKED / (16 * M) * ACROSS; piece += WARPS) {
    int top = piece / ACROSS * 16 * M, left = piece % ACROSS * COLUMNS;
    float sums[M][COLUMNS / 8][4] = {};
    auto grads = [&](uint32_t(&x)[4], int m, int depth) {
      load_columns<true>(x, shared.score_grads, depth, top + 16 * m);
    };
    multiply_columns<OWNED>(sums, grads, shared.owned.heads, 0, left);
    UNROLL for (int half = 0; half < 2 * M; half++) {
      float *row = origin + (top + 8 * half) * p.dq.row;
      UNROLL for (int block = 0; block < COLUMNS / 8; block += 2) { // neighbouring lanes trade, to add four at a time
        bool odd = threadIdx.x % 2;
        int column = left + 8 * (block + odd) + threadIdx.x % 4 / 2 * 4;
        float four[4];
        UNROLL for (int c = 0; c < 2; c++) {
          float even_block = sums[half / 2][block][half % 2 * 2 + c],
                odd_block = sums[half / 2][block + 1][half % 2 * 2 + c];
          float traded = __shfl_xor_sync(ALL_LANES, odd ? even_block : odd_block, 1);
          four[c] = odd ? traded : even_block, four[2 + c] = odd ? odd_block : traded;
        }
        if (top + 8 * half < rows && column < p.head_size) atomic_add(row + column, four);
      }
    }
  }
}

KERNEL(attention_backward, attention_params, WARPS *WARP, 1) {
  extern __shared__ Shared shared[];
  int group = p.heads / p.kv_heads, warp_row = uniform(threadIdx.x / WARP / SHARERS * WARP_ROWS),
      share = threadIdx.x / WARP % SHARERS;
  Work work = find_work(p, blockIdx.x, gridDim.x, BY_KEY ? p.kv_heads : p.heads);
  const auto &[s, first, own_head, reach, inner] = plan_block(p, BY_KEY, work, OWNED, WALKED);
  const tide_sequence &own = BY_KEY ? s.k : s.q;
  if (first >= own.owned) return;
  int start = uniform(reach.first / WALKED * WALKED), first_head = uniform(BY_KEY ? own_head * group : own_head);
  int end = uniform(reach.end), end_head = start >= end ? first_head : first_head + (BY_KEY ? group : 1);
  const RowTerms *all_terms = static_cast<const RowTerms *>(p.row_terms);

  auto fetch = [&](int stage, int column, int head) {
    if (head >= end_head) return;
    column = step_at<WALKED>(p, work, column).first;
    shared->walked[stage].fetch(p, s, !BY_KEY, column, BY_KEY ? head : head / group);
    for (int i = threadIdx.x; BY_KEY && i < WALKED; i += WARPS * WARP)
      copy_async(&shared->terms[stage][i], all_terms + attention_statistic_offset(&p, &s, head, column + i),
                 column + i < s.q.used);
  };
  int column = start, head = first_head;
  if (head < end_head) shared->owned.fetch(p, s, BY_KEY, first, own_head);
  fetch(0, column, head);
  RowTerms own_terms[2 * STRIPS] = {};
  UNROLL for (int i = 0; i < 2 * STRIPS && !BY_KEY; i++) {
    int query = first + warp_row + 8 * i + lane_row();
    if (query < s.q.used) own_terms[i] = all_terms[attention_statistic_offset(&p, &s, own_head, query)];
  }

  float head_sums[STRIPS][D / SHARERS / 8][4] = {}, value_sums[STRIPS][DV / SHARERS / 8][4] = {};
  for (int stage = 0; head < end_head; stage = (stage + 1) % STAGES) {
    int next_column = column + WALKED, next_head = head;
    if (next_column >= end) next_column = start, next_head++;
    Step step = step_at<WALKED>(p, work, column);
    await_copies();
    // Half of the warps copy first and half multiply first, so that the tensor cores are not left idle.
    bool copies_first = WARPS < 8 || warp_row < OWNED / 2;
    if (STAGES > 1 && copies_first) fetch(1 - stage, next_column, next_head);
    const Pair<WALKED> &walked = shared->walked[stage];
#pragma unroll 1 // one STEP of scores at a time is all that the registers hold beside the sums
    for (int at = 0; at < WALKED; at += STEP) {
      float scores[STRIPS][STEP / 8][4] = {}, grads[STRIPS][STEP / 8][4] = {};
      multiply_rows(scores, shared->owned.heads, warp_row, walked.heads, at);
      multiply_rows(grads, shared->owned.values, warp_row, walked.values, at);
      bool at_edge = VISIBLE ? step.hides : column + at < inner.first || column + at + STEP > inner.end;
      UNROLL for (int m = 0; m < STRIPS; m++) {
        auto terms = [&](int block, int i) {
          return BY_KEY ? shared->terms[stage][at + 8 * block + lane_column() + i % 2] : own_terms[2 * m + i / 2];
        };
        Rows rows = strip_rows(first + warp_row + 16 * m, head);
        differentiate<BY_KEY>(
            scores[m], grads[m], p, kept_bits<BY_KEY, STEP / 8>(p, dropout_key(p), s, rows, step.first + at), s, rows,
            step.first + at, at_edge, BIAS_GRAD && share == 0, terms, [] {}, [] {});
        UNROLL for (int i = 0; i < STEP / 4 && ADDS_DQ; i++) {
          float pair[] = {grads[m][i / 2][i % 2 * 2], grads[m][i / 2][i % 2 * 2 + 1]};
          T *row = shared->score_grads.at[warp_row + 16 * m + i % 2 * 8 + lane_row()];
          if (share == 0) store<T>(row, at + i / 2 * 8 + lane_column(), pair);
        }
      }
      if (BY_KEY) multiply_scores(value_sums, scores, walked.values, at, share * DV / SHARERS);
      multiply_scores(head_sums, grads, walked.heads, at, share * D / SHARERS);
    }
    if (STAGES > 1 && !copies_first) fetch(1 - stage, next_column, next_head);
    if (ADDS_DQ || STAGES == 1) __syncthreads();
    if (STAGES == 1) fetch(0, next_column, next_head);
    if (ADDS_DQ) add_dq(p, s, *shared, step.first, head);
    column = next_column, head = next_head;
  }

  UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
    int position = first + warp_row + 8 * i + lane_row();
    auto store_sums = [&](const attention_rows &x, int size, int left, const auto &sums, float factor) {
      T *row = position < own.owned ? row_at<T>(x, s, own.start + position, own_head) + left : nullptr;
      store_row(row, size - left, sums[i / 2], i % 2, position < own.used ? factor : 0);
    };
    store_sums(BY_KEY ? p.dk : p.dq, p.head_size, share * D / SHARERS, head_sums, p.scale);
    if (BY_KEY) store_sums(p.dv, p.value_size, share * DV / SHARERS, value_sums, p.dropout.scale);
  }
}
