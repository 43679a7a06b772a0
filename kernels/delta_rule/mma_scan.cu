// Carries the state, or its gradient, through the prepared chunks (mma.cuh).
//
//   PASS      Reads   Writes   Checkpoints
//   OUTPUT    V       O
//   STATES    V       U        S before each piece
//   REVERSE   dO      Z        G after each piece
//
// Tile    A block owns WARPS * 16 columns of v, for one head of one sequence. STAGES chunks are in shared memory.
// Warps   Each has 16 columns, and needs nothing from the others. It holds the state and the results transposed, so
//         that each product's sums are the left operand of the next, and never leave the registers.
// Bands   A state of more than D rows is BANDED: it lies in global memory, and each chunk visits every band twice,
//         first to read it and then to write it.
#include "kernels/delta_rule/mma.cuh"
#include "kernels/sequences/chunk.cuh"

constexpr bool REVERSE = PASS == DELTA_SCAN_REVERSE, OUTPUT = PASS == DELTA_SCAN_OUTPUT;

struct Stage {
  SharedTile<KEY_ROWS, D> keys;
  Values values;
  Mix mix;
  float factors[D];
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES);

// A warp's columns by a chunk's tokens, as a left operand.
using Tokens = uint32_t[CHUNK / DEPTH][4];

// What store_output and move_state take.
struct Results {
  static constexpr bool wide_out = WIDE_OUT, adds_to_out = false;
  const linear_rows &out;
  int size, value_size;
};

TIDE_INLINE void as_tokens(Tokens &to, const Output &sums) {
  UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) as_operand(to[depth / DEPTH], sums, depth);
}

// Adds beta V.
TIDE_INLINE void add_weighted(Output &sums, const Tokens &values, const float (&beta)[CHUNK]) {
  UNROLL for (int i = 0; i < 8; i++) {
    int block = i / 4, lower = i / 2 % 2, c = i % 2;
    float value = __uint_as_float(values[is_half<T> ? 0 : block][2 * c + lower]);
    if constexpr (is_half<T>) {
      float2 pair = unpack<Choose<is_half<T>, T, bf16>>(values[0][2 * block + lower]);
      value = c ? pair.y : pair.x;
    }
    sums[block][i % 4] += beta[8 * block + lane_column() + c] * value;
  }
}

// Adds x times the 16 rows of a tile from `row` on, or times their transpose.
template <bool TRANSPOSED, int BLOCKS, class Tile>
TIDE_INLINE void add_product(float (&sums)[BLOCKS][4], const Tokens &x, const Tile &tile, int row) {
  UNROLL for (int block = 0; block < BLOCKS; block += 2) {
    UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH) {
      uint32_t y[4];
      if (TRANSPOSED) load_rows(y, tile, row, depth);
      if (!TRANSPOSED) load_columns<false>(y, tile, row + depth, 8 * block);
      multiply_add(sums + block, x[depth / DEPTH], y);
    }
  }
}

TIDE_INLINE void read_band(Output &errors, Output &out, const State &state, const Stage &stage) {
  UNROLL for (int depth = 0; depth < D; depth += DEPTH) {
    uint32_t x[4], y[4];
    as_operand(x, state, depth);
    if (REVERSE || CORRECTS) load_rows(y, stage.keys, REVERSE ? WRITERS : ERASERS, depth), multiply_add(errors, x, y);
    if (OUTPUT) load_rows(y, stage.keys, QUERIES, depth), multiply_add(out, x, y);
  }
}

// Gives U or Z in `written`, and the pass's result in `out`.
TIDE_INLINE void mix_tokens(Tokens &written, Output &out, Output &errors, const Tokens &values, const Mix &mix) {
  if (REVERSE) add_product<false>(errors, values, mix.squares, SCORES);
  if (!REVERSE && CORRECTS) add_weighted(errors, values, mix.beta);
  if constexpr (CORRECTS) {
    Output solved = {};
    as_tokens(written, errors);
    add_product<!REVERSE>(solved, written, mix.squares, INVERSE);
    as_tokens(written, solved);
    UNROLL for (int i = 0; i < 8; i++) errors[i / 4][i % 4] = solved[i / 4][i % 4];
  } else {
    UNROLL for (int i = 0; i < 4 * CHUNK / DEPTH; i++) written[i / 4][i % 4] = values[i / 4][i % 4];
  }
  if (OUTPUT) add_product<true>(out, written, mix.squares, SCORES);
  UNROLL for (int i = 0; i < 8 && !OUTPUT; i++) out[i / 4][i % 4] = errors[i / 4][i % 4];
}

TIDE_INLINE void write_band(State &state, const Tokens &written, const Tokens &values, const Stage &stage) {
  UNROLL for (int block = 0; block < D / 8; block++) {
    float factors[2];
    load<f32>(factors, stage.factors, 8 * block + lane_column());
    UNROLL for (int i = 0; i < 4; i++) state[block][i] *= factors[i % 2];
  }
  if (REVERSE) add_product<false>(state, values, stage.keys, QUERIES);
  if (REVERSE && CORRECTS) add_product<false>(state, written, stage.keys, ERASERS);
  if (!REVERSE) add_product<false>(state, written, stage.keys, WRITERS);
}

// Each thread's own vector of the first task's arrays, so that a copy costs few instructions besides its own.
struct Sources {
  static constexpr int THREADS = WARPS * WARP, ACROSS = D / VECTOR, DOWN = THREADS / ACROSS;
  const T *keys;
  const char *mix, *factors;
  unsigned state_size;

  TIDE_INLINE Sources(const delta_chunks &in)
      : keys(static_cast<const T *>(in.keys)), mix(static_cast<const char *>(in.mixes) + 16 * threadIdx.x),
        factors(reinterpret_cast<const char *>(in.factors) + 16 * threadIdx.x), state_size(BANDED ? in.state_size : D) {
    keys += threadIdx.x / ACROSS * state_size + threadIdx.x % ACROSS * VECTOR;
  }

  template <class Item> TIDE_INLINE static void fetch_whole(Item &to, const char *own) {
    UNROLL for (int first = 0; first < int(sizeof to); first += 16 * THREADS) {
      if (first + 16 * threadIdx.x < sizeof to)
        copy_async(reinterpret_cast<char *>(&to) + 16 * threadIdx.x + first, own + first, true);
    }
  }

  TIDE_INLINE void fetch(Stage &stage, unsigned task, int top) const {
    const T *from = keys + uint64_t(task) * (KEY_ROWS * state_size) + top;
    T *to = &stage.keys.at[threadIdx.x / ACROSS][threadIdx.x % ACROSS * VECTOR];
    UNROLL for (int row = 0; row < KEY_ROWS; row += DOWN) {
      if (KEY_ROWS % DOWN == 0 || row + threadIdx.x / ACROSS < KEY_ROWS)
        copy_async(to + row * (D + VECTOR), from + row * i64(state_size), true);
    }
    fetch_whole(stage.mix, mix + uint64_t(task) * sizeof(Mix));
    fetch_whole(stage.factors, factors + (uint64_t(task) * state_size + top) * sizeof(float));
  }
};

// Stores a lane's columns of a state as rows, in the order of `checkpoint_place`.
TIDE_INLINE void store_checkpoint(T *to, const State &state, int state_size, int columns) {
  UNROLL for (int lower = 0; lower < 2; lower++) {
    UNROLL for (int block = 0; block < D / 8; block += 4) {
      float values[8];
      UNROLL for (int i = 0; i < 8; i++) values[i] = state[block + i / 2][2 * lower + i % 2];
      if (own_column(lower) < columns)
        store<T>(to + own_column(lower) * state_size + checkpoint_place(lane_column()), 8 * block, values);
    }
  }
}

KERNEL(delta_scan, delta_mma_scan_params, WARPS *WARP, MIN_BLOCKS) {
  extern __shared__ Stage stages[];
  const delta_chunks &in = p.chunks;
  int left = blockIdx.x % p.slices * SLICE, head = blockIdx.x / p.slices % in.heads;
  int sequence = blockIdx.x / p.slices / in.heads, warp = uniform(threadIdx.x / WARP), column = left + 16 * warp;
  linear_sequence s = linear_sequence_at(&in.sequences, sequence);
  int state_size = BANDED ? in.state_size : D, bands = state_size / D, visits_each = BANDED ? 2 * bands : 1;
  int chunks = (s.length + CHUNK - 1) / CHUNK, visits = chunks * visits_each;
  i64 first = first_piece(in.sequences, sequence, s), out_offset = linear_row_offset(&p.out, &s, 0, head) + column;
  unsigned first_task = unsigned(first * (PIECE / CHUNK) * in.heads + head);
  Sources sources(in);
  const T *values_from = row_of<T>(p.values, s, 0, head) + left;

  auto chunk_of = [&](int visit) { return REVERSE ? chunks - 1 - visit / visits_each : visit / visits_each; };
  auto fetch_visit = [&](int visit, Stage &stage) {
    if (visit < visits) {
      int row = chunk_of(visit) * CHUNK;
      sources.fetch(stage, first_task + chunk_of(visit) * unsigned(in.heads), visit % bands * D);
      stage.values.fetch(values_from + row * p.values.row, p.values.row, s.length - row, in.value_size - left);
    }
    commit_copies();
  };

  for (int visit = 0; visit < STAGES - 1; visit++) fetch_visit(visit, stages[visit]);
  State state = {};
  if (!BANDED) move_state<false>(state, p, p.initial, sequence, head, column);
  Output errors, out;
  Tokens written;
  for (int visit = 0, slot = 0, spare = STAGES - 1; visit < visits; visit++) {
    const Stage &stage = stages[slot];
    int chunk = chunk_of(visit), phase = visit % visits_each, top = phase % bands * D;
    bool reads = phase < bands, writes = !BANDED || !reads;
    tide_heads band = p.final;
    band.data = static_cast<float *>(band.data) + top * band.stride[2];
    Results band_sizes = {p.out, p.size - top, p.value_size};
    UNROLL for (int i = 0; i < D / 2 && BANDED; i++) state[i / 4][i % 4] = 0;
    if (BANDED) move_state<false>(state, band_sizes, band, sequence, head, column);
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads(); // and no warp still uses the spare stage

    Tokens values;
    UNROLL for (int depth = 0; depth < CHUNK; depth += DEPTH)
        load_values(values[depth / DEPTH], stage.values, depth, warp);
    UNROLL for (int i = 0; i < 8 && phase == 0; i++) errors[i / 4][i % 4] = out[i / 4][i % 4] = 0;
    if (reads) read_band(errors, out, state, stage);
    if (!OUTPUT && reads && (REVERSE ? chunk % 2 == 1 || chunk == chunks - 1 : chunk % 2 == 0)) {
      i64 row = ((first + chunk / 2) * in.heads + head) * in.value_size + column;
      store_checkpoint(static_cast<T *>(p.checkpoints) + row * state_size + top, state, state_size,
                       in.value_size - column);
    }
    bool mixes = phase == bands - 1;
    if (mixes) mix_tokens(written, out, errors, values, stage.mix);
    if (writes) write_band(state, written, values, stage);
    if (mixes && (CORRECTS || PASS != DELTA_SCAN_STATES)) {
      int row = chunk * CHUNK;
      Results results = {p.out, 0, 0};
      store_output(results, out, out_offset + row * p.out.row, s.length - row, in.value_size - column);
    }
    if (BANDED && writes) move_state<true>(state, band_sizes, band, sequence, head, column);
    fetch_visit(visit + STAGES - 1, stages[spare]); // while the last products finish
    spare = slot, slot = slot == STAGES - 1 ? 0 : slot + 1;
  }
  if (!BANDED) move_state<true>(state, p, p.final, sequence, head, column);
}
