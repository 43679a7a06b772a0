// The end of hopper_few_rows.cu: adds up the splits' sums, and runs a BODY as epilogue.cuh does.
//
// A thread has WIDTH columns in some of the rows that its block finishes. Operands with a bit in VECTORS move whole.
// SQUARES and SCALED are the two halves of a norm between two products: see `squares` in product.h.
#pragma once
#include "kernels/common/hopper.cuh"
#include "kernels/elementwise/math.cuh"
#include "kernels/matmul/params.h"

constexpr int MULTIPLIERS = GROUPS * WARPGROUP, TILE = GROUPS * GROUP_ROWS / PRODUCTS, WIDTH = FEW_ROWS_WIDTH;
constexpr int OWN_ROWS = (X_ROWS + SPLITS - 1) / SPLITS, ROWS_AT_ONCE = MULTIPLIERS / (TILE / WIDTH);

// A block's part of the work. It finishes every SPLITS-th of the tile's rows.
struct Place {
  int left, top, split;

  TIDE_INLINE int row_in_tile(int own) const { return own * SPLITS + split; }
  TIDE_INLINE bool has(const hopper_few_rows_params &p, int own) const {
    return row_in_tile(own) < min(p.rows - top, p.tile_rows);
  }
};

using TileSums = float[X_ROWS][GROUPS * GROUP_ROWS + 4]; // padded, to spread a column over the banks

// Finds what the norm would have multiplied each row by, while the first rows of x are on their way. A warp that did
// so beside the main loop took longer than that loop.
TIDE_INLINE void measure_rows(const hopper_few_rows_params &p, Place at, float (&scales)[OWN_ROWS]) {
  constexpr int EACH = MULTIPLIERS / OWN_ROWS, TEAM = EACH >= 16 ? 16 : EACH >= 4 ? 4 : EACH >= 2 ? 2 : 1;
  constexpr int LOADS = (TEAM < 16 ? 32 : 64) / TEAM; // in flight
  static_assert(EACH > 0);
  int own = threadIdx.x / TEAM;
  const double *of_row = p.x_squares + at.top + (at.has(p, own) ? at.row_in_tile(own) : 0);
  double total = 0, squares[LOADS];
#pragma unroll 1
  for (int first = 0; first < p.parts; first += LOADS * TEAM) {
    UNROLL for (int i = 0; i < LOADS; i++) {
      int part = first + i * TEAM + threadIdx.x % TEAM;
      squares[i] = part < p.parts ? of_row[part * p.rows] : 0;
    }
    __syncwarp(); // or the compiler waits for some before it asks for the rest
    UNROLL for (double square : squares) total += square;
  }
  total = team_sum<TEAM>(total);
  if (own < OWN_ROWS && threadIdx.x % TEAM == 0) scales[own] = FEW_ROWS_HEADROOM * rsqrt(total * p.per_input + p.eps);
}

// A thread's elements of each operand up to K, in one row.
template <int K> struct Elements : Elements<K - 1> {
  using Item = typename Nth<K, DTYPES>::Type;
  Vector<Item, WIDTH> values;

  template <bool STORES> TIDE_INLINE void move(const hopper_few_rows_params &p, int row, int column) {
    Elements<K - 1>::template move<STORES>(p, row, column);
    if (STORES != (K >= INPUTS)) return;
    const few_rows_operand &matrix = p.operand[K];
    Item *stored = static_cast<Item *>(matrix.data) + row * matrix.row_stride;
    if constexpr (VECTORS >> K & 1) {
      auto &whole = *reinterpret_cast<Vector<Item, WIDTH> *>(stored + column);
      (STORES ? whole : values) = STORES ? values : whole;
    } else {
      UNROLL for (int i = 0; i < WIDTH; i++) {
        Item &one = stored[min(column + i, p.outputs - 1) * matrix.column_stride];
        if (!STORES) values.at[i] = one;
        if (STORES && column + i < p.outputs) one = values.at[i];
      }
    }
  }
  template <class From> TIDE_INLINE void set(int i, From from) { values.at[i] = convert<Item>(from); }
};
template <> struct Elements<-1> {
  template <bool> TIDE_INLINE void move(const hopper_few_rows_params &, int, int) {}
};

struct Result : Elements<INPUTS + OUTPUTS - 1> {
  float products[PRODUCTS][WIDTH];

  template <int K> TIDE_INLINE auto input(int i) const {
    if constexpr (K < PRODUCTS)
      return convert<SUM>(products[K][i]);
    else
      return Elements<K - PRODUCTS>::values.at[i];
  }
};

#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) convert<type>(result.input<k>(element))
#define OUTPUT(k, value) static_cast<Elements<INPUTS + k> &>(result).set(element, value);

// It loads a batch of rows before it stores any, as an output may be an input. A thread that lies outside the result
// works on the nearest elements inside, and stores nothing.
struct Finisher {
  static constexpr int PASSES = (OWN_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  static constexpr bool HAS_ROOM = RESIDENT == 1 && INPUTS <= 2; // in its registers
  static constexpr int BATCH = PASSES == 1 ? 1 : (PASSES > 2 && HAS_ROOM) ? 4 : 2;
  const hopper_few_rows_params &p;
  Place at;
  Result results[BATCH];

  TIDE_INLINE int column_in_tile() const { return threadIdx.x % (TILE / WIDTH) * WIDTH; }
  TIDE_INLINE int first_column() const { return min(at.left + column_in_tile(), (p.outputs - 1) / WIDTH * WIDTH); }
  TIDE_INLINE int own_row(int first, int i) const { return first + i * ROWS_AT_ONCE + threadIdx.x / (TILE / WIDTH); }
  TIDE_INLINE int row_in_tile(int own) const { return at.has(p, own) ? at.row_in_tile(own) : 0; }

  TIDE_INLINE void load_batch(int first) {
    UNROLL for (int i = 0; i < BATCH; i++) results[i].move<false>(p, at.top + row_in_tile(own_row(first, i)),
                                                                  first_column());
  }

  TIDE_INLINE void add_splits(float (&total)[WIDTH], const float &own, float scale) const {
    float parts[SPLITS][WIDTH];
    UNROLL for (int split = 0; split < SPLITS; split++)
        load<f32>(parts[split], SPLITS == 1 ? &own : &in_block(split, own), 0);
    UNROLL for (int i = 0; i < WIDTH; i++) {
      total[i] = parts[0][i];
      UNROLL for (int split = 1; split < SPLITS; split++) total[i] += parts[split][i];
      total[i] *= scale;
    }
  }

  TIDE_INLINE void store_squares(const Result &result, int row, bool is_inside) const {
    double total = 0;
    for (auto value : result.Elements<INPUTS>::values.at) total += convert<f64>(value) * convert<f64>(value);
    total = team_sum<FEW_ROWS_PART / WIDTH>(is_inside ? total : 0);
    if (is_inside && column_in_tile() % FEW_ROWS_PART == 0)
      p.squares[i64(first_column() / FEW_ROWS_PART) * p.rows + row] = total;
  }

  // The first batch has been loaded.
  TIDE_INLINE void finish(const TileSums &sums, const float (&scales)[OWN_ROWS]) {
    [[maybe_unused]] constexpr int group = 0;
#pragma unroll 1
    for (int first = 0; at.has(p, first); first += BATCH * ROWS_AT_ONCE) {
      if (first > 0) load_batch(first);
      UNROLL for (int i = 0; i < BATCH; i++) {
        int own = own_row(first, i);
        UNROLL for (int k = 0; k < PRODUCTS; k++)
            add_splits(results[i].products[k], sums[row_in_tile(own)][k * TILE + column_in_tile()],
                       SCALED && at.has(p, own) ? scales[own] : 1);
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        Result &result = results[i];
        int row = at.top + row_in_tile(own_row(first, i));
        UNROLL for (int element = 0; element < WIDTH; element++) {
          [[maybe_unused]] int column = first_column() + element;
          BODY;
        }
        bool is_inside = at.has(p, own_row(first, i)) && at.left + column_in_tile() < p.outputs;
        if (is_inside) result.move<true>(p, row, first_column());
        if (SQUARES) store_squares(result, row, is_inside);
      }
    }
  }
};
