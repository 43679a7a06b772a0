// Runs BODY on each row of its operands: elementwise statements around reductions of the row. This is a softmax:
//
//   Reduction<0, Exponentials<f32>> r;
//   if (!row.pass<0>(EACH { r.next[i] = INPUT(0, f32); }, r)) return;
//   row.pass<1>(EACH { OUTPUT(0, exp(INPUT(0, f32) - r[i].best) / r[i].sum) });
//   row.finish(EACH {});
//
// The first ROUNDS passes reduce. The full-size outputs are stored in LAST_PASS, after each element's last load, so one
// may be an input too. Those of one value a row are set afterwards, in `row.finish(EACH {...})`, which ends every
// body: if rows have one element, it stores all the outputs.
//
// A team of LANES threads owns a row, and a block has TEAMS teams. A team's threads are neighbours, and a vector is
// WIDTH elements of the row. ACROSS is for rows that lie closer in memory than their own elements do: there a vector
// has an element of each of WIDTH rows, which one team owns, and neighbouring threads are of different teams.
//
// A thread loads VECTORS vectors before it uses any. With RESIDENT that is all its share, which stays in registers.
// Otherwise each pass reads the row again, starting where the last one ended, as that part is still in cache;
// and with EVICTS the last pass tells the cache to let go of what it reads and writes.
//
// With SPLIT, blocks take pieces of a row, and each pass is a launch: a block merges the totals that all the pieces
// left in earlier passes, makes its own pass, and leaves its totals. With SUMS_ROWS a team takes many rows, and adds up
// its SUMMED outputs in registers; it has the cache fetch its next row while it works on one.
// Every order of additions is fixed, so results repeat.
#include "kernels/elementwise/math.cuh"
#include "kernels/elementwise/params.h"
#include "kernels/rows/params.h"
#include "kernels/rows/totals.cuh"

constexpr int AXES = ROW_AXES + OUTER_AXES, VECTOR_AXIS = ACROSS ? ROW_AXES : 0;
constexpr int TEAM_ROWS = ACROSS ? WIDTH : 1, THREADS = LANES * TEAMS, LANE_STEP = ACROSS ? TEAMS : 1;
constexpr int LANES_IN_WARP = LANE_STEP >= WARP ? 1 : LANES < WARP / LANE_STEP ? LANES : WARP / LANE_STEP;
constexpr int WARPS = LANES / LANES_IN_WARP; // that a team is spread over

// Axes run from the innermost out, the row's first. The size of VECTOR_AXIS is in vectors.
struct rows_params : rows_range {
  tide_divisor axis[AXES];
  struct {
    void *data;
    i64 stride[AXES];
  } operand[INPUTS + OUTPUTS];
  map_number number[NUMBERS + 1];
};

template <int FIRST, int COUNT> struct Coordinates {
  INDEX along[COUNT];

  TIDE_INLINE Coordinates(const rows_params &p, INDEX index) {
    UNROLL for (int k = 0; k < COUNT - 1; k++) along[k] = divide(index, p.axis[FIRST + k]);
    along[COUNT - 1] = index;
  }
  TIDE_INLINE i64 offset(const i64 *stride, i64 step) const {
    using Offset = Choose<sizeof(INDEX) == 4 && (COUNT > 1 || FIRST > 0), i32, i64>; // a third of the multiplications
    Offset sum = Offset(along[0]) * Offset(FIRST == VECTOR_AXIS ? step * WIDTH : stride[FIRST]);
    UNROLL for (int k = 1; k < COUNT; k++) sum += Offset(along[k]) * Offset(stride[FIRST + k]);
    return sum;
  }
};
using InRow = Coordinates<0, ROW_AXES>;
using OfRow = Coordinates<ROW_AXES, OUTER_AXES>;

// Gives the first team the sum of all the teams' values.
template <class Item> TIDE_INLINE void add_teams(Item (&values)[WIDTH]) {
  __shared__ Item of_thread[WIDTH][THREADS];
  __syncthreads();
  UNROLL for (int i = 0; i < WIDTH; i++) of_thread[i][threadIdx.x] = values[i];
  __syncthreads();
#pragma unroll 1
  for (int other = threadIdx.x + LANES; threadIdx.x < LANES && other < THREADS; other += LANES) {
    UNROLL for (int i = 0; i < WIDTH; i++) values[i] += of_thread[i][other];
  }
}

// One thread's part of operand K. OPERANDS lists them, inputs first. A SINGLE one has one value a row.
template <int K, class Item, int LAYOUT, bool SINGLE> struct Operand {
  using Wide = Choose<is_half<Item> || is_float8<Item>, f32, Item>;
  static constexpr bool IS_INPUT = K < INPUTS;
  Item *row;
  Vector<Item, WIDTH> loaded[VECTORS];
  Wide at[WIDTH] = {}, sums[LAYOUT == ROWS_SUMMED ? VECTORS : 1][WIDTH] = {};

  static TIDE_INLINE i64 step(const rows_params &p) {
    return LAYOUT == ROWS_DENSE ? 1 : LAYOUT == ROWS_REPEATED ? 0 : p.operand[K].stride[VECTOR_AXIS];
  }
  TIDE_INLINE Item *address(const rows_params &p, InRow place) const {
    return row + place.offset(p.operand[K].stride, step(p));
  }
  TIDE_INLINE void load_from(const rows_params &p, const Item *from, int v, bool is_last) {
    if (EVICTS && is_last && LAYOUT == ROWS_DENSE && sizeof loaded[v] == sizeof(uint4)) {
      uint4 words = __ldcs(reinterpret_cast<const uint4 *>(from));
      memcpy(&loaded[v], &words, sizeof loaded[v]);
    } else if constexpr (LAYOUT == ROWS_DENSE) {
      loaded[v] = fetch<Item, WIDTH>(from, 0);
    } else {
      UNROLL for (int i = 0; i < WIDTH; i++) loaded[v].at[i] = from[i * step(p)];
    }
  }
  TIDE_INLINE void store_to(const rows_params &p, Item *to) const {
    if constexpr (LAYOUT == ROWS_DENSE && sizeof(Item) * WIDTH == sizeof(uint4)) { // or the compiler may split it
      Vector<Item, WIDTH> vector = narrow<Item>(at);
      uint4 words;
      memcpy(&words, &vector, sizeof words);
      EVICTS ? __stcs(reinterpret_cast<uint4 *>(to), words) : __stwb(reinterpret_cast<uint4 *>(to), words);
    } else if constexpr (LAYOUT == ROWS_DENSE) {
      store<Item>(to, 0, at);
    } else {
      UNROLL for (int i = 0; i < (SINGLE ? TEAM_ROWS : WIDTH); i++) store_one<Item>(to, i * step(p), at[i]);
    }
  }

  TIDE_INLINE void start(const rows_params &p, OfRow place) {
    row = static_cast<Item *>(p.operand[K].data) + place.offset(p.operand[K].stride, step(p));
    if constexpr (IS_INPUT && SINGLE) load_from(p, row, 0, false), widen(at, loaded[0]);
  }
  TIDE_INLINE void read(const rows_params &p, int v, InRow place, bool is_last) {
    if constexpr (IS_INPUT && !SINGLE) load_from(p, address(p, place), v, is_last);
  }
  TIDE_INLINE void prefetch(const rows_params &p, OfRow next, InRow place) const {
    if constexpr (IS_INPUT && LAYOUT == ROWS_DENSE) {
      i64 offset = next.offset(p.operand[K].stride, 1) + place.offset(p.operand[K].stride, 1);
      if (p.operand[K].stride[ROW_AXES] != 0) tide_prefetch(static_cast<Item *>(p.operand[K].data) + offset);
    }
  }
  TIDE_INLINE void unpack(int v) {
    if constexpr (IS_INPUT && !SINGLE) widen(at, loaded[v]);
  }
  TIDE_INLINE void write(const rows_params &p, int v, InRow place) {
    if constexpr (LAYOUT == ROWS_SUMMED) {
      UNROLL for (int i = 0; i < WIDTH; i++) sums[v][i] += at[i];
    } else if constexpr (!IS_INPUT && !SINGLE) {
      store_to(p, address(p, place));
    }
  }
  TIDE_INLINE void write_single(const rows_params &p) {
    if constexpr (!IS_INPUT && SINGLE) store_to(p, row);
  }
  TIDE_INLINE void write_sums(const rows_params &p, int v, i64 offset, bool wanted) {
    if constexpr (LAYOUT == ROWS_SUMMED) {
      if constexpr (TEAMS > 1) add_teams(sums[v]);
      if (wanted) store<Item>(p.operand[K].data, offset, sums[v]);
    }
  }
};
template <int K, class Item, int LAYOUT, bool SINGLE> TIDE_INLINE auto &operand(Operand<K, Item, LAYOUT, SINGLE> &one) {
  return one;
}

template <int MEMBERS, class Total> TIDE_INLINE void merge_in_warp(Total &total) {
  UNROLL for (int distance = MEMBERS / 2; distance > 0; distance /= 2) {
    constexpr int WORDS = sizeof(Total) / 4;
    uint32_t words[WORDS];
    memcpy(words, &total, sizeof total);
    UNROLL for (int k = 0; k < WORDS; k++) words[k] = __shfl_xor_sync(ALL_LANES, words[k], distance * LANE_STEP);
    Total other;
    memcpy(&other, words, sizeof other);
    total.merge(other);
  }
}

TIDE_INLINE void *room_for_totals() {
  __shared__ i64 room[WARPS * TEAMS * ROWS_TOTAL_BYTES / 8];
  return room;
}

template <class Total> TIDE_INLINE void merge_warps(Total &total, int team, int lane) {
  constexpr int MEMBERS = WARPS < LANES_IN_WARP ? WARPS : LANES_IN_WARP;
  if constexpr (WARPS > 1) {
    Total *of_warp = static_cast<Total *>(room_for_totals()) + team;
    __syncthreads();
    if (lane % LANES_IN_WARP == 0) of_warp[lane / LANES_IN_WARP * TEAMS] = total;
    __syncthreads();
    total = of_warp[lane % MEMBERS * TEAMS];
    for (int warp = MEMBERS; warp < WARPS; warp += MEMBERS) total.merge(of_warp[(warp + lane % MEMBERS) * TEAMS]);
    merge_in_warp<MEMBERS>(total);
  }
}

// The totals of a team's rows. A pass sets `next` for each element of a vector.
template <int SLOT, class Total> struct Reduction {
  static_assert(sizeof(Total) <= ROWS_TOTAL_BYTES);
  Total totals[TEAM_ROWS];
  typename Total::Value next[WIDTH];

  TIDE_INLINE const Total &operator[](int i) const { return totals[i % TEAM_ROWS]; }
  TIDE_INLINE void add(INDEX vector) {
    if constexpr (ACROSS) {
      UNROLL for (int i = 0; i < WIDTH; i++) totals[i].template add<1>({next[i]}, vector);
    } else {
      totals[0].add(next, vector * WIDTH);
    }
  }
  TIDE_INLINE void merge_lanes(int team, int lane) {
    UNROLL for (int i = 0; i < TEAM_ROWS; i++) merge_in_warp<LANES_IN_WARP>(totals[i]);
    UNROLL for (int i = 0; i < TEAM_ROWS; i++) merge_warps(totals[i], team, lane);
  }
  static TIDE_INLINE Total *of_piece(const rows_params &p, i64 row, i64 piece) {
    char *slot = p.totals + SLOT * p.rows * p.pieces * TEAM_ROWS * ROWS_TOTAL_BYTES;
    return reinterpret_cast<Total *>(slot) + (row * p.pieces + piece) * TEAM_ROWS;
  }
  TIDE_INLINE void merge_piece(const rows_params &p, i64 row, i64 piece) {
    UNROLL for (int i = 0; i < TEAM_ROWS; i++) totals[i].merge(of_piece(p, row, piece)[i]);
  }
  TIDE_INLINE void leave_piece(const rows_params &p, i64 row, i64 piece) const {
    UNROLL for (int i = 0; i < TEAM_ROWS; i++) of_piece(p, row, piece)[i] = totals[i];
  }
};

// One thread's share of the work.
template <class... Operands> struct Share : Operands... {
  const rows_params &p;
  int team = ACROSS ? threadIdx.x % TEAMS : threadIdx.x / LANES, lane = threadIdx.x / LANE_STEP % LANES;
  INDEX group = SPLIT ? blockIdx.x % unsigned(p.groups) : blockIdx.x;
  INDEX piece = SPLIT ? blockIdx.x / unsigned(p.groups) : 0;
  INDEX first = piece * p.piece_vectors + lane;
  INDEX end = SPLIT ? tide_min((piece + 1) * p.piece_vectors, p.vectors) : p.vectors;
  INDEX index;
  bool exists; // a team past the last row repeats that one, to keep the barriers whole, and writes nothing

  TIDE_INLINE Share(const rows_params &params) : p(params) {}

  TIDE_INLINE void begin(INDEX wanted) {
    exists = TEAMS == 1 || wanted < INDEX(p.rows), index = exists ? wanted : INDEX(p.rows - 1);
    (Operands::start(p, OfRow(p, index)), ...);
  }

  // Visits COUNT vectors from `from`. Those from WHOLE on may lie past the end. A branch around a load would make the
  // others wait for it, so they load the row's first vector.
  template <int PASS, int COUNT, int WHOLE, class Visit, class... Reductions>
  TIDE_INLINE void batch(INDEX from, Visit visit, Reductions &...reductions) {
    UNROLL for (int v = 0; v < COUNT && (!RESIDENT || SPLIT || PASS == 0); v++) {
      InRow place(p, v < WHOLE || from + v * LANES < end ? from + v * LANES : 0);
      (Operands::read(p, v, place, PASS == LAST_PASS), ...);
      INDEX next = index + p.groups * TEAMS;
      if (SUMS_ROWS && next < INDEX(p.rows)) (Operands::prefetch(p, OfRow(p, next), place), ...);
    }
    UNROLL for (int v = 0; v < COUNT; v++) {
      INDEX vector = from + v * LANES;
      if (v >= WHOLE && vector >= end) continue;
      (Operands::unpack(v), ...);
      UNROLL for (int i = 0; i < WIDTH; i++) visit(i, ACROSS ? vector : vector * WIDTH + i);
      (reductions.add(vector), ...);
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
#pragma unroll 1
      for (int other = lane; other < p.pieces; other += LANES) (reductions.merge_piece(p, index, other), ...);
    }
    (reductions.merge_lanes(team, lane), ...);
    if (!SPLIT || PASS != p.stage || PASS == ROUNDS) return true;
    if (lane == 0 && exists) (reductions.leave_piece(p, index, piece), ...);
    return false;
  }

  template <class Visit> TIDE_INLINE void each(Visit visit) { UNROLL for (int i = 0; i < TEAM_ROWS; i++) visit(i, 0); }

  template <class Visit> TIDE_INLINE void finish(Visit visit) {
    if (lane > 0 || piece > 0 || !exists) return;
    each(visit);
    (Operands::write_single(p), ...);
  }

  TIDE_INLINE void leave_sums() {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      INDEX vector = first + v * LANES;
      (Operands::write_sums(p, v, group * p.length + vector * WIDTH, team == 0 && vector < end), ...);
    }
  }
};

#define EACH [&]([[maybe_unused]] int i, [[maybe_unused]] INDEX column)
#define NUMBER(k, type) (*reinterpret_cast<const type *>(&p.number[k]))
#define INPUT(k, type) convert<type>(operand<k>(row).at[i])
#define OUTPUT(k, value) assign(operand<INPUTS + k>(row).at[i], value);
template <class To, class From> TIDE_INLINE void assign(To &to, From from) { to = convert<To>(from); }

#if MIN_BLOCKS
#define BOUNDS THREADS, MIN_BLOCKS
#else
#define BOUNDS THREADS
#endif
TIDE_INLINE void run_body(const rows_params &p, Share<OPERANDS> &row){BODY}

KERNEL(ENTRY, rows_params, BOUNDS) {
  Share<OPERANDS> row(p);
  INDEX first_row = row.group * TEAMS;
  do {
    row.begin(first_row + row.team);
    run_body(p, row);
    first_row += p.groups * TEAMS;
  } while (SUMS_ROWS && first_row < p.rows);
  if constexpr (SUMS_ROWS) {
    if (!SPLIT || p.stage == LAST_PASS) row.leave_sums();
  }
}
