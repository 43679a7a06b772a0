// Radix selection by a block of 256 threads or more, a byte at a time from the highest.
#pragma once
#include "kernels/common/device.cuh"

template <class Key> struct Selected {
  Key key;
  int wanted, equal; // how many of the k largest have that key, and how many of all
};

// The k-th largest of the keys, of `bits` bits and at least k in number, that the threads' `each_key` hand to its
// argument.
template <class Key, class Offer> TIDE_INLINE Selected<Key> select_largest(int k, int bits, Offer each_key) {
  constexpr int BINS = 256;
  __shared__ int counts[BINS];
  __shared__ Selected<Key> next;
  Selected<Key> found = {0, k, 0};
  for (int shift = (bits - 1) / 8 * 8; shift >= 0; shift -= 8) {
    if (threadIdx.x < BINS) counts[threadIdx.x] = 0;
    __syncthreads();
    each_key([&](Key key) {
      if (key >> shift >> 8 == found.key) atomicAdd(&counts[key >> shift & (BINS - 1)], 1);
    });
    __syncthreads();
    if (threadIdx.x < WARP) { // each lane takes a run of bins, the first lane the highest
      constexpr int RUN = BINS / WARP;
      int top = BINS - 1 - RUN * threadIdx.x, own = 0;
      UNROLL for (int i = 0; i < RUN; i++) own += counts[top - i];
      int above = own;
      UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, above, distance);
        if (threadIdx.x >= distance) above += earlier;
      }
      above -= own;
      UNROLL for (int i = 0; i < RUN; i++) {
        int count = counts[top - i];
        if (above < found.wanted && found.wanted <= above + count)
          next = {found.key << 8 | Key(top - i), found.wanted - above, count};
        above += count;
      }
    }
    __syncthreads();
    found = next;
  }
  return found;
}
