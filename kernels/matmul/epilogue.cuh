// The frame around an epilogue's BODY: statements for one element, as in elementwise.cu. INPUT(0) is the product, and
// with GATED, INPUT(1) is the second; with SWAP, it is the same one at `column ^ SWAP`, which lies in the same tile.
// OPERANDS lists the other inputs, and then the outputs.
//
// A warp takes a patch of 64 x 64 results at a time. A lane has one vector of columns, in every fourth row.
#pragma once
#include "kernels/elementwise/math.cuh"
#include "kernels/matmul/main_loop.cuh"
#include "kernels/rows/totals.cuh"

constexpr int PRODUCTS = GATED || SWAP ? 2 : 1, PATCHES_ACROSS = TILE_WIDTH / PATCH;
constexpr int BATCH = LOADED_BYTES <= 4 ? 4 : LOADED_BYTES <= 10 ? 2 : 1; // the rows that a lane has in hand

// Where the multiplying warps leave a tile, rounded. Each half has its own barriers.
struct Handover {
  T products[PRODUCT_ROWS][TILE_COLUMNS + WIDTH]; // padded, to spread a column over all banks
  Barrier filled[2], emptied[2];
};

// A lane's place: its first row and column, and how many rows follow, which is none if the column is outside.
struct Place {
  int group, row, column, rows;
};

// With a branch around each access, the compiler would work on one row at a time, and wait on every result.
#define IF_WANTED "{.reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted "
template <class Item> union Words {
  Vector<Item, WIDTH> vector;
  uint32_t at[WIDTH * sizeof(Item) / 4];

  TIDE_INLINE void load_if(int wanted, const Item *from) {
    if constexpr (sizeof at == 8)
      asm volatile(IF_WANTED "ld.global.v2.b32 {%1, %2}, [%3];}" : "+r"(wanted), "+r"(at[0]), "+r"(at[1]) : "l"(from));
    UNROLL for (int i = 0; i + 4 <= sizeof at / 4; i += 4) asm volatile(
        IF_WANTED "ld.global.v4.b32 {%1, %2, %3, %4}, [%5];}" : "+r"(wanted), "+r"(at[i]), "+r"(at[i + 1]),
        "+r"(at[i + 2]), "+r"(at[i + 3]) : "l"(reinterpret_cast<const uint32_t *>(from) + i));
  }
  TIDE_INLINE void store_if(int wanted, Item *to) const {
    if constexpr (sizeof at == 8)
      asm volatile(IF_WANTED "st.global.v2.b32 [%1], {%2, %3};}" ::"r"(wanted), "l"(to), "r"(at[0]), "r"(at[1]));
    UNROLL for (int i = 0; i + 4 <= sizeof at / 4; i += 4) asm volatile(
        IF_WANTED "st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(wanted), "l"(reinterpret_cast<uint32_t *>(to) + i),
        "r"(at[i]), "r"(at[i + 1]), "r"(at[i + 2]), "r"(at[i + 3]));
  }
};

TIDE_INLINE void store_if(int wanted, float *to, float value) {
  asm volatile(IF_WANTED "st.global.f32 [%1], %2;}" ::"r"(wanted), "l"(to), "f"(value));
}

// Over the eight lanes that have a row of the patch.
template <class Combine>
TIDE_INLINE float across_patch(const float (&values)[WIDTH], bool inside, float none, Combine combine) {
  float total = values[0];
  UNROLL for (int i = 1; i < WIDTH; i++) total = combine(total, values[i]);
  total = across_row(inside ? total : none, combine);
  return combine(total, __shfl_xor_sync(ALL_LANES, total, 4));
}

template <int KIND> TIDE_INLINE float row_statistic(float (&values)[WIDTH], bool inside) {
  auto sum = [&] { return across_patch(values, inside, 0, [](float a, float b) { return a + b; }); };
  if (KIND == ROW_SUMS) return sum();
  Exponentials<float> total = {
      across_patch(values, inside, -INFINITY, [](float a, float b) { return extreme<true>(a, b); })};
  if (KIND == ROW_MAXIMA) return total.best;
  UNROLL for (float &value : values) value = total.term(value);
  total.sum = sum();
  return total.logarithm();
}

// A lane's part of operand K. An input's rows are loaded a batch ahead of their use.
template <int K, class Item, int KIND, bool REPEATS, bool IS_SWAPPED> struct Operand {
  static constexpr bool IS_INPUT = K < INPUTS;
  using Loaded = Choose<KIND == PER_ELEMENT, Words<Item>, Item>;
  Item *first;
  unsigned top; // the lane's first row, if the operand repeats
  Loaded now[BATCH], ahead[BATCH] = {};
  Choose<is_half<Item>, f32, Item> at[WIDTH] = {};
  float totals[WIDTH] = {};

  TIDE_INLINE Item *address(const product_params &p, int row) const {
    return moved(first, REPEATS ? int((top + row) % p.operand[K].rows) : row, p.operand[K].row_bytes);
  }

  TIDE_INLINE void start(const product_params &p, Place place) {
    first = static_cast<Item *>(p.operand[K].data);
    if (IS_SWAPPED) place.column ^= SWAP;
    if (REPEATS) top = place.row, place.column %= p.operand[K].columns;
    if (!REPEATS && (KIND == PER_ELEMENT || KIND == PER_ROW)) first = address(p, place.row);
    if (KIND == PER_ELEMENT || KIND == PER_COLUMN || KIND == COLUMN_SUMS) first += place.column;
    if (KIND >= ROW_SUMS) first += i64(place.column / PATCH) * p.rows + place.row;
    if (SCHEDULE == SCHEDULE_ROW_GROUPS && IS_INPUT) first += place.group * p.operand[K].group_stride;
    if constexpr (KIND == PER_COLUMN) {
      if (place.rows > 0) load<Item>(at, first, 0);
    } else if constexpr (KIND == PER_TENSOR) {
      UNROLL for (auto &value : at) assign(value, *first);
    }
  }
  TIDE_INLINE void load_ahead(const product_params &p, int first_row, int rows) {
    UNROLL for (int i = 0; i < BATCH && IS_INPUT; i++) {
      int row = first_row + 4 * i;
      now[i] = ahead[i];
      if constexpr (KIND == PER_ELEMENT) ahead[i].load_if(row < rows, address(p, row));
      if constexpr (KIND == PER_ROW) ahead[i] = row < rows ? *address(p, row) : Item{};
    }
  }
  TIDE_INLINE void unpack(int i) {
    if constexpr (IS_INPUT && KIND == PER_ELEMENT) widen(at, now[i].vector);
    if constexpr (KIND == PER_ROW) {
      UNROLL for (auto &value : at) assign(value, now[i]);
    }
  }
  TIDE_INLINE void write(const product_params &p, int row, bool inside) {
    if constexpr (KIND == COLUMN_SUMS) {
      UNROLL for (int i = 0; i < WIDTH; i++) totals[i] = inside ? totals[i] + at[i] : totals[i];
    } else if constexpr (KIND >= ROW_SUMS) {
      store_if(inside && threadIdx.x % 8 == 0, first + row, row_statistic<KIND>(at, inside));
    } else if constexpr (!IS_INPUT) {
      Words<Item>{narrow<Item>(at)}.store_if(inside, address(p, row));
    }
  }
  TIDE_INLINE void finish(const product_params &p, Place place) {
    if constexpr (KIND == COLUMN_SUMS) {
      UNROLL for (int i = 0; i < 2 * WIDTH; i++) totals[i / 2] += __shfl_xor_sync(ALL_LANES, totals[i / 2], 8 << i % 2);
      if (threadIdx.x % WARP < 8 && place.rows > 0) store<f32>(first, i64(place.row / PATCH) * p.columns, totals);
    }
  }
  template <class To, class From> static TIDE_INLINE void assign(To &to, From from) { to = convert<To>(from); }
  template <class From> TIDE_INLINE void set(int i, From value) { assign(at[i], value); }
};
template <int K, class Item, int KIND, bool REPEATS, bool IS_SWAPPED>
TIDE_INLINE auto &operand(Operand<K, Item, KIND, REPEATS, IS_SWAPPED> &one) {
  return one;
}

template <class... All> struct Patch : All... {
  float products[PRODUCTS][WIDTH];

  template <int K> TIDE_INLINE auto input(int i) {
    if constexpr (K < PRODUCTS)
      return products[K][i];
    else
      return operand<K - PRODUCTS>(*this).at[i];
  }

  template <class Body>
  TIDE_INLINE void finish(const product_params &p, Place place, const T *staged, Barrier &filled, int parity,
                          Body body) {
    int rows = min(place.rows, PATCH), second = GATED ? TILE_WIDTH : (place.column ^ SWAP) - place.column;
    (All::start(p, place), ...);
    (All::load_ahead(p, 0, rows), ...);
    filled.await(parity);
#pragma unroll 1
    for (int first = 0, end = uniform(rows); first < end; first += 4 * BATCH) {
      (All::load_ahead(p, first + 4 * BATCH, rows), ...);
      Vector<T, WIDTH> rounded[BATCH][PRODUCTS];
      UNROLL for (int i = 0; i < BATCH; i++) {
        UNROLL for (int k = 0; k < PRODUCTS; k++) rounded[i][k] =
            fetch<T, WIDTH>(staged, (first + 4 * i) * (TILE_COLUMNS + WIDTH) + k * second);
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        int row = first + 4 * i;
        UNROLL for (int k = 0; k < PRODUCTS; k++) widen(products[k], rounded[i][k]);
        (All::unpack(i), ...);
        UNROLL for (int k = 0; k < WIDTH; k++) body(k, place.group, place.row + row, place.column + k);
        (All::write(p, row, row < rows), ...);
      }
    }
    (All::finish(p, place), ...);
  }
};

#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) convert<type>(operands.input<k>(i))
#define OUTPUT(k, value) operand<INPUTS + k>(operands).set(i, value);

TIDE_INLINE void finish_tiles(const product_params &p, Handover &handover, int warp) {
  int lane = threadIdx.x % WARP, parity = 0;
  each_tile(p, [&](const Tile &tile) {
#pragma unroll 1
    for (int own = warp; own < 2 * PATCHES_ACROSS; own += FINISHERS) {
      int half = own / PATCHES_ACROSS;
      int down = half * GROUP_ROWS + lane / 8, across = own % PATCHES_ACROSS * PATCH + lane % 8 * WIDTH;
      Place place = {tile.group, tile.top + down, tile.left + across};
      place.rows = place.column < p.columns ? tile.bottom - place.row : 0;
      Patch<OPERANDS> operands;
      operands.finish(
          p, place, &handover.products[down][across], handover.filled[half], parity,
          [&](int i, [[maybe_unused]] int group, [[maybe_unused]] int row, [[maybe_unused]] int column) { BODY });
      __syncwarp();
      if (lane == 0) handover.emptied[half].arrive();
    }
    parity ^= 1;
  });
}
