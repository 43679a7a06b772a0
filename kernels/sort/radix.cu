// A stable radix sort, a byte at a time from the lowest. A block ranks a tile of THREADS x ITEMS elements by one digit,
// and reorders it in shared memory. Indices, of type INDEX, travel along only if INDEXED.
//
// A row that fits a tile stays there for all its digits. A longer one takes one kernel that counts every digit, and
// then a sweep for each, as in Adinets and Merrill's Onesweep: a tile publishes its counts, and adds up those of the
// tiles before it. Tiles are handed out by ticket, so the ones that it waits for have started. A digit that is the same
// throughout a row, as most are in ids, is skipped.
#include "kernels/sort/keys.cuh"

constexpr int BINS = SORT_BINS, WARPS = THREADS / WARP, TILE = THREADS * ITEMS;
static_assert(THREADS >= BINS && TILE < 1 << 16, "each bin has a thread, and counts have 16 bits");

TIDE_INLINE int digit_of(Key bits, bool descending, int digit) {
  return key_of(bits, descending) >> 8 * digit & (BINS - 1);
}

// The sum of the bins before this thread's. The whole block calls it, with a barrier between calls.
template <class Count> TIDE_INLINE Count sum_of_earlier_bins(Count own) {
  __shared__ Count of_warp[WARPS];
  Count sum = own;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    Count earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % WARP >= distance) sum += earlier;
  }
  if (threadIdx.x % WARP == WARP - 1) of_warp[threadIdx.x / WARP] = sum;
  __syncthreads();
  UNROLL for (int warp = 0; warp < BINS / WARP - 1; warp++) sum += warp < threadIdx.x / WARP ? of_warp[warp] : 0;
  return sum - own;
}

// The lanes that have the same bin. Votes are quicker than the match instruction for many different values.
TIDE_INLINE unsigned lanes_with(int bin) {
  unsigned others = 0;
  UNROLL for (int bit = 1; bit < BINS; bit *= 2) {
    bool is_clear = (bin & bit) == 0; // testing for a set bit compiles to twice the instructions
    unsigned clear = __ballot_sync(ALL_LANES, is_clear);
    others |= is_clear ? ~clear : clear;
  }
  return ~others;
}

struct Bin {
  int start, count;
};

// Finds each item's place in the tile by one digit, and gives the first BINS threads their bins.
TIDE_INLINE Bin rank_tile(const Key (&bits)[ITEMS], bool descending, int digit, int (&places)[ITEMS]) {
  __shared__ uint16_t counts[WARPS][BINS];
  uint16_t *of_warp = counts[threadIdx.x / WARP];
  UNROLL for (int bin = 0; bin < BINS; bin += WARP) of_warp[bin + threadIdx.x % WARP] = 0;
  UNROLL for (int i = 0; i < ITEMS; i++) {
    int bin = digit_of(bits[i], descending, digit);
    unsigned peers = lanes_with(bin);
    __syncwarp();
    int seen = of_warp[bin], before = lanes_before(peers);
    __syncwarp();
    if (before == 0) of_warp[bin] = seen + __popc(peers);
    places[i] = (seen + before) * BINS + bin;
  }
  __syncthreads();
  Bin own = {};
  if (threadIdx.x < BINS) {
    UNROLL for (int warp = 0; warp < WARPS; warp++) own.count += counts[warp][threadIdx.x];
  }
  int next = own.start = sum_of_earlier_bins(own.count);
  if (threadIdx.x < BINS) {
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      int count = counts[warp][threadIdx.x];
      counts[warp][threadIdx.x] = next, next += count;
    }
  }
  __syncthreads();
  UNROLL for (int i = 0; i < ITEMS; i++) places[i] = unsigned(places[i]) / BINS + of_warp[places[i] & (BINS - 1)];
  return own;
}

union Stage {
  Key bits[TILE];
  INDEX indices[INDEXED ? TILE : 1];
};

template <class Item> TIDE_INLINE void reorder(Item (&items)[ITEMS], const int (&places)[ITEMS], Item *stage) {
  UNROLL for (int i = 0; i < ITEMS; i++) stage[places[i]] = items[i];
  __syncthreads();
  UNROLL for (int i = 0; i < ITEMS; i++) items[i] = stage[tile_index<ITEMS>(i)];
  __syncthreads();
}

// The bits in which any of a tile's words differs from the leader. It is also a barrier.
TIDE_INLINE Key varying_bits(const Key (&words)[ITEMS], int count, Key leader) {
  Key varying[] = {0};
  UNROLL for (int i = 0; i < ITEMS; i++) varying[0] |= tile_index<ITEMS>(i) < count ? words[i] ^ leader : 0;
  across_team<THREADS>(varying, [](Key a, Key b) { return a | b; });
  return varying[0];
}

#if SWEEPS == 0
KERNEL(sort_tiles, sort_params, THREADS, 1) {
  __shared__ Stage stage;
  Key bits[ITEMS];
  INDEX indices[ITEMS];
  load_tile(bits, row_of(p, blockIdx.x), p.length, p.descending);
  UNROLL for (int i = 0; i < ITEMS; i++) indices[i] = tile_index<ITEMS>(i);
  // Integers' keys vary where their bits do.
  Key varying = is_floating<X> ? LAST_KEY : varying_bits(bits, p.length, row_of(p, blockIdx.x)[0]);
  _Pragma("unroll 1") for (int digit = 0; digit < DIGITS; digit++) {
    if (uint8_t(varying >> 8 * digit) == 0) continue;
    int places[ITEMS];
    rank_tile(bits, p.descending, digit, places);
    reorder(bits, places, stage.bits);
    if (INDEXED) reorder(indices, places, stage.indices);
  }
  UNROLL for (int i = 0; i < ITEMS; i++) {
    i64 to = blockIdx.x * p.kept + tile_index<ITEMS>(i);
    if (tile_index<ITEMS>(i) >= p.kept) break;
    if (p.values) static_cast<Bits *>(p.values)[to] = bits[i];
    if (INDEXED) p.indices[to] = origin_of(p, blockIdx.x, indices[i]);
  }
}
#else
KERNEL(count_digits, sort_params, THREADS, 2) {
  __shared__ unsigned counts[DIGITS * BINS];
  i64 row = blockIdx.x / unsigned(p.tiles), first = blockIdx.x % unsigned(p.tiles) * i64(TILE);
  int count = tide_min(TILE, p.length - first);
  Key keys[ITEMS], leader = key_of(row_of(p, row)[0], p.descending);
  load_tile(keys, row_of(p, row) + first, count, p.descending);
  UNROLL for (int i = 0; i < ITEMS; i++) keys[i] = key_of(keys[i], p.descending);
  for (int bin = threadIdx.x; bin < DIGITS * BINS; bin += THREADS) counts[bin] = 0;
  Key varying = varying_bits(keys, count, leader);
  UNROLL for (int i = 0; i < ITEMS; i++) {
    if (tile_index<ITEMS>(i) >= count) break;
    UNROLL for (int digit = 0; digit < DIGITS; digit++) {
      atomicAdd(&counts[digit * BINS + uint8_t(keys[i] >> 8 * digit)], 1);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicOr(&p.varying[row], uint64_t(varying));
  for (int bin = threadIdx.x; bin < DIGITS * BINS; bin += THREADS)
    if (counts[bin]) atomicAdd(&p.histogram[row * DIGITS * BINS + bin], uint64_t(counts[bin]));
}

// A word of `progress` is a count above a byte that says what it covers. Each sweep's marks exceed the last one's.
TIDE_INLINE int own_mark(int digit) { return 2 * digit + 1; }
TIDE_INLINE int running_mark(int digit) { return 2 * digit + 2; } // the tile, and all before it

// How many of this bin the earlier tiles hold. `word` is this tile's.
TIDE_INLINE i64 look_back(const volatile uint64_t *word, int tile, int digit) {
  constexpr int WINDOW = 4; // loads in flight
  for (i64 sum = 0;; tile -= WINDOW, word -= WINDOW * BINS) {
    uint64_t seen[WINDOW];
    UNROLL for (int i = 1; i <= WINDOW; i++) seen[i - 1] = i <= tile ? word[-i * BINS] : running_mark(digit);
    UNROLL for (int i = 0; i < WINDOW; i++) {
      while (uint8_t(seen[i]) < own_mark(digit)) seen[i] = word[-(i + 1) * BINS];
      sum += seen[i] >> 8;
      if (uint8_t(seen[i]) == running_mark(digit)) return sum;
    }
  }
}

KERNEL(sweep, sort_params, THREADS, 2) {
  __shared__ Stage stage;
  __shared__ INDEX shifts[BINS]; // from a place in the tile to one in the row
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&p.tickets[p.digit], uint64_t(1));
  __syncthreads();
  int row = ticket / unsigned(p.tiles), tile = ticket % unsigned(p.tiles);
  i64 first = i64(tile) * TILE, start = row * p.length;
  int count = tide_min(TILE, p.length - first);

  // A row goes back and forth between the results and the spares, so as to end in the results.
  uint64_t varying = p.varying[row];
  unsigned sweeps = varying == 0;
  UNROLL for (int digit = 0; digit < DIGITS; digit++) sweeps |= (uint8_t(varying >> 8 * digit) != 0) << digit;
  if (!(sweeps >> p.digit & 1)) return;
  bool is_first = p.digit == __ffs(sweeps) - 1, is_last = sweeps >> p.digit == 1;
  bool to_results = __popc(sweeps >> p.digit) % 2;

  Key bits[ITEMS];
  const void *from = is_first ? p.x : to_results ? p.spare_values : p.values;
  load_tile(bits, static_cast<const Bits *>(from) + start + first, count, p.descending);
  int places[ITEMS];
  Bin own = rank_tile(bits, p.descending, p.digit, places);
  // Padding is counted too, but only in the last tile, which nobody reads.
  volatile uint64_t *word = p.progress + (row * p.tiles + tile) * BINS + threadIdx.x;
  if (threadIdx.x < BINS && tile > 0) *word = uint64_t(own.count) << 8 | own_mark(p.digit);
  UNROLL for (int i = 0; i < ITEMS; i++) stage.bits[places[i]] = bits[i];
  i64 before = 0;
  if (tile == 0) // its running counts start from where each bin does
    before = sum_of_earlier_bins(p.histogram[(i64(row) * DIGITS + p.digit) * BINS + threadIdx.x % BINS]);
  if (threadIdx.x < BINS) {
    if (tile > 0) before = look_back(word, tile, p.digit);
    *word = uint64_t(before + own.count) << 8 | running_mark(p.digit);
    shifts[threadIdx.x] = before - own.start;
  }
  __syncthreads();

  Bits *values = static_cast<Bits *>(to_results ? p.values : p.spare_values) + start;
  INDEX targets[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; i++) {
    int place = i * THREADS + threadIdx.x;
    Key moved = stage.bits[place];
    targets[i] = shifts[digit_of(moved, p.descending, p.digit)] + (place < count ? place : 0);
    if (place < count) values[targets[i]] = moved;
  }
  if (!INDEXED) return;
  INDEX *in_results = reinterpret_cast<INDEX *>(p.indices + start);
  INDEX *in_spares = static_cast<INDEX *>(p.spare_indices) + start;
  const INDEX *earlier = (to_results ? in_spares : in_results) + first;
  __syncthreads();
  UNROLL for (int i = 0; i < ITEMS; i++) {
    int index = tile_index<ITEMS>(i);
    stage.indices[places[i]] = index >= count ? 0 : is_first ? INDEX(first + index) : earlier[index];
  }
  __syncthreads();
  UNROLL for (int i = 0; i < ITEMS; i++) {
    int place = i * THREADS + threadIdx.x;
    if (place >= count) break;
    if (is_last)
      p.indices[start + targets[i]] = origin_of(p, row, stage.indices[place]);
    else
      (to_results ? in_results : in_spares)[targets[i]] = stage.indices[place];
  }
}
#endif
