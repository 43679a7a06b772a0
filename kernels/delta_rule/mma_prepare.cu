// Makes all that the scans need of a chunk and that does not depend on the state (mma.cuh).
//
// Tile    A warp has one chunk of one head, and takes four vectors of channels at a time. A lane holds one vector of
//         tokens l / 4 and l / 4 + 8. A sum's order is free, so those are operands just as they were loaded.
// Scores  exp(c[i] - c[j]) cannot be split into a factor for i and one for j at any one point, since one of them would
//         overflow. So each pair is split at the middle of the smallest aligned run of 2, 4, 8 or 16 tokens that holds
//         both, and each of these four levels has a product of its own, of which it keeps its pairs.
// Invariants
//   - Factors are products of the tokens' own, so none is above 1 and no sum of decays is rounded.
//   - Rows past the sequence are zeros with no decay.
#include "kernels/delta_rule/mma.cuh"

constexpr int STEP = VECTOR / 2; // of a lane's channels, in one product
constexpr int OWN = CHANNELS ? STEP : 1, NEAR_LEVELS = 3;

// Each has 8 x 8 of P as its upper rows, and the same of -beta A as its lower ones.
struct Sums {
  float near[2][NEAR_LEVELS][4]; // within each half of the chunk
  float far[4];                  // of the second half against the first
  float own[2];                  // P's diagonal
};

// One token's channels, decayed within its run of tokens: from the run's start, or for the writer to its end.
struct Token {
  float query[STEP], eraser[STEP], writer[STEP];
  float kept[OWN]; // by the whole run

  // Joins the run to the next one or, if it is the `later`, to the one before.
  TIDE_INLINE void join(bool later, const float (&other)[OWN]) {
    UNROLL for (int n = 0; n < STEP; n++) {
      if (later) query[n] *= other[n % OWN], eraser[n] *= other[n % OWN];
      if (!later) writer[n] *= other[n % OWN];
    }
    UNROLL for (int n = 0; n < OWN; n++) kept[n] *= other[n];
  }
};

TIDE_INLINE uint32_t operand(const float (&x)[STEP], int i) {
  return is_half<T> ? pack<T>(x[2 * i % STEP], x[(2 * i + 1) % STEP]) : __float_as_uint(x[i]);
}

TIDE_INLINE void add_scores(float (&sums)[4], const Token &later, const Token &earlier) {
  float blocks[2][4] = {{sums[0], sums[1], sums[2], sums[3]}}; // the compiler drops the second
  uint32_t readers[4] = {}, writers[4] = {operand(earlier.writer, 0), operand(earlier.writer, 1)};
  UNROLL for (int i = 0; i < 2; i++) {
    readers[2 * i] = operand(later.query, i);
    if (CORRECTS) readers[2 * i + 1] = operand(later.eraser, i);
  }
  multiply_add(blocks, readers, writers);
  UNROLL for (int i = 0; i < 4; i++) sums[i] = blocks[0][i];
}

// Takes the runs from single tokens to the whole chunk.
TIDE_INLINE void add_levels(Sums &sums, Token (&tokens)[2]) {
  UNROLL for (int level = 0; level < NEAR_LEVELS; level++) {
    UNROLL for (int half = 0; half < 2; half++) {
      Token &token = tokens[half];
      add_scores(sums.near[half][level], token, token);
      float other[OWN];
      UNROLL for (int n = 0; n < OWN; n++) other[n] = __shfl_xor_sync(ALL_LANES, token.kept[n], 4 << level);
      token.join(lane_row() >> level & 1, other);
    }
  }
  add_scores(sums.far, tokens[1], tokens[0]);
  Token first = tokens[0];
  tokens[0].join(false, tokens[1].kept), tokens[1].join(true, first.kept);
}

// Leaves -beta A in `overlaps`, below its diagonal.
TIDE_INLINE void gather_squares(Mix &mix, float (&overlaps)[CHUNK][CHUNK], const Sums &sums) {
  int row = lane_row(), column = lane_column();
  UNROLL for (int half = 0; half < 2; half++) {
    float own = row_sum(sums.own[half]), scores[2], overlap[2];
    UNROLL for (int c = 0; c < 2; c++) {
      int apart = row ^ (column + c);
      const auto &near = sums.near[half];
      auto of_level = [&](int i) { return apart >= 4 ? near[2][i] : apart >= 2 ? near[1][i] : near[0][i]; };
      scores[c] = row > column + c ? of_level(c) : apart == 0 ? own : 0, overlap[c] = of_level(2 + c);
    }
    store<T>(mix.squares.at[SCORES + 8 * half + row], 8 * half + column, scores);
    if (CORRECTS) store<f32>(overlaps[8 * half + row], 8 * half + column, overlap);
  }
  store<T>(mix.squares.at[SCORES + 8 + row], column, {sums.far[0], sums.far[1]});
  store<T>(mix.squares.at[SCORES + row], 8 + column, {0.F, 0.F});
  if (CORRECTS) store<f32>(overlaps[8 + row], column, {sums.far[2], sums.far[3]});
}

// A lane finds a column of M by substitution.
TIDE_INLINE void invert(Mix &mix, const float (&overlaps)[CHUNK][CHUNK], int column) {
  float inverse[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i++) {
    inverse[i] = i == column;
    UNROLL for (int j = 0; j < i; j++) inverse[i] += overlaps[i][j] * inverse[j];
    mix.squares.at[INVERSE + i][column] = convert<T>(inverse[i]);
  }
}

template <class Item> TIDE_INLINE void load_or_zeros(float (&to)[VECTOR], const Item *row, int column, bool real) {
  Vector<Item, VECTOR> vector = {};
  if (real) vector = fetch<Item, VECTOR>(row, column);
  widen(to, vector);
}

// The four lanes of a token ask the cache for its row.
template <class Item> TIDE_INLINE void prefetch_row(const Item *row, int size) {
  constexpr int LINE = 128 / sizeof(Item);
  UNROLL for (int first = 0; first < (D < 256 ? D : 256); first += 4 * LINE) {
    int column = first + threadIdx.x % 4 * LINE;
    if (column < size) tide_prefetch(row + column);
  }
}

TIDE_INLINE float inverse_length(const T *row, int size) {
  float squares = 0, x[VECTOR];
#pragma unroll 4
  for (int first = 0; first < D; first += 4 * VECTOR) {
    int column = first + threadIdx.x % 4 * VECTOR;
    load_or_zeros(x, row, column, column < size);
    UNROLL for (int n = 0; n < VECTOR; n++) squares += x[n] * x[n];
  }
  return rsqrtf(row_sum(squares) + float(DELTA_UNIT_EPS));
}

KERNEL(delta_prepare, delta_chunks, WARPS *WARP, 3) {
  __shared__ Mix mixes[WARPS];
  alignas(16) __shared__ float overlaps[WARPS][CHUNK][CHUNK];
  int warp = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP;
  unsigned task = blockIdx.x * WARPS + warp, head = task % p.heads;
  linear_sequence s = tokens_from(p.sequences, task / p.heads);
  if (s.length <= 0) return;

  Mix &mix = mixes[warp];
  const T *q_rows[2], *k_rows[2];
  const Decay *decay_rows[2];
  float beta[2], factor[2], q_scale[2], k_scale[2];
  int sizes[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int token = 8 * half + lane_row();
    bool real = token < s.length;
    q_rows[half] = row_of<T>(p.q, s, token, head), k_rows[half] = row_of<T>(p.k, s, token, head);
    decay_rows[half] = row_of<Decay>(p.decay, s, token, head), sizes[half] = real ? p.size : 0;
    prefetch_row(q_rows[half], sizes[half]), prefetch_row(k_rows[half], sizes[half]);
    if (CHANNELS) prefetch_row(decay_rows[half], sizes[half]);
    beta[half] = real && p.beta.data ? *row_of<float>(p.beta, s, token, head) : 1;
    factor[half] = !CHANNELS && real && p.decay.data ? convert<float>(*decay_rows[half]) : 0;
  }
  UNROLL for (int half = 0; half < 2; half++) q_scale[half] = p.scale, k_scale[half] = 1;
  if (CORRECTS && p.unit) {
    UNROLL for (int half = 0; half < 2; half++) {
      q_scale[half] *= inverse_length(q_rows[half], sizes[half]);
      k_scale[half] = inverse_length(k_rows[half], sizes[half]);
    }
  }
  UNROLL for (int half = 0; half < 2; half++) {
    int token = 8 * half + lane_row();
    if (lane % 4 == 0) mix.beta[token] = beta[half], mix.q_scale[token] = q_scale[half];
    if (lane % 4 == 0) mix.k_scale[token] = k_scale[half];
    factor[half] = factor_of(factor[half]);
  }

  Sums sums = {};
  T *keys = static_cast<T *>(p.keys) + (i64(task) * KEY_ROWS + lane_row()) * D;
#pragma unroll 1
  for (int first = 0; first < D; first += 4 * VECTOR) {
    int column = first + lane % 4 * VECTOR;
    float q[2][VECTOR], k[2][VECTOR], decays[2][VECTOR], kept[VECTOR];
    UNROLL for (int half = 0; half < 2; half++) {
      bool real = column < sizes[half];
      load_or_zeros(q[half], q_rows[half], column, real), load_or_zeros(k[half], k_rows[half], column, real);
      load_or_zeros(decays[half], decay_rows[half], column, CHANNELS && real);
    }
    uint32_t results[2][3][4]; // in the order of the keys' rows
    UNROLL for (int step = 0; step < 2; step++) {
      Token tokens[2];
      UNROLL for (int i = 0; i < 2 * STEP; i++) {
        int half = i / STEP, n = i % STEP, at = step * STEP + n;
        Token &token = tokens[half];
        float query = q[half][at] * q_scale[half], key = CORRECTS ? k[half][at] * k_scale[half] : k[half][at];
        float own = token.kept[n % OWN] = CHANNELS ? factor_of(decays[half][at]) : factor[half];
        token.query[n] = query * own, token.eraser[n] = -beta[half] * own * key, token.writer[n] = key;
        sums.own[half] += query * key;
      }
      add_levels(sums, tokens);
      UNROLL for (int i = 0; i < 4; i++) {
        const Token &token = tokens[i / 2];
        auto &to = results[i / 2];
        int at = 2 * step + i % 2;
        to[0][at] = operand(token.writer, i % 2), to[1][at] = operand(token.query, i % 2);
        to[2][at] = operand(token.eraser, i % 2);
      }
      UNROLL for (int n = 0; n < STEP; n++) kept[step * STEP + n] = tokens[0].kept[n % OWN];
    }
    UNROLL for (int row = 0; row < KEY_ROWS; row += 8) {
      const uint32_t *words = results[row / 8 % 2][row / CHUNK];
      *reinterpret_cast<uint4 *>(keys + row * D + column) = {words[0], words[1], words[2], words[3]};
    }
    if (lane_row() == 0) store<f32>(p.factors, i64(task) * D + column, kept);
  }

  gather_squares(mix, overlaps[warp], sums);
  __syncwarp();
  if (CORRECTS && lane < CHUNK) invert(mix, overlaps[warp], lane);
  __syncwarp();
  uint4 *to = reinterpret_cast<uint4 *>(static_cast<Mix *>(p.mixes) + task);
  for (int i = lane; i < int(sizeof mix / sizeof *to); i += WARP) to[i] = reinterpret_cast<const uint4 *>(&mix)[i];
}
