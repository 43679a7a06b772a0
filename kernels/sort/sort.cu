// A bitonic sorting network over (key, index) pairs. Steps whose pairs lie within one chunk run in shared memory.
// Padding has the highest key and the highest indices, so it ends up last.
#include "kernels/common/device.cuh"
#include "kernels/sort/params.h"

// Orders the pair that thread `pair` owns. Runs alternate in direction, except the last, which is a whole row.
TIDE_INLINE void exchange(uint64_t *keys, i64 *indices, i64 origin, i64 pair, i64 distance, i64 run, i64 padded) {
  // `distance` is a power of two, so this puts a 0 into that bit of `pair` with no division.
  i64 low = 2 * pair - (pair & (distance - 1)), high = low + distance;
  uint64_t a = keys[low], b = keys[high];
  i64 i = indices[low], j = indices[high];
  bool descending = (origin + low) & run & (padded - 1);
  if ((a != b ? a > b : i > j) == descending) return;
  keys[low] = b, keys[high] = a;
  indices[low] = j, indices[high] = i;
}

TIDE_INLINE uint64_t key_at(const sort_params &p, i64 element) {
  i64 index = element & (p.padded - 1), offset = element / p.padded * p.x.stride[0] + index;
  if (element >= p.count || index >= p.length) return ~0ULL;
  uint64_t key = is_floating<X> ? sort_key_of_real(load_one<X, f64>(p.x.data, offset))
                                : sort_key_of_integer(load_one<X, i64>(p.x.data, offset));
  return p.descending ? ~key : key;
}

KERNEL(sort_within_chunks, sort_params, SORT_THREADS) {
  __shared__ uint64_t keys[SORT_CHUNK];
  __shared__ i64 indices[SORT_CHUNK];
  i64 origin = i64(blockIdx.x) * SORT_CHUNK;
  bool first = p.run == 2;
  for (int i = threadIdx.x; i < SORT_CHUNK; i += SORT_THREADS) {
    keys[i] = first ? key_at(p, origin + i) : p.keys[origin + i];
    indices[i] = first ? (origin + i) & (p.padded - 1) : p.indices[origin + i];
  }
  for (i64 run = p.run; run <= (first ? tide_min(p.padded, SORT_CHUNK) : p.run); run *= 2) {
    for (int distance = tide_min(run, SORT_CHUNK) / 2; distance > 0; distance /= 2) {
      __syncthreads();
      exchange(keys, indices, origin, threadIdx.x, distance, run, p.padded);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SORT_CHUNK && origin + i < p.count; i += SORT_THREADS)
    p.keys[origin + i] = keys[i], p.indices[origin + i] = indices[i];
}

KERNEL(sort_across_chunks, sort_params, SORT_THREADS) {
  exchange(p.keys, p.indices, 0, global_thread(), p.distance, p.run, p.padded);
}
