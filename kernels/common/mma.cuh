// Tiles in shared memory, and one warp's products of them through mma.sync. Sums have the layout of strips.cuh.
// f32 is split into two tf32 parts and multiplied three times, which keeps its accuracy.
// The kernel defines T, the element type, and WARPS, the size of its block.
#pragma once
#include "kernels/common/strips.cuh"

constexpr int VECTOR = 16 / sizeof(T), DEPTH = 2 * VECTOR; // DEPTH: the inner size of one instruction

TIDE_INLINE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Rows are padded by one vector, which spreads a column over all banks. SWIZZLED does that by shuffling the vectors of
// each 128 bytes instead, so that a line of memory arrives in one line of the tile; it is read only through `place`.
template <int ROWS, int COLUMNS, bool SWIZZLED = false> struct alignas(SWIZZLED ? 128 : 16) SharedTile {
  T at[ROWS][COLUMNS + (SWIZZLED ? 0 : VECTOR)];
  static_assert(!SWIZZLED || COLUMNS * sizeof(T) % 128 == 0);

  TIDE_INLINE T *place(int row, int column) const {
    return const_cast<T *>(&at[row][SWIZZLED ? column ^ row % 8 * VECTOR : column]);
  }

  // Starts to copy `rows` rows of `columns`, and zeros beyond. source(r) points at row r.
  template <class Source> TIDE_INLINE void fetch_from(int rows, int columns, Source source) {
    constexpr int THREADS = WARPS * WARP, VECTORS = COLUMNS / VECTOR;
    constexpr int ACROSS = VECTORS % 16 == 0 ? 16 : VECTORS % 8 == 0 ? 8 : 4, DOWN = THREADS / ACROSS;
    UNROLL for (int top = 0; top < ROWS; top += DOWN) {
      int row = top + threadIdx.x / ACROSS;
      if (ROWS % DOWN != 0 && row >= ROWS) break;
      const T *from = source(row);
      UNROLL for (int left = 0; left < VECTORS; left += ACROSS) {
        int column = (left + threadIdx.x % ACROSS) * VECTOR;
        copy_async<SWIZZLED ? 128 : 256>(place(row, column), from + column, row < rows && column < columns);
      }
    }
  }

  TIDE_INLINE void fetch(const T *first, i64 stride, int rows, int columns) {
    fetch_from(rows, columns, [&](int row) { return first + row * stride; });
  }
};

// The two orders in which ldmatrix can take the quarters of a 16-row square: down then across, or across then down.
template <bool TRANSPOSE, bool DOWN_FIRST, class Shared>
TIDE_INLINE void load_square(uint32_t (&to)[4], const Shared &tile, int row, int column) {
  int lane = threadIdx.x % WARP, down = DOWN_FIRST ? lane / 8 % 2 : lane / 16,
      across = DOWN_FIRST ? lane / 16 : lane / 8 % 2;
  load_matrices<TRANSPOSE>(to, shared_address(tile.place(row + 8 * down + lane % 8, column + across * VECTOR)));
}

#define MMA(shape_and_types, sums, a, b0, b1)                                                                          \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

TIDE_INLINE void multiply_add_halves(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16", sums, a, b0, b1);
  if constexpr (is_same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16", sums, a, b0, b1);
}

// The tensor core cuts the last bits off `low`, which is as likely to be of one sign as of the other.
struct Split {
  uint32_t high[4], low[4];
  TIDE_INLINE Split(const uint32_t (&x)[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(__uint_as_float(x[i])));
#else
      high[i] = (x[i] + 0x1000) & 0xffffe000;
#endif
      low[i] = __float_as_uint(__uint_as_float(x[i]) - __uint_as_float(high[i]));
    }
  }
};

// Adds one step of depth to two neighbouring blocks. Tensor cores truncate at every step, so an f32 sum made this way
// must be short. Its two lesser products go to `small`, which may be `sums` itself.
TIDE_INLINE void multiply_add_short(float (*sums)[4], float (*small)[4], const uint32_t (&a)[4],
                                    const uint32_t (&b)[4]) {
  UNROLL for (int side = 0; side < 2; side++) {
    if constexpr (is_half<T>) {
      multiply_add_halves(sums[side], a, b[2 * side], b[2 * side + 1]);
    } else {
      Split x(a), y(b);
      MMA("m16n8k8.row.col.f32.tf32.tf32", small[side], x.low, y.high[2 * side], y.high[2 * side + 1]);
      MMA("m16n8k8.row.col.f32.tf32.tf32", small[side], x.high, y.low[2 * side], y.low[2 * side + 1]);
      MMA("m16n8k8.row.col.f32.tf32.tf32", sums[side], x.high, y.high[2 * side], y.high[2 * side + 1]);
    }
  }
}

// The same for a sum of any length.
TIDE_INLINE void multiply_add(float (*sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  float step[2][4] = {};
  multiply_add_short(is_half<T> ? sums : step, step, a, b);
  UNROLL for (int i = 0; i < 8 && !is_half<T>; i++) sums[i / 4][i % 4] += step[i / 4][i % 4];
}

// sums += a[a_row..] b[b_row..]^T
template <int M, int BLOCKS, int A_ROWS, int B_ROWS, int INNER, bool SWIZZLED>
TIDE_INLINE void multiply_rows(float (&sums)[M][BLOCKS][4], const SharedTile<A_ROWS, INNER> &a, int a_row,
                               const SharedTile<B_ROWS, INNER, SWIZZLED> &b, int b_row) {
  UNROLL for (int depth = 0; depth < INNER; depth += DEPTH) {
    uint32_t x[M][4], y[4];
    UNROLL for (int m = 0; m < M; m++) load_square<false, true>(x[m], a, a_row + 16 * m, depth);
    UNROLL for (int block = 0; block < BLOCKS; block += 2) {
      load_square<false, false>(y, b, b_row + 8 * block, depth);
      UNROLL for (int m = 0; m < M; m++) multiply_add(sums[m] + block, x[m], y);
    }
  }
}

// A square whose rows are the inner dimension. For f32 a lane takes the rows that match its two columns of scores.
template <bool AS_LEFT, class Shared>
TIDE_INLINE void load_columns(uint32_t (&to)[4], const Shared &tile, int row, int column) {
  if constexpr (is_half<T>) {
    load_square<true, !AS_LEFT>(to, tile, row, column);
  } else {
    UNROLL for (int i = 0; i < 4; i++) {
      int down = AS_LEFT ? i / 2 : i % 2, across = AS_LEFT ? i % 2 : i / 2;
      to[i] =
          __float_as_uint(convert<float>(*tile.place(row + lane_column() + down, column + lane_row() + 8 * across)));
    }
  }
}

// sums += a b[b_row.., b_column..], where left(fragment, m, depth) gives a.
template <int INNER, int M, int BLOCKS, class Left, class Shared>
TIDE_INLINE void multiply_columns(float (&sums)[M][BLOCKS][4], Left left, const Shared &b, int b_row, int b_column) {
  UNROLL for (int depth = 0; depth < INNER; depth += DEPTH) {
    uint32_t x[M][4], y[4];
    UNROLL for (int m = 0; m < M; m++) left(x[m], m, depth);
    UNROLL for (int block = 0; block < BLOCKS; block += 2) {
      load_columns<false>(y, b, b_row + depth, b_column + 8 * block);
      UNROLL for (int m = 0; m < M; m++) multiply_add(sums[m] + block, x[m], y);
    }
  }
}

template <int M, int BLOCKS, int SCORE_BLOCKS, class Shared>
TIDE_INLINE void multiply_scores(float (&sums)[M][BLOCKS][4], const float (&scores)[M][SCORE_BLOCKS][4],
                                 const Shared &b, int b_row, int b_column) {
  auto left = [&](uint32_t(&x)[4], int m, int depth) {
    UNROLL for (int i = 0; i < 4; i++) {
      const float *pair = scores[m][depth / 8 + (is_half<T> ? i / 2 : 0)] + 2 * (i % 2);
      x[i] = is_half<T> ? pack<T>(pair[0], pair[1]) : __float_as_uint(pair[i / 2]);
    }
  };
  multiply_columns<8 * SCORE_BLOCKS>(sums, left, b, b_row, b_column);
}
