// Divides a matrix by the scale that its own largest magnitude calls for, and stores it in FORMAT, both row by row and
// column by column. BODY makes its elements, as in kernels/elementwise/elementwise.cu, from INPUTS tensors of DTYPES.
// The body's PARTS outputs are rounded to the type ROUNDING, and lie side by side in the matrix.
//
// Finding the peak first would take a pass of its own. But scales are powers of two, and so seldom change from one step
// to the next. The first launch guesses that the last one still holds, and finds the peak as it goes. The second ends
// at once if the guess was right, and else does the work again. So the results never depend on the guess.
//
// A block takes a tile of 128 x 128. Each thread casts vectors of 8 into shared memory, loading UNROLLED rows before it
// uses any; past the edges it reads valid elements again, and leaves zeros. It then takes 16 rows of 4 bytes, and
// transposes them in registers. So both results are written in runs of 128 bytes. Inputs without a bit in VECTORS are
// read element by element.
#include "kernels/elementwise/math.cuh"
#include "kernels/float8/params.h"
#include "kernels/rows/totals.cuh"

constexpr int TILE = QUANTIZE_TILE, THREADS = QUANTIZE_THREADS, WIDTH = QUANTIZE_WIDTH, LANES = TILE / WIDTH;
constexpr int STEP = THREADS / LANES;                 // rows that a block casts at once
constexpr int RUN = sizeof(uint4), RUNS = TILE / RUN; // bytes that a thread stores at once, and how many make a side
constexpr int WORD = sizeof(uint32_t);
static_assert(THREADS == RUNS * TILE / WORD);

// One row's vector of each of the inputs from 0 to K.
template <int K> struct Inputs : Inputs<K - 1> {
  using Item = typename Nth<K, DTYPES>::Type;
  Vector<Item, WIDTH> loaded;
  Choose<is_floating<Item> && sizeof(Item) < 4, f32, Item> at[WIDTH];

  TIDE_INLINE void read(const quantize_params &p, int row, int column) {
    Inputs<K - 1>::read(p, row, column);
    const Item *first = static_cast<const Item *>(p.input[K].data) + row * p.input[K].stride[0];
    if constexpr (VECTORS >> K & 1) {
      loaded = fetch<Item, WIDTH>(first, column < p.columns ? column : 0);
    } else {
      UNROLL for (int i = 0; i < WIDTH; i++) {
        loaded.at[i] = first[min(column + i, p.columns - 1) * p.input[K].stride[1]];
      }
    }
  }
  TIDE_INLINE void unpack() { Inputs<K - 1>::unpack(), widen(at, loaded); }
};
template <> struct Inputs<-1> {
  TIDE_INLINE void read(const quantize_params &, int, int) {}
  TIDE_INLINE void unpack() {}
};

#define INPUT(k, type) convert<type>(static_cast<Inputs<k> &>(inputs).at[i])
#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define OUTPUT(k, value) values[k][i] = convert<f32>(value);

TIDE_INLINE void compute(f32 (&values)[PARTS][WIDTH], Inputs<INPUTS - 1> &inputs, const quantize_params &p) {
  inputs.unpack();
  UNROLL for (int i = 0; i < WIDTH; i++){BODY} UNROLL for (int part = 0; part < PARTS; part++)
      widen(values[part], narrow<ROUNDING>(values[part]));
}

// Where the hardware's rounding differs from `convert`'s, out of range, the guess was wrong and nothing is kept.
TIDE_INLINE uint32_t pack_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
  uint16_t bits;
  if constexpr (is_same<FORMAT, f8e4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return convert<FORMAT>(high).bits << 8 | convert<FORMAT>(low).bits;
#endif
}

TIDE_INLINE uint32_t pack_word(const f32 *x, f32 factor) {
  return __byte_perm(pack_pair(x[0] * factor, x[1] * factor), pack_pair(x[2] * factor, x[3] * factor), 0x5410);
}

TIDE_INLINE void transpose_square(uint32_t (&words)[WORD]) {
  uint32_t a = __byte_perm(words[0], words[1], 0x5140), b = __byte_perm(words[2], words[3], 0x5140);
  uint32_t c = __byte_perm(words[0], words[1], 0x7362), d = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(a, b, 0x5410), words[1] = __byte_perm(a, b, 0x7632);
  words[2] = __byte_perm(c, d, 0x5410), words[3] = __byte_perm(c, d, 0x7632);
}

// The runs of a row are in another order every 16 rows, which spreads a column over the banks.
TIDE_INLINE uint8_t *tile_byte(int part, unsigned row, unsigned column) {
  alignas(RUN) __shared__ uint8_t tile[PARTS][TILE][TILE];
  return &tile[part][row][column ^ row / RUN * RUN];
}

template <class Bytes> TIDE_INLINE Bytes &in_tile(int part, int row, int column) {
  return *reinterpret_cast<Bytes *>(tile_byte(part, row, column));
}

// Gives the peak of this thread's elements.
TIDE_INLINE f32 cast_tile(const quantize_params &p, int top, int left, f32 factor) {
  int across = threadIdx.x % LANES * WIDTH, present = p.columns - left - across;
  uint64_t mask = present >= WIDTH ? ~0ULL : present > 0 ? (1ULL << 8 * present) - 1 : 0;
  f32 peak = 0;
#pragma unroll 1
  for (int first = threadIdx.x / LANES; first < TILE; first += UNROLLED * STEP) {
    Inputs<INPUTS - 1> inputs[UNROLLED];
    UNROLL for (int u = 0; u < UNROLLED; u++) inputs[u].read(p, min(top + first + u * STEP, p.rows - 1), left + across);
    __syncwarp(); // or the compiler holds loads back
    UNROLL for (int u = 0; u < UNROLLED; u++) {
      f32 values[PARTS][WIDTH];
      compute(values, inputs[u], p);
      uint64_t kept = top + first + u * STEP < p.rows ? mask : 0;
      UNROLL for (int part = 0; part < PARTS; part++) {
        UNROLL for (f32 value : values[part]) peak = extreme<true>(peak, fabs(value));
        in_tile<uint2>(part, first + u * STEP,
                       across) = {pack_word(values[part], factor) & uint32_t(kept),
                                  pack_word(values[part] + WORD, factor) & uint32_t(kept >> 32)};
      }
    }
  }
  return peak;
}

TIDE_INLINE void store_rows(const quantize_params &p, int part, int top, int left) {
  int first = threadIdx.x / RUNS, across = threadIdx.x % RUNS * RUN;
  uint8_t *to = p.by_rows + i64(top + first) * p.row_pitch + part * p.columns + left + across;
  UNROLL for (int down = 0; down < TILE; down += THREADS / RUNS) {
    if (top + first + down < p.rows && left + across < p.columns)
      __stwb(reinterpret_cast<uint4 *>(to + down * p.row_pitch), in_tile<uint4>(part, first + down, across));
  }
}

TIDE_INLINE void store_columns(const quantize_params &p, int part, int top, int left) {
  int first = threadIdx.x % RUNS * RUN, across = threadIdx.x / RUNS * WORD;
  uint32_t squares[RUN / WORD][WORD];
  UNROLL for (int k = 0; k < RUN / WORD; k++) {
    UNROLL for (int i = 0; i < WORD; i++) squares[k][i] = in_tile<uint32_t>(part, first + k * WORD + i, across);
    transpose_square(squares[k]);
  }
  uint8_t *to = p.by_columns + i64(part * p.columns + left + across) * p.column_pitch + top + first;
  UNROLL for (int i = 0; i < WORD; i++) {
    uint4 run = {squares[0][i], squares[1][i], squares[2][i], squares[3][i]};
    if (top + first < p.rows && left + across + i < p.columns)
      __stwb(reinterpret_cast<uint4 *>(to + i * p.column_pitch), run);
  }
}

// For the second launch: the true scale, or 0 if that was the guess. The last block to ask readies the next call.
TIDE_INLINE uint32_t corrected_scale(const quantize_params &p) {
  __shared__ uint32_t answer;
  if (threadIdx.x == 0) {
    volatile quantize_history *history = p.history;
    uint32_t guess = history->scale, scale = scale_for_peak(history->peak, FORMAT::FORMAT);
    answer = scale == guess ? 0 : scale;
    __threadfence();
    if (atomicAdd(&p.history->arrivals, 1U) == gridDim.x - 1) {
      *p.scale = __uint_as_float(scale);
      history->scale = scale, history->peak = 0, history->arrivals = 0;
    }
  }
  __syncthreads();
  return answer;
}

KERNEL(quantize, quantize_params, THREADS, RESIDENT) {
  __shared__ uint32_t peaks[THREADS / WARP];
  uint32_t scale = p.is_second ? corrected_scale(p) : p.history->scale;
  if (p.is_second && scale == 0) return;
  f32 factor = __uint_as_float(scale < 0x7f000000 ? 0x7f000000 - scale : scale); // 1 over a power of two, or NaN
#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    uint32_t down = tile;
    int left = divide(down, p.tiles_across) * TILE, top = down * TILE;
    uint32_t bits = __reduce_max_sync(ALL_LANES, __float_as_uint(cast_tile(p, top, left, factor)));
    if (threadIdx.x % WARP == 0) peaks[threadIdx.x / WARP] = bits;
    __syncthreads();
#pragma unroll 1
    for (int part = 0; part < PARTS && scale != 0; part++) { // with no guess, it only finds the peak
      if (p.by_rows) store_rows(p, part, top, left);
      if (p.by_columns) store_columns(p, part, top, left);
    }
    if (!p.is_second && threadIdx.x == 0) {
      UNROLL for (uint32_t other : peaks) bits = max(bits, other);
      atomicMax(&p.history->peak, bits);
    }
    if (!p.is_second) return; // it has a block for each tile
    __syncthreads();
  }
}
