// Runs BODY on each row of its operands: elementwise statements around reductions of the row. This is a softmax:
//
//   Reduction<0, Exponentials<f32>> r0;
//   if (!row.pass<0>(EACH { r0.next[i] = INPUT(0, f32); }, r0)) return;
//   row.pass<1>(EACH { OUTPUT(0, exp(INPUT(0, f32) - r0.total.best) / r0.total.sum) });
//
// The first ROUNDS passes reduce. The full-size outputs are stored in LAST_PASS, after each element's last load, so one
// may be an input too. Those of one value a row are set afterwards, in `row.finish(EACH {...})`.
//
// A team of LANES threads owns a row, and a block has TEAMS teams. A team's threads are neighbours; but with ACROSS,
// where neighbouring rows are closer in memory than a row's own elements, neighbouring threads take neighbouring rows.
// A thread loads VECTORS vectors of WIDTH elements before it uses any. With RESIDENT that is all its share, which stays
// in registers. Otherwise each pass reads the row again, starting where the last one ended, as that is still in cache.
//
// With SPLIT, blocks take pieces of a row, and each pass is a launch: a block merges the totals that all the pieces
// left in earlier passes, makes its own pass, and leaves its totals. With SUMS_ROWS a team takes many rows, and adds up
// its SUMMED outputs in registers. Every order of additions is fixed, so results repeat.
#include "kernels/elementwise/math.cuh"
#include "kernels/elementwise/params.h"
#include "kernels/rows/params.h"
#include "kernels/rows/totals.cuh"

constexpr int AXES = ROW_AXES + OUTER_AXES, THREADS = LANES * TEAMS, LANE_STEP = ACROSS ? TEAMS : 1;

// Axes run from the innermost out, and the size of the first is in vectors.
struct rows_params : rows_range {
  i64 size[AXES];
  struct {
    void *data;
    i64 stride[AXES];
  } operand[INPUTS + OUTPUTS];
  map_number number[NUMBERS + 1];
};

template <int FIRST, int COUNT> struct Coordinates {
  INDEX along[COUNT];

  TIDE_INLINE Coordinates(const rows_params &p, INDEX index) {
    UNROLL for (int axis = 0; axis < COUNT - 1; axis++) {
      along[axis] = index % INDEX(p.size[FIRST + axis]);
      index /= INDEX(p.size[FIRST + axis]);
    }
    along[COUNT - 1] = index;
  }
  TIDE_INLINE i64 offset(const i64 *stride, i64 innermost_stride) const {
    i64 sum = along[0] * innermost_stride;
    UNROLL for (int axis = 1; axis < COUNT; axis++) sum += along[axis] * stride[FIRST + axis];
    return sum;
  }
};
using InRow = Coordinates<0, ROW_AXES>;
using OfRow = Coordinates<ROW_AXES, OUTER_AXES>;

// One thread's part of operand K. OPERANDS lists them, inputs first.
template <int K, class Item, int LAYOUT> struct Operand {
  using Wide = Choose<is_half<Item>, f32, Item>;
  static constexpr bool IS_INPUT = K < INPUTS, IS_SINGLE = LAYOUT == ROWS_SINGLE;
  Item *row;
  Vector<Item, WIDTH> loaded[VECTORS];
  Wide at[WIDTH] = {}, sums[LAYOUT == ROWS_SUMMED ? VECTORS : 1][WIDTH] = {};

  TIDE_INLINE void start(const rows_params &p, OfRow place) {
    row = static_cast<Item *>(p.operand[K].data) + place.offset(p.operand[K].stride, p.operand[K].stride[ROW_AXES]);
    if constexpr (IS_INPUT && IS_SINGLE) {
      UNROLL for (int i = 0; i < WIDTH; i++) at[i] = convert<Wide>(*row);
    }
  }
  TIDE_INLINE i64 step(const rows_params &p) const {
    return LAYOUT == ROWS_DENSE ? 1 : LAYOUT == ROWS_REPEATED ? 0 : p.operand[K].stride[0];
  }
  TIDE_INLINE Item *vector(const rows_params &p, InRow place) const {
    return row + place.offset(p.operand[K].stride, step(p) * WIDTH);
  }
  TIDE_INLINE void read(const rows_params &p, int v, InRow place) {
    if constexpr (IS_INPUT && LAYOUT == ROWS_DENSE) {
      loaded[v] = fetch<Item, WIDTH>(vector(p, place), 0);
    } else if constexpr (IS_INPUT && !IS_SINGLE) {
      UNROLL for (int i = 0; i < WIDTH; i++) loaded[v].at[i] = vector(p, place)[i * step(p)];
    }
  }
  TIDE_INLINE void unpack(int v) {
    if constexpr (IS_INPUT && !IS_SINGLE) widen(at, loaded[v]);
  }
  TIDE_INLINE void write(const rows_params &p, int v, InRow place) {
    if constexpr (LAYOUT == ROWS_SUMMED) {
      UNROLL for (int i = 0; i < WIDTH; i++) sums[v][i] += at[i];
    } else if constexpr (!IS_INPUT && LAYOUT == ROWS_DENSE) {
      store<Item>(vector(p, place), 0, at);
    } else if constexpr (!IS_INPUT && !IS_SINGLE) {
      UNROLL for (int i = 0; i < WIDTH; i++) store_one<Item>(vector(p, place), i * step(p), at[i]);
    }
  }
  TIDE_INLINE void write_single() {
    if constexpr (!IS_INPUT && IS_SINGLE) store_one<Item>(row, 0, at[0]);
  }
  TIDE_INLINE void write_sums(const rows_params &p, int v, i64 offset) {
    if constexpr (LAYOUT == ROWS_SUMMED) store<Item>(p.operand[K].data, offset, sums[v]);
  }
};
template <int K, class Item, int LAYOUT> TIDE_INLINE auto &operand(Operand<K, Item, LAYOUT> &one) { return one; }

template <int SLOT, class Total> struct Reduction {
  static_assert(sizeof(Total) <= ROWS_TOTAL_BYTES);
  Total total;
  typename Total::Value next[WIDTH];

  TIDE_INLINE Total &of_piece(const rows_params &p, i64 row, i64 piece) {
    return *reinterpret_cast<Total *>(p.totals + ((SLOT * p.rows + row) * p.pieces + piece) * ROWS_TOTAL_BYTES);
  }
};

constexpr int LANES_IN_WARP = LANE_STEP >= WARP ? 1 : LANES < WARP / LANE_STEP ? LANES : WARP / LANE_STEP;

template <int MEMBERS, class Total> TIDE_INLINE void merge_in_warp(Total &total) {
  UNROLL for (int distance = MEMBERS / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(Total) / 4];
    memcpy(words, &total, sizeof total);
    UNROLL for (uint32_t &word : words) word = __shfl_xor_sync(ALL_LANES, word, distance * LANE_STEP);
    Total other;
    memcpy(&other, words, sizeof other);
    total.merge(other);
  }
}

template <class Total> TIDE_INLINE void merge_warps(Total &total, int team, int lane) {
  constexpr int WARPS = LANES / LANES_IN_WARP, MEMBERS = WARPS < LANES_IN_WARP ? WARPS : LANES_IN_WARP;
  if constexpr (WARPS > 1) {
    __shared__ i64 room[(WARPS * TEAMS * sizeof(Total) + 7) / 8];
    Total *of_warp = reinterpret_cast<Total *>(room) + team;
    __syncthreads();
    if (lane % LANES_IN_WARP == 0) of_warp[lane / LANES_IN_WARP * TEAMS] = total;
    __syncthreads();
    total = of_warp[lane % MEMBERS * TEAMS];
    for (int warp = MEMBERS; warp < WARPS; warp += MEMBERS) total.merge(of_warp[(warp + lane % MEMBERS) * TEAMS]);
    merge_in_warp<MEMBERS>(total);
  }
}

template <class... Operands> struct Share : Operands... {
  const rows_params &p;
  int team = ACROSS ? threadIdx.x % TEAMS : threadIdx.x / LANES, lane = threadIdx.x / LANE_STEP % LANES;
  INDEX group = SPLIT ? blockIdx.x % unsigned(p.groups) : blockIdx.x;
  INDEX piece = SPLIT ? blockIdx.x / unsigned(p.groups) : 0;
  INDEX first = piece * p.piece_vectors + lane, end = tide_min((piece + 1) * p.piece_vectors, p.length / WIDTH);
  INDEX index;
  bool exists; // a team past the last row repeats that one, to keep the barriers whole, and writes nothing

  TIDE_INLINE Share(const rows_params &params) : p(params) {}

  TIDE_INLINE void begin(INDEX wanted) {
    exists = wanted < INDEX(p.rows), index = exists ? wanted : INDEX(p.rows - 1);
    (Operands::start(p, OfRow(p, index)), ...);
  }

  // Visits COUNT vectors from `from`. Those from WHOLE on may lie past the end. A branch around a load would make the
  // others wait for it, so they load the row's first vector.
  template <int PASS, int COUNT, int WHOLE, class Visit, class... Reductions>
  TIDE_INLINE void batch(INDEX from, Visit visit, Reductions &...reductions) {
    UNROLL for (int v = 0; v < COUNT; v++) {
      InRow place(p, v < WHOLE || from + v * LANES < end ? from + v * LANES : 0);
      if (!RESIDENT || SPLIT || PASS == 0) (Operands::read(p, v, place), ...);
    }
    UNROLL for (int v = 0; v < COUNT; v++) {
      INDEX vector = from + v * LANES;
      if (v >= WHOLE && vector >= end) continue;
      (Operands::unpack(v), ...);
      UNROLL for (int i = 0; i < WIDTH; i++) visit(i, vector * WIDTH + i);
      (reductions.total.add(reductions.next, vector * WIDTH), ...);
      if (PASS == LAST_PASS && exists) (Operands::write(p, v, InRow(p, vector)), ...);
    }
  }

  template <int PASS, class Visit, class... Reductions> TIDE_INLINE void sweep(Visit visit, Reductions &...reductions) {
    if constexpr (RESIDENT) {
      batch<PASS, VECTORS, WHOLE_VECTORS>(first, visit, reductions...);
    } else {
      INDEX count = first < end ? (end - first + LANES - 1) / LANES : 0, done = 0;
      auto next = [&](int taken) { return first + (PASS % 2 ? count - done - taken : done) * LANES; };
#pragma unroll 1
      for (; done + VECTORS <= count; done += VECTORS)
        batch<PASS, VECTORS, VECTORS>(next(VECTORS), visit, reductions...);
#pragma unroll 1
      for (; VECTORS > 1 && done < count; done++) batch<PASS, 1, 1>(next(1), visit, reductions...);
    }
  }

  // False if the rest is for a later launch.
  template <int PASS, class Visit, class... Reductions> TIDE_INLINE bool pass(Visit visit, Reductions &...reductions) {
    if (!SPLIT || PASS == p.stage) {
      sweep<PASS>(visit, reductions...);
    } else {
      for (int other = lane; other < p.pieces; other += LANES)
        (reductions.total.merge(reductions.of_piece(p, index, other)), ...);
    }
    (merge_in_warp<LANES_IN_WARP>(reductions.total), ...);
    (merge_warps(reductions.total, team, lane), ...);
    if (!SPLIT || PASS != p.stage || PASS == ROUNDS) return true;
    if (lane == 0 && exists) ((reductions.of_piece(p, index, piece) = reductions.total), ...);
    return false;
  }

  template <class Visit> TIDE_INLINE void finish(Visit visit) {
    visit(0, 0);
    if (lane == 0 && piece == 0 && exists) (Operands::write_single(), ...);
  }

  TIDE_INLINE void leave_sums() {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      INDEX vector = first + v * LANES;
      if (vector < end) (Operands::write_sums(p, v, (i64(group) * TEAMS + team) * p.length + vector * WIDTH), ...);
    }
  }
};

#define EACH [&]([[maybe_unused]] int i, [[maybe_unused]] INDEX column)
#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) convert<type>(operand<k>(row).at[i])
#define OUTPUT(k, value) assign(operand<INPUTS + k>(row).at[i], value);
template <class To, class From> TIDE_INLINE void assign(To &to, From from) { to = convert<To>(from); }

TIDE_INLINE void run_body(const rows_params &p, Share<OPERANDS> &row){BODY}

KERNEL(ENTRY, rows_params, THREADS) {
  Share<OPERANDS> row(p);
  INDEX first_row = row.group * TEAMS;
  do {
    row.begin(first_row + row.team);
    run_body(p, row);
    first_row += p.groups * TEAMS;
  } while (SUMS_ROWS && first_row < p.rows);
  if (SUMS_ROWS && (!SPLIT || p.stage == LAST_PASS)) row.leave_sums();
}
