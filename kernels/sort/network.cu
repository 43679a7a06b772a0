// Sorts short rows in registers, by a bitonic network. LANES lanes of a warp share a row, with ITEMS entries each.
// An entry holds its index as well as its key, so no two are equal, and the sort is stable. Padding sorts last.
#include "kernels/sort/keys.cuh"

constexpr int INDEX_BITS = 16;
constexpr bool PACKED = DIGITS < 8; // the index fits beside the key

struct Entry {
  Choose<DIGITS <= 2, uint32_t, uint64_t> word;
  int tail;

  TIDE_INLINE Entry of_lane(int distance) const {
    return {__shfl_xor_sync(ALL_LANES, word, distance), PACKED ? 0 : __shfl_xor_sync(ALL_LANES, tail, distance)};
  }
  TIDE_INLINE int index() const { return PACKED ? word % (1 << INDEX_BITS) : tail; }
  TIDE_INLINE bool precedes(Entry other) const {
    return word < other.word || (word == other.word && tail < other.tail);
  }
};

TIDE_INLINE Entry entry_of(decltype(Entry::word) key, int index) {
  return PACKED ? Entry{key << INDEX_BITS | index, 0} : Entry{key, index};
}

// Orders each pair of places that differ by the bits of `partner`, of which `top` is the highest.
TIDE_INLINE void exchange(Entry (&entries)[ITEMS], int partner, int top) {
  Entry others[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; i++) {
    others[i] = entries[i ^ partner % ITEMS];
    if (top >= ITEMS) others[i] = others[i].of_lane(partner / ITEMS);
  }
  UNROLL for (int i = 0; i < ITEMS; i++) {
    bool upper = top >= ITEMS ? threadIdx.x & top / ITEMS : i & top;
    bool swaps = top < ITEMS && upper ? entries[i].precedes(others[i])
                                      : others[i].precedes(entries[i]) != upper; // one comparison within a lane
    if (swaps) entries[i] = others[i];
  }
}

template <int RUN> TIDE_INLINE void sort_runs(Entry (&entries)[ITEMS]) {
  if constexpr (RUN > 1) {
    sort_runs<RUN / 2>(entries);
    exchange(entries, RUN - 1, RUN / 2);
    UNROLL for (int halvings = 2; halvings < INDEX_BITS; halvings++) {
      if (RUN >> halvings) exchange(entries, RUN >> halvings, RUN >> halvings);
    }
  }
}

KERNEL(sort_short_rows, sort_params, THREADS, 1) {
  i64 row = global_thread() / LANES;
  int lane = threadIdx.x % LANES, length = row < p.rows ? p.length : 0, kept = row < p.rows ? p.kept : 0;
  Entry entries[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; i++) {
    int index = i * LANES + lane;
    Key bits = index < length ? row_of(p, row)[index] : 0;
    entries[i] = entry_of(index < length ? key_of(bits, p.descending) : LAST_KEY, index);
  }
  sort_runs<LANES * ITEMS>(entries);
  UNROLL for (int i = 0; i < ITEMS; i++) {
    if (lane * ITEMS + i < kept) emit(p, row, entries[i].index(), lane * ITEMS + i);
  }
}
