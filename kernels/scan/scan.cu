// Running sums and products, in one pass over memory.
//
// Tile    A block takes SPAN steps of LINES lines through shared memory, so that it reads and writes them in memory's
//         order: along the lines, or ACROSS them. In between, PARTS threads share a line, each with a RUN of steps.
// Carry   A line's tiles are the leaves of a tree with TEAM branches to a node. A node's last tile publishes its total,
//         and a tile adds up the earlier siblings of each of its ancestors. So waits are only as deep as the tree, and
//         the order of the sums, and with it every bit of the result, is fixed. Tiles are handed out by ticket, so the
//         ones that a block waits for have started.
// Range   A stretch's total can overflow where no result does. So sums are f64, and products have their own exponent.
#include "kernels/common/device.cuh"
#include "kernels/scan/params.h"

constexpr int PARTS = SPAN / RUN, LINES = THREADS / PARTS, TEAM = PARTS < WARP ? PARTS : WARP;
constexpr int PITCH = SPAN + PARTS + (ACROSS && PARTS > 1 ? (WARP + LINES - 1) / LINES : 0); // avoids bank conflicts

template <class Number> struct Plain {
  Number number;
  static TIDE_INLINE Plain of(ACC x) { return {KIND == SCAN_WEIGHTS && x < 0 ? Number(NAN) : Number(x)}; }
  TIDE_INLINE Plain then(Plain next) const {
    return {KIND == SCAN_PRODUCT ? number * next.number : number + next.number};
  }
  TIDE_INLINE ACC value() const { return number; }
};

struct Scaled {
  f64 fraction;
  i64 exponent;
  static TIDE_INLINE Scaled of(f64 x) {
    int exponent = 0;
    f64 fraction = frexp(x, &exponent);
    return {fraction, exponent};
  }
  TIDE_INLINE Scaled then(Scaled next) const {
    Scaled product = of(fraction * next.fraction);
    return {product.fraction, product.exponent + exponent + next.exponent};
  }
  TIDE_INLINE ACC value() const { return ldexp(fraction, int(tide_max(-4096, tide_min(exponent, 4096)))); }
};

using Total = Choose<!is_floating<ACC>, Plain<uint64_t>, Choose<KIND == SCAN_PRODUCT, Scaled, Plain<f64>>>;
constexpr int WORDS = sizeof(Total) / 4;
union Words {
  Total total;
  uint32_t at[WORDS];
};

TIDE_INLINE Total nothing() { return Total::of(KIND == SCAN_PRODUCT); }

TIDE_INLINE Total of_member(Total total, int member) {
  Words words = {total};
  UNROLL for (int i = 0; i < WORDS; i++) words.at[i] = __shfl_sync(ALL_LANES, words.at[i], member & (TEAM - 1), TEAM);
  return words.total;
}

// The total of a team's members up to and including this one.
TIDE_INLINE Total scan_team(Total total) {
  int member = threadIdx.x % TEAM;
  UNROLL for (int distance = 1; distance < TEAM; distance *= 2) {
    Total earlier = of_member(total, member - distance);
    if (member >= distance) total = earlier.then(total);
  }
  return total;
}

// Each word carries its own sign of being written, so no fence is needed.
TIDE_INLINE void publish(volatile uint64_t *to, Total total) {
  Words words = {total};
  UNROLL for (int i = 0; i < WORDS; i++) to[i] = uint64_t(1) << 32 | words.at[i];
}

TIDE_INLINE Total await(const volatile uint64_t *from) {
  Words words;
  for (bool written = false; !written;) {
    written = true;
    UNROLL for (int i = 0; i < WORDS; i++) {
      uint64_t word = from[i];
      words.at[i] = word, written &= word != 0;
    }
  }
  return words.total;
}

// The total of the line's earlier tiles, given this one's. Whole warps call it.
TIDE_INLINE Total carry_into(const scan_params &p, i64 line, unsigned node, Total own) {
  uint64_t *level = p.totals + line * 2 * p.tiles * SCAN_WORDS;
  Total carry = nothing();
  int member = threadIdx.x % TEAM;
  bool exists = line < p.lines, completes = true;
  for (unsigned nodes = p.tiles; node > 0 || completes; node /= TEAM) {
    int siblings = node % TEAM;
    if (completes && exists && member == 0) publish(level + i64(node) * SCAN_WORDS, carry.then(own));
    Total sibling = exists && member < siblings ? await(level + i64(node - siblings + member) * SCAN_WORDS) : nothing();
    carry = of_member(scan_team(sibling), TEAM - 1).then(carry);
    completes &= siblings == TEAM - 1;
    level += i64(nodes) * SCAN_WORDS, nodes /= TEAM;
  }
  return carry;
}

TIDE_INLINE int place_of(unsigned line, unsigned step) { return line * PITCH + step + step / RUN; }

// Visits this thread's elements of a tile in memory's order: with the offset in the tensor, whether that lies inside
// it, and the place in shared memory.
template <class Visit>
TIDE_INLINE void each_element(const scan_params &p, i64 first_line, i64 first_step, Visit visit) {
  constexpr int DIRECTION = REVERSE ? -1 : 1;
  int lines = tide_min(LINES, p.lines - first_line), steps = tide_min(SPAN, p.length - first_step);
  int line = ACROSS ? threadIdx.x % LINES : threadIdx.x / SPAN,
      step = ACROSS ? threadIdx.x / LINES : threadIdx.x % SPAN;
  i64 after = ACROSS ? p.after : 1, slab = (first_line + line) / after, inner = (first_line + line) % after;
  i64 offset = (slab * p.length + (REVERSE ? p.length - 1 : 0) + DIRECTION * (first_step + step)) * after + inner;
  int place = place_of(line, step);
  UNROLL for (int i = 0; i < RUN; i++) {
    int more_lines = ACROSS ? 0 : i * THREADS / SPAN, more_steps = ACROSS ? i * PARTS : i * THREADS % SPAN;
    visit(offset + more_lines * p.length + DIRECTION * more_steps * after,
          more_lines < lines - line && more_steps < steps - step, place + place_of(more_lines, more_steps), i);
  }
}

KERNEL(scan, scan_params, THREADS, 4) {
  __shared__ ACC staged[LINES * PITCH];
  __shared__ Total of_team[THREADS / TEAM], carries[LINES];
  __shared__ unsigned ticket;
  unsigned tile = 0, group = blockIdx.x;
  if constexpr (TILED) {
    if (threadIdx.x == 0) ticket = atomicAdd(p.ticket, uint64_t(1));
    __syncthreads();
    unsigned groups = tide_ceil_div(p.lines, LINES);
    tile = ticket / groups, group = ticket % groups;
  }
  i64 first_line = i64(group) * LINES, first_step = i64(tile) * SPAN;
  X loaded[RUN]; // what lies outside comes after all that is stored
  each_element(p, first_line, first_step, [&](i64 offset, bool inside, int, int i) {
    loaded[i] = inside ? static_cast<const X *>(p.x)[offset] : X{};
  });
  each_element(p, first_line, first_step,
               [&](i64, bool, int place, int i) { staged[place] = convert<ACC>(loaded[i]); });
  __syncthreads();

  int line = threadIdx.x / PARTS, part = threadIdx.x % PARTS;
  volatile ACC *run = staged + place_of(line, part * RUN); // read twice, not kept in registers
  Total total = nothing();
  UNROLL for (int i = 0; i < RUN; i++) total = total.then(Total::of(run[i]));
  total = scan_team(total);
  Total before = of_member(total, part - 1);
  if (part % TEAM == 0) before = nothing();
  total = of_member(total, TEAM - 1);
  if constexpr (PARTS > TEAM) {
    if (part % TEAM == 0) of_team[threadIdx.x / TEAM] = total;
    __syncthreads();
    total = nothing();
    UNROLL for (int team = 0; team < PARTS / TEAM; team++) {
      if (team == part / TEAM) before = total.then(before);
      total = total.then(of_team[line * (PARTS / TEAM) + team]);
    }
  }
  if constexpr (TILED) {
    if (part < TEAM) total = carry_into(p, first_line + line, tile, total);
    if (part == 0) carries[line] = total;
    __syncthreads();
    before = carries[line].then(before);
  }
  UNROLL for (int i = 0; i < RUN; i++) before = before.then(Total::of(run[i])), run[i] = before.value();
  __syncthreads();
  each_element(p, first_line, first_step, [&](i64 offset, bool inside, int place, int) {
    if (inside) store_one<OUT>(p.out, offset, staged[place]);
  });
}
