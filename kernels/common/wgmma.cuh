// Hopper's asynchronous matrix products, 64 rows at a time for a warpgroup. Sums have the layout of strips.cuh.
#pragma once
#include "kernels/common/hopper.cuh"

TIDE_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TIDE_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are left.
template <int PENDING> TIDE_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the use of these sums across the wait before, or their making across the fence after.
template <int BLOCKS> TIDE_INLINE void pin(float (&sums)[BLOCKS][4]) {
  UNROLL for (int i = 0; i < 4 * BLOCKS; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// The assembler, which sees no `pin`, would move a wait up past the work that should hide it. It moves nothing across
// this, which only counts an event for profilers.
TIDE_INLINE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

// The low half of a matrix descriptor: where it starts, and how far apart its panels are. The high half never changes.
template <int ROWS, int COLUMNS> TIDE_INLINE uint32_t describe(const Panels<ROWS, COLUMNS> &tile) {
  return (shared_address(&tile) & 0x3ffff) >> 4 | (ROWS * PANEL_ROW_BYTES >> 4) << 16;
}

template <int ROWS> TIDE_INLINE uint32_t moved_to(uint32_t descriptor, int row, int column) {
  return descriptor + ((column / PANEL * ROWS + row) * PANEL_ROW_BYTES + column % PANEL * 2) / 16;
}

// clang-format off
#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)
#define BLOCK(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define SUMS_8 BLOCK(0)
#define SUMS_16 SUMS_8, BLOCK(1)
#define SUMS_32 SUMS_16, BLOCK(2), BLOCK(3)
#define SUMS_48 SUMS_32, BLOCK(4), BLOCK(5)
#define SUMS_64 SUMS_48, BLOCK(6), BLOCK(7)
#define SUMS_80 SUMS_64, BLOCK(8), BLOCK(9)
#define SUMS_96 SUMS_80, BLOCK(10), BLOCK(11)
#define SUMS_112 SUMS_96, BLOCK(12), BLOCK(13)
#define SUMS_128 SUMS_112, BLOCK(14), BLOCK(15)
#define SUMS_144 SUMS_128, BLOCK(16), BLOCK(17)
#define SUMS_160 SUMS_144, BLOCK(18), BLOCK(19)
#define SUMS_176 SUMS_160, BLOCK(20), BLOCK(21)
#define SUMS_192 SUMS_176, BLOCK(22), BLOCK(23)
#define SUMS_208 SUMS_192, BLOCK(24), BLOCK(25)
#define SUMS_224 SUMS_208, BLOCK(26), BLOCK(27)
#define SUMS_240 SUMS_224, BLOCK(28), BLOCK(29)
#define SUMS_256 SUMS_240, BLOCK(30), BLOCK(31)
#define NAMES_8 "%6, %7, %8, %9"
#define NAMES_16 NAMES_8 ", %10, %11, %12, %13"
#define NAMES_32 NAMES_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define NAMES_48 NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define NAMES_64 NAMES_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define NAMES_80 NAMES_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define NAMES_96 NAMES_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define NAMES_112 NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define NAMES_128 NAMES_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define NAMES_144 NAMES_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define NAMES_160 NAMES_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define NAMES_176 NAMES_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define NAMES_192 NAMES_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define NAMES_208 NAMES_192 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define NAMES_224 NAMES_208 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define NAMES_240 NAMES_224 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define NAMES_256 NAMES_240 ", %126, %127, %128, %129, %130, %131, %132, %133"
#ifndef WGMMA_TYPES
#define WGMMA_TYPES "k16.f32." TEXT_OF(T) "." TEXT_OF(T)
#endif
// The other operands come first, as outputs, so that their numbers do not depend on N. 0x40000040 says: 128-byte
// swizzle, and 1024 bytes from one group of eight rows to the next.
#define WGMMA(N, operands)                                                                                             \
  asm volatile("{.reg .pred adds; .reg .b64 a, b; setp.ne.b32 adds, %5, 0;"                                            \
               "mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%4, 0x40000040};"                                             \
               "wgmma.mma_async.sync.aligned.m64n" #N WGMMA_TYPES " {" NAMES_##N "}, " operands ";}"                   \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+r"(b), "+r"(adds), SUMS_##N)
#define WGMMA_IF(WIDTH, operands) if constexpr (N == WIDTH) WGMMA(WIDTH, operands)
#define WGMMA_ANY_WIDTH(operands)                                                                                      \
  WGMMA_IF(8, operands);                                                                                               \
  WGMMA_IF(16, operands); WGMMA_IF(32, operands); WGMMA_IF(48, operands); WGMMA_IF(64, operands);                      \
  WGMMA_IF(80, operands); WGMMA_IF(96, operands); WGMMA_IF(112, operands); WGMMA_IF(128, operands);                    \
  WGMMA_IF(144, operands); WGMMA_IF(160, operands); WGMMA_IF(176, operands); WGMMA_IF(192, operands);                  \
  WGMMA_IF(208, operands); WGMMA_IF(224, operands); WGMMA_IF(240, operands); WGMMA_IF(256, operands)
// clang-format on

// Along which side of each tile the depth runs. FP8 has only the last form.
enum class Operands {
  ROWS_BY_ROWS,
  ROWS_BY_COLUMNS,
  COLUMNS_BY_ROWS,
  COLUMNS_BY_COLUMNS,
  REGISTERS_BY_ROWS,
  REGISTERS_BY_COLUMNS,
  BYTES
};

// One step of 32 bytes in depth. a0 is a descriptor, or with a1 to a3 a fragment.
template <int N, Operands FORM>
TIDE_INLINE void wgmma(float (*d)[4], uint32_t b, int adds, uint32_t a0, uint32_t a1 = 0, uint32_t a2 = 0,
                       uint32_t a3 = 0) {
  static_assert((N == 8 || N % 16 == 0) && N <= 256);
  if constexpr (FORM == Operands::ROWS_BY_ROWS) {
    WGMMA_ANY_WIDTH("a, b, adds, 1, 1, 0, 0");
  } else if constexpr (FORM == Operands::ROWS_BY_COLUMNS) {
    WGMMA_ANY_WIDTH("a, b, adds, 1, 1, 0, 1");
  } else if constexpr (FORM == Operands::BYTES) {
    WGMMA_ANY_WIDTH("a, b, adds, 1, 1");
  } else if constexpr (FORM == Operands::COLUMNS_BY_ROWS) {
    WGMMA_ANY_WIDTH("a, b, adds, 1, 1, 1, 0");
  } else if constexpr (FORM == Operands::COLUMNS_BY_COLUMNS) {
    WGMMA_ANY_WIDTH("a, b, adds, 1, 1, 1, 1");
  } else if constexpr (FORM == Operands::REGISTERS_BY_ROWS) {
    WGMMA_ANY_WIDTH("{%0, %1, %2, %3}, b, adds, 1, 1, 0");
  } else {
    WGMMA_ANY_WIDTH("{%0, %1, %2, %3}, b, adds, 1, 1, 1");
  }
}

// Starts sums = a[a_row..] b[b_row..]^T.
template <int BLOCKS, int A_ROWS, int B_ROWS, int INNER>
TIDE_INLINE void multiply_rows(float (&sums)[BLOCKS][4], const Panels<A_ROWS, INNER> &a, int a_row,
                               const Panels<B_ROWS, INNER> &b, int b_row = 0) {
  uint32_t left = moved_to<A_ROWS>(describe(a), a_row, 0), right = describe(b);
  UNROLL for (int depth = 0; depth < INNER; depth += 16) wgmma<8 * BLOCKS, Operands::ROWS_BY_ROWS>(
      sums, moved_to<B_ROWS>(right, b_row, depth), depth > 0, moved_to<A_ROWS>(left, 0, depth));
  commit_products();
}

// Starts sums = a[.., a_column..]^T b[.., b_column..], for one panel of each.
template <int INNER, int A_COLUMNS, int B_COLUMNS>
TIDE_INLINE void multiply_columns(float (&sums)[PANEL / 8][4], const Panels<INNER, A_COLUMNS> &a, int a_column,
                                  const Panels<INNER, B_COLUMNS> &b, int b_column) {
  uint32_t left = moved_to<INNER>(describe(a), 0, a_column), right = moved_to<INNER>(describe(b), 0, b_column);
  UNROLL for (int depth = 0; depth < INNER; depth += 16) wgmma<PANEL, Operands::COLUMNS_BY_COLUMNS>(
      sums, moved_to<INNER>(right, depth, 0), depth > 0, moved_to<INNER>(left, depth, 0));
  commit_products();
}

// A warp's strip in half precision, as the left side of a product.
template <int COLUMNS> struct Fragments {
  uint32_t at[COLUMNS / 16][4];

  template <class Tile> TIDE_INLINE void load(const Tile &tile, int strip) {
    UNROLL for (int i = 0; i < COLUMNS / 16; i++) load_matrices<false>(at[i], tile.square_address(strip, i));
  }

  template <int BLOCKS> TIDE_INLINE void take(const float (&scores)[BLOCKS][4], int first_column = 0) {
    UNROLL for (int i = 0; i < 2 * BLOCKS; i++) {
      uint32_t &pair = at[first_column / 16 + i / 4][i % 4];
      pair = pack<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
      asm volatile("" : "+r"(pair)::"memory"); // as `pin` does
    }
  }
};

// Starts sums += a b, or without `adds` sums = a b.
template <int INNER, int N>
TIDE_INLINE void multiply_scores(float (&sums)[N / 8][4], const Fragments<INNER> &a, const Panels<INNER, N> &b,
                                 bool adds) {
  constexpr int WIDTH = N % 128 == 0 ? 128 : 64;
  uint32_t right = describe(b);
  UNROLL for (int step = 0; step < INNER / 16; step++) {
    const uint32_t *x = a.at[step];
    UNROLL for (int column = 0; column < N; column += WIDTH) wgmma<WIDTH, Operands::REGISTERS_BY_COLUMNS>(
        sums + column / 8, moved_to<INNER>(right, 16 * step, column), adds || step > 0, x[0], x[1], x[2], x[3]);
  }
  commit_products();
}
