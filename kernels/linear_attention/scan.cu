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
//         output and the state. It holds both transposed, so that the state is a left operand and stays in registers.
// Splits  A STATES_ONLY launch finds what each split adds to the state. The main one folds in those before its own.
// Invariants
//   - No exponent is above 0, so no decay can overflow.
//   - Rows past the sequence are zeros with no decay, and are never stored.
//   - Dispatch guarantees that rows of q, k and v are aligned, and padded with zeros to whole vectors.
#include "kernels/common/mma.cuh"
#include "kernels/linear_attention/params.h"

constexpr int SLICE = 16 * WARPS, SQUARES = CHUNK / 16;
constexpr float LEAST_DECAY = -110; // its exponential is already 0

using State = float[D / 8][4];
using Output = float[CHUNK / 8][4];

// In f32, short sums are kept apart on the tensor cores and then joined with proper rounding.
template <int BLOCKS> TIDE_INLINE void add_small(float (&sums)[BLOCKS][4], const float (&small)[BLOCKS][4]) {
  UNROLL for (int i = 0; i < 4 * BLOCKS && !is_half<T>; i++) sums[i / 4][i % 4] += small[i / 4][i % 4];
}

struct Stage {
  SharedTile<STATES_ONLY ? 1 : CHUNK, D> q;
  SharedTile<CHUNK, D> k;
  SharedTile<CHUNK, SLICE> v;
  float2 sums[CHUNK];                               // c in base 2, and its rounding error
  alignas(16) float reading[CHUNK], writing[CHUNK]; // exp(c) and exp(C - c), times the scales
  alignas(16) float kept;                           // exp(C)
};

struct Shared {
  Stage stages[2];
  SharedTile<CHUNK, CHUNK> scores;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// One warp calls it, each lane with the decays of two neighbouring tokens.
TIDE_INLINE void sum_decays(Stage &stage, float2 decays, const linear_scan_params &p) {
  using Real = Choose<is_half<T>, float, double>;
  auto in_base_2 = [](float decay) { return Real(decay < LEAST_DECAY ? LEAST_DECAY : decay) * LOG2E; };
  int lane = threadIdx.x % WARP;
  Real second = in_base_2(decays.y), sum = in_base_2(decays.x) + second;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    Real earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  Real total = __shfl_sync(ALL_LANES, sum, CHUNK / 2 - 1);
  if (2 * lane >= CHUNK) return;
  UNROLL for (int i = 0; i < 2; i++) {
    Real own = i ? sum : sum - second;
    stage.sums[2 * lane + i] = {float(own), float(own - float(own))};
    float since_start = fast_exp2(float(own)), until_end = fast_exp2(float(total - own));
    stage.reading[2 * lane + i] = p.read_scale * (REVERSE ? until_end : since_start);
    stage.writing[2 * lane + i] = p.write_scale * (REVERSE ? since_start : until_end);
    if (2 * lane + i == CHUNK - 1) stage.kept = since_start;
  }
}

TIDE_INLINE float decay_between(const Stage &stage, int earlier, int later) {
  float2 from = stage.sums[earlier], to = stage.sums[later];
  return fast_exp2(is_half<T> ? to.x - from.x : (to.x - from.x) + (to.y - from.y));
}

// Fills the 16 x 16 squares on the diagonal and on one side of it. The others are never read.
TIDE_INLINE void make_scores(SharedTile<CHUNK, CHUNK> &scores, const Stage &stage, int warp, float scale) {
  for (int square = warp; square < SQUARES * (SQUARES + 1) / 2; square += WARPS) {
    int later = (square >= 1) + (square >= 3) + (square >= 6), earlier = square - later * (later + 1) / 2;
    int top = 16 * (REVERSE ? earlier : later), left = 16 * (REVERSE ? later : earlier);
    float sums[2][4] = {}, small[2][4] = {};
    UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
      uint32_t x[4], y[4];
      load_square<false, true>(x, stage.q, top, depth), load_square<false, false>(y, stage.k, left, depth);
      multiply_add_short(sums, small, x, y);
    }
    add_small(sums, small);
    UNROLL for (int i = 0; i < 4; i++) {
      int row = top + lane_row() + 8 * (i % 2), column = left + lane_column() + 8 * (i / 2);
      float pair[2];
      UNROLL for (int c = 0; c < 2; c++) {
        int from = REVERSE ? row : column + c, to = REVERSE ? column + c : row;
        float weight = WEIGHTED ? scale * decay_between(stage, from, to) : scale;
        pair[c] = from <= to ? sums[i / 2][2 * (i % 2) + c] * weight : 0;
      }
      store<T>(scores.at[row], column, pair);
    }
  }
}

// A right operand whose columns are the inner dimension, in the order that load_columns gives a left one.
template <class Tile> TIDE_INLINE void load_rows(uint32_t (&to)[4], const Tile &tile, int row, int column) {
  if constexpr (is_half<T>) {
    load_square<false, false>(to, tile, row, column);
  } else {
    UNROLL for (int side = 0; side < 2; side++) {
      uint2 pair = *reinterpret_cast<const uint2 *>(&tile.at[row + lane_row() + 8 * side][column + lane_column()]);
      to[2 * side] = pair.x, to[2 * side + 1] = pair.y;
    }
  }
}

// Which of its warp's 16 columns a lane has in the upper or the lower half of a strip. In f32 the two are neighbours,
// so that they move together.
TIDE_INLINE int own_column(int lower) { return is_half<T> ? lane_row() + 8 * lower : 2 * lane_row() + lower; }

// A warp's columns of v as a left operand, with tokens as the inner dimension.
TIDE_INLINE void load_values(uint32_t (&to)[4], const Stage &stage, int token, int warp) {
  if constexpr (is_half<T>) {
    load_columns<true>(to, stage.v, token, 16 * warp);
  } else {
    UNROLL for (int next = 0; next < 2; next++) {
      uint2 pair =
          *reinterpret_cast<const uint2 *>(&stage.v.at[token + lane_column() + next][16 * warp + own_column(0)]);
      to[2 * next] = pair.x, to[2 * next + 1] = pair.y;
    }
  }
}

// What the tokens before this chunk give to its output.
TIDE_INLINE void read_state(Output &out, const State &state, const Stage &stage, float scale) {
  Output small = {};
  UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
    uint32_t x[4], y[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const float *pair = state[depth / 8 + (is_half<T> ? i / 2 : 0)] + 2 * (i % 2);
      x[i] = is_half<T> ? pack<T>(pair[0], pair[1]) : __float_as_uint(pair[i / 2]);
    }
    UNROLL for (int block = 0; block < CHUNK / 8; block += 2) {
      load_rows(y, stage.q, 8 * block, depth);
      multiply_add_short(out + block, small + block, x, y);
    }
  }
  add_small(out, small);
  const float *weights = stage.reading + lane_column();
  UNROLL for (int block = 0; block < CHUNK / 8; block++) {
    UNROLL for (int i = 0; i < 4; i++) out[block][i] *= WEIGHTED ? weights[8 * block + i % 2] : scale;
  }
}

TIDE_INLINE void add_own_chunk(Output &out, const SharedTile<CHUNK, CHUNK> &scores, const Stage &stage, int warp) {
  Output own = {}; // f32 would lose bits of the larger sum at each step
  UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) {
    uint32_t x[4], y[4];
    load_values(x, stage, depth, warp);
    UNROLL for (int square = 0; square < SQUARES; square++) {
      if (REVERSE ? square > depth / 16 : square < depth / 16) continue;
      load_rows(y, scores, 16 * square, depth);
      multiply_add_short((is_half<T> ? out : own) + 2 * square, own + 2 * square, x, y);
    }
  }
  add_small(out, own);
}

TIDE_INLINE void advance_state(State &state, const Stage &stage, int warp) {
  float kept = WEIGHTED ? stage.kept : 1;
  UNROLL for (int i = 0; i < D / 2; i++) state[i / 4][i % 4] *= kept;
  State added = {};
  UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) {
    uint32_t x[4], y[4];
    load_values(x, stage, depth, warp);
    const float *weights = stage.writing + depth + lane_column();
    UNROLL for (int i = 0; i < 4 && WEIGHTED; i++) {
      if constexpr (is_half<T>) {
        float2 pair = unpack<Choose<is_half<T>, T, bf16>>(x[i]);
        x[i] = pack<T>(pair.x * weights[i / 2 * 8], pair.y * weights[i / 2 * 8 + 1]);
      } else {
        x[i] = __float_as_uint(__uint_as_float(x[i]) * weights[i / 2]);
      }
    }
    UNROLL for (int block = 0; block < D / 8; block += 2) {
      load_columns<false>(y, stage.k, depth, 8 * block);
      multiply_add_short((is_half<T> ? state : added) + block, added + block, x, y);
    }
  }
  add_small(state, added);
}

// Stores `rows` tokens of a warp's columns, of which `columns` exist. Each token's lanes write 32 bytes together.
TIDE_INLINE void store_output(const linear_scan_params &p, const Output &out, i64 offset, int rows, int columns) {
  if (is_half<T> && !p.wide_out) {
    bool odd = threadIdx.x % 2;
    int column = lane_column() + (odd ? 6 : 0);
    T *to = static_cast<T *>(p.out.data) + offset + lane_row() * p.out.row + column;
    UNROLL for (int block = 0; block < CHUNK / 8; block++, to += 8 * p.out.row) {
      uint32_t low = pack<T>(out[block][0], out[block][1]), high = pack<T>(out[block][2], out[block][3]);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
      uint32_t got = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (8 * block + lane_row() < rows && column < columns)
        *reinterpret_cast<uint2 *>(to) = {odd ? got : low, odd ? high : got};
    }
    return;
  }
  float *first = static_cast<float *>(p.out.data) + offset + lane_column() * p.out.row;
  if (!is_half<T> && p.value_size % 2 == 0 && !p.adds_to_out) {
    UNROLL for (int i = 0; i < CHUNK / 4; i++) {
      int token = i / 2 * 8 + i % 2;
      if (token + lane_column() < rows && own_column(0) < columns)
        *reinterpret_cast<float2 *>(first + token * p.out.row + own_column(0)) = {out[i / 2][i % 2],
                                                                                  out[i / 2][i % 2 + 2]};
    }
    return;
  }
  UNROLL for (int block = 0; block < CHUNK / 8; block++, first += 8 * p.out.row) {
    UNROLL for (int i = 0; i < 4; i++) {
      float *to = first + i % 2 * p.out.row + own_column(i / 2);
      if (8 * block + lane_column() + i % 2 < rows && own_column(i / 2) < columns)
        *to = p.adds_to_out ? *to + out[block][i] : out[block][i];
    }
  }
}

// Loads or stores the warp's columns of a state, which start at `column`.
template <bool STORE>
TIDE_INLINE void move_state(State &state, const linear_scan_params &p, const tide_heads &states, i64 index, int head,
                            int column) {
  if (!states.data) return;
  const i64 *stride = states.stride;
  constexpr int APART = is_half<T> ? 8 : 1;
  column += own_column(0);
  float *first = static_cast<float *>(states.data) + index * stride[0] + head * stride[1] + lane_column() * stride[2] +
                 column * stride[3];
  UNROLL for (int block = 0; block < D / 8; block++, first += 8 * stride[2]) {
    asm volatile("" : "+l"(first)); // or all the addresses are worked out early, and fill the registers
    UNROLL for (int i = 0; i < 4; i++) {
      float *at = first + i % 2 * stride[2] + i / 2 * APART * stride[3];
      if (8 * block + lane_column() + i % 2 >= p.size || column + i / 2 * APART >= p.value_size) continue;
      if (STORE) *at = state[block][i];
      if (!STORE) state[block][i] = *at;
    }
  }
}

// Only the same thread of another block reads these, so they are kept in the order of its registers.
TIDE_INLINE i64 part_offset(i64 thread_block, int block) {
  return ((thread_block * (D / 8) + block) * (WARPS * WARP) + threadIdx.x) * 4;
}

TIDE_INLINE void fold_earlier_parts(State &state, const linear_scan_params &p, int part) {
  for (i64 earlier = blockIdx.x - part; earlier < blockIdx.x; earlier++) {
    float kept = p.part_decays[earlier];
    UNROLL for (int block = 0; block < D / 8; block++) {
      float added[4];
      load<f32>(added, p.part_states, part_offset(earlier, block));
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
    int row = row_of(step), rows = s.length - row, token = threadIdx.x % WARP * 2;
    if (!STATES_ONLY) stage.q.fetch(q + row * p.q.row, p.q.row, rows, p.size);
    stage.k.fetch(k + row * p.k.row, p.k.row, rows, p.size);
    stage.v.fetch(v + row * p.v.row, p.v.row, rows, p.value_size - left);
    float2 decays = {};
    if (sums_decays && p.decay.data && token < CHUNK) {
      i64 offset = linear_row_offset(&p.decay, &s, row + token, head);
      if (token < rows) decays.x = load_one<f32, float>(p.decay.data, offset);
      if (token + 1 < rows) decays.y = load_one<f32, float>(p.decay.data, offset + p.decay.row);
    }
    return decays;
  };

  float2 decays = chunks > 0 ? fetch_chunk(0) : float2{};
  State state = {};
  if (!STATES_ONLY) move_state<false>(state, p, p.initial, sequence, head, column), fold_earlier_parts(state, p, part);
  float kept = 1;
  for (int step = 0; step < chunks; step++) {
    Stage &stage = shared->stages[step % 2];
    if (sums_decays) sum_decays(stage, decays, p);
    await_copies(); // past this barrier, no warp still uses the other stage or the scores
    if (step + 1 < chunks) decays = fetch_chunk(step + 1);
    int row = row_of(step);
    auto checkpoint = [&] {
      if (WEIGHTED && !STATES_ONLY && row % LINEAR_PIECE == 0)
        move_state<true>(state, p, p.checkpoints, s.first_piece + row / LINEAR_PIECE, head, column);
    };
    if (!REVERSE) checkpoint();
    if (!STATES_ONLY) {
      make_scores(shared->scores, stage, warp, p.read_scale * p.write_scale);
      Output out = {};
      read_state(out, state, stage, p.read_scale); // needs no scores, so it fills the wait for the other warps'
      __syncthreads();
      add_own_chunk(out, shared->scores, stage, warp);
      store_output(p, out, linear_row_offset(&p.out, &s, row, head) + column, s.length - row, p.value_size - column);
    }
    advance_state(state, stage, warp);
    if (WEIGHTED) kept *= stage.kept;
    if (REVERSE) checkpoint();
  }

  if (STATES_ONLY) {
    UNROLL for (int block = 0; block < D / 8; block++)
        store<f32>(p.part_states, part_offset(blockIdx.x, block), state[block]);
    if (threadIdx.x == 0) p.part_decays[blockIdx.x] = kept;
  } else if (part == p.splits - 1) {
    move_state<true>(state, p, p.final, sequence, head, column);
  }
}
