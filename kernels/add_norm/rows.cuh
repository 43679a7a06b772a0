// How both add_norm kernels walk a row. ROW_THREADS threads own it, and take its vectors of WIDTH elements in turn, so
// that their loads coalesce. With VECTORS above 0, that many for each thread cover the row and stay in registers. A
// wider row has VECTORS 0, and is read again for each pass. If they cover it EXACTLY, no branch lies between a thread's
// vectors, so their loads overlap.
//
// Rows go from the last, which the product before has left in the cache, to the first, which the next one starts with.
#pragma once
#include "kernels/add_norm/params.h"
#include "kernels/common/dropout.cuh"

struct None;
template <class T> constexpr bool given = !is_same<T, None>;

constexpr int BLOCK_ROWS = THREADS / ROW_THREADS, SLOTS = VECTORS > 0 ? VECTORS : 1;
constexpr bool CACHED = VECTORS > 0;
using Values = REAL[WIDTH];

// Calls visit(slot, column) for this thread's vectors.
template <class Visit> TIDE_INLINE void each_vector(const add_norm_params &p, bool active, Visit visit) {
  int first = threadIdx.x % ROW_THREADS * WIDTH;
  if constexpr (CACHED) {
    if (EXACTLY && !active) return;
    UNROLL for (int slot = 0; slot < VECTORS; slot++) {
      if (EXACTLY || (active && first + slot * ROW_THREADS * WIDTH < int(p.columns)))
        visit(slot, first + slot * ROW_THREADS * WIDTH);
    }
  } else {
    for (i64 column = first; active && column < p.columns; column += ROW_THREADS * WIDTH) visit(0, column);
  }
}

template <class T> TIDE_INLINE void load_or(Values &to, const void *base, i64 offset, REAL otherwise) {
  if constexpr (given<T>) {
    load<T>(to, base, offset);
  } else {
    UNROLL for (int i = 0; i < WIDTH; i++) to[i] = otherwise;
  }
}

template <class T> TIDE_INLINE void store_if_given(void *base, i64 offset, const Values &from) {
  if constexpr (given<T>) store<T>(base, offset, from);
}

template <class T>
TIDE_INLINE void load_or_zero(bool present, Values &to, const tide_strided &from, i64 row, i64 column) {
  Vector<T, WIDTH> vector = {};
  if (present) vector = fetch<T, WIDTH>(from.data, row * from.stride[0] + column);
  widen(to, vector);
}

// (x - mean) * scale. The difference may overflow, but not its half, which takes as many instructions and one more
// register. The parallel form's backward has none to spare, and would spill.
TIDE_INLINE REAL normalised(REAL x, REAL mean, REAL scale) {
  if (!CENTRED || given<WEIGHT2>) return (x - mean) * scale;
  return fma(x, REAL(0.5), mean * REAL(-0.5)) * (scale + scale);
}

// Where a row of the sum lies in x and y, and what scales it. Without maps, the flags are constants.
struct RowInfo {
  i64 x_row, y_row;
  bool has_x, has_y;
  REAL row_scale;
};

TIDE_INLINE RowInfo row_info(const add_norm_params &p, i64 row, bool active) {
  RowInfo at = {row, row, true, true, 1};
  if (INPUT_ROWS) at.x_row = active ? p.input_rows[row] : -1, at.has_x = at.x_row >= 0;
  if (OUTPUT_ROWS) at.y_row = active ? p.output_rows[row] : -1, at.has_y = at.y_row >= 0;
  if (ROW_SCALE && active && at.has_x)
    at.row_scale = p.row_scales ? load_one<REAL, REAL>(p.row_scales, at.x_row) : REAL(p.row_scale);
  return at;
}

// The steps from x or x2 to the sum. Each is linear and elementwise, so the gradients take the same ones.
TIDE_INLINE void scale_and_drop_row(Values &values, const add_norm_params &p, const RowInfo &at, i64 column) {
  UNROLL for (int i = 0; ROW_SCALE && i < WIDTH; i++) values[i] *= at.row_scale;
  if (DROPOUT) drop(values, p.dropout, at.x_row * p.columns + column);
}

TIDE_INLINE void scale_columns(Values &values, const add_norm_params &p, i64 column) {
  Values scale;
  load_or<COLUMN_SCALE>(scale, p.column_scale, column, 1);
  UNROLL for (int i = 0; given<COLUMN_SCALE> && i < WIDTH; i++) values[i] *= scale[i];
}

TIDE_INLINE void drop_second(Values &values, const add_norm_params &p, i64 row, i64 column) {
  if (DROPOUT) drop(values, p.dropout, (p.rows + row) * p.columns + column);
}
