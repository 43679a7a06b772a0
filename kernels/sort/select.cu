// Keeps the `quota` elements of each tile that would sort first, in their present order, so that a stable sort of what
// is left starts as one of the whole row would. A block holds its tile's THREADS x ITEMS keys in registers.
#include "kernels/sort/keys.cuh"
#include "kernels/sort/select.cuh"

KERNEL(select_in_tiles, sort_params, THREADS, 2) {
  constexpr int TILE = THREADS * ITEMS;
  i64 row = blockIdx.x / unsigned(p.tiles), tile = blockIdx.x % unsigned(p.tiles), first = tile * TILE;
  int count = tide_min(TILE, p.length - first), quota = min(p.quota, count);
  Key keys[ITEMS];
  load_tile(keys, row_of(p, row) + first, count, p.descending);
  UNROLL for (int i = 0; i < ITEMS; i++) keys[i] = key_of(keys[i], !p.descending); // so that the largest are wanted
  auto last = select_largest<Key>(quota, 8 * DIGITS,
                                  [&](auto offer) { UNROLL for (int i = 0; i < ITEMS; i++) offer(keys[i]); });

  __shared__ int of_warp[THREADS / WARP][2];
  int own[2] = {}, above = 0, ties = 0;
  UNROLL for (int i = 0; i < ITEMS; i++) own[0] += keys[i] > last.key, own[1] += keys[i] == last.key;
  team_sums<WARP>(own);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][0] = own[0], of_warp[threadIdx.x / WARP][1] = own[1];
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / WARP; warp++) above += of_warp[warp][0], ties += of_warp[warp][1];

  __shared__ uint16_t chosen[TILE / SORT_MIN_SHRINKAGE]; // gathered first, so that their loads overlap
  UNROLL for (int i = 0; i < ITEMS; i++) {
    unsigned reaching = __ballot_sync(ALL_LANES, keys[i] >= last.key);
    if (!reaching) continue;
    unsigned tied = __ballot_sync(ALL_LANES, keys[i] == last.key);
    int earlier_ties = ties + lanes_before(tied);
    int place = above + lanes_before(reaching ^ tied) + min(earlier_ties, last.wanted);
    if (keys[i] > last.key || (keys[i] == last.key && earlier_ties < last.wanted)) chosen[place] = tile_index<ITEMS>(i);
    above += __popc(reaching ^ tied), ties += __popc(tied);
  }
  __syncthreads();
  for (int place = threadIdx.x; place < quota; place += THREADS)
    emit(p, row, first + chosen[place], tile * p.quota + place);
}
