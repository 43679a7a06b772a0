// The scan of linear_attention.h, CHUNK tokens at a time. With c the running sum of a chunk's decays, and C its end:
//
//   out[i] = exp(c[i]) q[i] S + sum over j <= i of exp(c[i] - c[j]) (q[i].k[j]) v[j]
//   S      = exp(C) S + sum over j of exp(C - c[j]) k[j]^T v[j]
//
// With REVERSE, chunks are taken from the last, j >= i, and exp(c) and exp(C - c) change places.
//
// Tile    A block owns WARPS * 16 columns of v, for one split of one head of one sequence. The next chunk arrives
//         while this one is used.
// Warps   They share the work of a chunk's scores, which go through shared memory. Each then makes 16 columns of the
//         output and the state.
// Splits  A STATES_ONLY launch finds what each split adds to the state. The main one folds in those before its own.
// Invariants
//   - No exponent is above 0, so no decay can overflow.
//   - Rows past the sequence are zeros with no decay, and are never stored.
//   - Dispatch guarantees that rows of q, k and v are aligned, and padded with zeros to whole vectors.
#include "kernels/linear_attention/decay_grad.cuh"
#include "kernels/linear_attention/steps.cuh"

struct Stage {
  SharedTile<STATES_ONLY ? 1 : CHUNK, D> q;
  Keys k;
  Values v;
  Decays decays;
};

struct Shared {
  Stage stages[2];
  Scores scores;
  Shares shares;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Starts to load a warp's columns of a chunk, of which `rows` and `columns` exist. Halves still need transposing.
TIDE_INLINE void fetch_partner(Operand &to, const T *first, i64 stride, int rows, int columns) {
  UNROLL for (int i = 0; i < 2 * CHUNK / DEPTH; i++) {
    int token = is_half<T> ? 8 * i + lane_row() : i / 2 * 8 + lane_column() + i % 2;
    UNROLL for (int lower = 0; lower < 2; lower++) {
      int column = is_half<T> ? 8 * lower + lane_column() : own_column(lower);
      to[i / 2][i % 2 * 2 + lower] =
          token < rows && column < columns ? *reinterpret_cast<const uint32_t *>(first + token * stride + column) : 0;
    }
  }
}

TIDE_INLINE void transpose_halves(Operand &x) {
  UNROLL for (int i = 0; i < CHUNK / 4 && is_half<T>; i++) x[i / 4][i % 4] = transposed(x[i / 4][i % 4]);
}

TIDE_INLINE void fold_earlier_parts(State &state, const linear_scan_params &p, int part) {
  for (i64 earlier = blockIdx.x - part; earlier < blockIdx.x; earlier++) {
    float kept = p.part_decays[earlier];
    UNROLL for (int block = 0; block < D / 8; block++) {
      float added[4];
      load<f32>(added, p.part_states, register_offset<4>(earlier, 4 * block));
      UNROLL for (int i = 0; i < 4; i++) state[block][i] = state[block][i] * kept + added[i];
    }
  }
}

KERNEL(linear_scan, linear_scan_params, WARPS *WARP, 1) {
  extern __shared__ Shared shared[];
  int part = blockIdx.x % p.splits, task = blockIdx.x / p.splits; // parts are numbered in the order of the scan
  if (STATES_ONLY && part == p.splits - 1) return;
  int left = task % p.slices * SLICE, head = task / p.slices % p.heads, sequence = task / p.slices / p.heads;
  int warp = uniform(threadIdx.x / WARP), column = left + 16 * warp;
  linear_sequence s = linear_sequence_at(&p.sequences, sequence);
  int share = (s.length + p.splits * LINEAR_PIECE - 1) / (p.splits * LINEAR_PIECE) * LINEAR_PIECE;
  int start = (REVERSE ? p.splits - 1 - part : part) * share;
  int chunks = (max(min(share, s.length - start), 0) + CHUNK - 1) / CHUNK;
  bool sums_decays = WEIGHTED && warp == WARPS - 1;

  auto row_of = [&](int step) { return start + (REVERSE ? chunks - 1 - step : step) * CHUNK; };
  auto head_of = [&](const linear_rows &x) {
    return static_cast<const T *>(x.data) + linear_row_offset(&x, &s, 0, head);
  };
  const T *q = head_of(p.q), *k = head_of(p.k), *v = head_of(p.v) + left;
  // Starts to copy a chunk, and gives this lane's decays.
  auto fetch_chunk = [&](int step) {
    Stage &stage = shared->stages[step % 2];
    int row = row_of(step), rows = s.length - row;
    if (!STATES_ONLY) stage.q.fetch(q + row * p.q.row, p.q.row, rows, p.size);
    stage.k.fetch(k + row * p.k.row, p.k.row, rows, p.size);
    stage.v.fetch(v + row * p.v.row, p.v.row, rows, p.value_size - left);
    return sums_decays && p.decay.data ? load_tokens(p.decay, s, head, row) : float2{};
  };

  float2 decays = chunks > 0 ? fetch_chunk(0) : float2{};
  State state = {};
  if (!STATES_ONLY) move_state<false>(state, p, p.initial, sequence, head, column), fold_earlier_parts(state, p, part);
  float kept = 1, later = 0;
  float2 terms = {};
  bool joins_terms = FOR_DECAY && warp == WARPS - 2;
  for (int step = 0; step < chunks; step++) {
    Stage &stage = shared->stages[step % 2];
    if (sums_decays) sum_decays<REVERSE>(stage.decays, decays, p.read_scale, p.write_scale);
    await_copies(); // past this barrier, no warp still uses the other stage or the scores
    if (step + 1 < chunks) decays = fetch_chunk(step + 1);
    int row = row_of(step);
    Operand partner;
    if (FOR_DECAY)
      fetch_partner(partner, head_of(p.partner) + row * p.partner.row + column, p.partner.row, s.length - row,
                    p.value_size - column);
    if (joins_terms && step > 0) join_terms(shared->shares, terms, later, p, s, head, row_of(step - 1));
    if (joins_terms) terms = earlier_terms(p, s, head, row);
    [[maybe_unused]] float edge = FOR_DECAY && REVERSE ? meet_checkpoint(state, p, s, head, row) : 0;
#if !STATES_ONLY
    make_scores<REVERSE, WEIGHTED>(shared->scores, stage.q, stage.k, stage.decays, warp, p.read_scale * p.write_scale);
    Output out = {};
    // This needs no scores, so it fills the wait for the other warps'.
    read_state<WEIGHTED>(out, state, stage.q, stage.decays, p.read_scale);
    __syncthreads();
    add_own_chunk<REVERSE>(out, shared->scores, stage.v, warp);
    store_output(p, out, linear_row_offset(&p.out, &s, row, head) + column, s.length - row, p.value_size - column);
    if (FOR_DECAY) transpose_halves(partner), share_terms(shared->shares[warp], out, partner, edge);
#endif
    advance_state<WEIGHTED>(state, stage.k, stage.v, stage.decays, warp);
    if (WEIGHTED) kept *= stage.decays.kept;
    if (FOR_DECAY && !REVERSE) meet_checkpoint(state, p, s, head, row);
  }
  if (FOR_DECAY) __syncthreads();
  if (joins_terms && chunks > 0) join_terms(shared->shares, terms, later, p, s, head, row_of(chunks - 1));

  if (STATES_ONLY) {
    UNROLL for (int block = 0; block < D / 8; block++)
        store<f32>(p.part_states, register_offset<4>(blockIdx.x, 4 * block), state[block]);
    if (threadIdx.x == 0) p.part_decays[blockIdx.x] = kept;
  } else if (part == p.splits - 1) {
    move_state<true>(state, p, p.final, sequence, head, column);
  }
}
