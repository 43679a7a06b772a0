// A binary search for each value, by one thread.
#include "kernels/sort/keys.cuh"

KERNEL(search, search_params, THREADS) {
  i64 at = global_thread(), low = 0, high = p.length;
  if (at >= p.count) return;
  const Bits *sorted = static_cast<const Bits *>(p.sorted) + at / p.per_row * p.length;
  Key goal = key_of(static_cast<const Bits *>(p.values)[at], false);
  while (low < high) {
    i64 middle = (low + high) / 2;
    Key key = key_of(sorted[middle], false);
    if (key < goal || (p.right && key == goal))
      low = middle + 1;
    else
      high = middle;
  }
  p.out[at] = low;
}
