// The steps before and after Hopper's backward. In each, a block takes one tile of queries of one head, but for the
// first few, which see to the tiles of keys.
#include "kernels/attention/hopper_terms.cuh"

constexpr int WARPS = BACKWARD_ROW_WARPS, THREADS = WARPS * WARP, SLICE = BACKWARD_SLICE;

// Fills in one entry of the list of work.
TIDE_INLINE void plan(const backward_params &h, unsigned entry) {
  const attention_params &p = h.attention;
  const backward_schedule &order = h.schedule;
  bool whole = entry < order.whole;
  unsigned tile = whole ? entry : order.whole + (entry - order.whole) / order.splits;
  unsigned piece = whole ? 0 : (entry - order.whole) % order.splits, group = p.heads / p.kv_heads;
  unsigned listed = order.tiles_a_unit + order.tiles_a_unit % 2 * order.paired;
  unsigned before = min(tile / listed / order.units_a_section * order.units_a_section, order.last_section);
  unsigned units = before == order.last_section ? order.units - before : order.units_a_section;
  unsigned place = (tile - before * listed) / units, unit = before + (tile - before * listed) % units;
  unsigned batch = order.units / p.kv_heads;
  if (p.bias.data) unit = unit % batch * p.kv_heads + unit / batch; // those that share a bias run together
  bool second = order.paired && place % 2;
  unsigned number = second ? order.tiles_a_unit - 1 - place / 2 : place >> order.paired;
  backward_work work =
      find_work(p, true, unit / p.kv_heads * order.tiles_a_unit + number, unit % p.kv_heads, KEYS, QUERIES);

  unsigned steps = place < order.tiles_a_unit ? work.steps : 0, splits = whole || steps == 0 ? 1 : order.splits;
  unsigned pieces = max(min(splits, (steps + order.least_steps - 1) / order.least_steps), 1);
  unsigned first_head = 0, heads = group;
  if (order.paired && pieces <= group) { // cut between heads, the pieces of a unit's tiles keep pace
    first_head = i64(piece) * group / pieces, heads = i64(piece + 1) * group / pieces - first_head;
    work.steps = heads * work.steps_a_head;
  } else {
    work.from = piece * (steps / pieces) + min(piece, steps % pieces);
    work.steps = steps / pieces + (piece < steps % pieces);
  }
  if (steps == 0 || piece >= pieces) work.steps = 0;
  work.pieces = pieces, work.head = work.kv_head * group + first_head;
  work.band = order.paired ? heads : 1, work.descends = !second;
  work.partner = order.paired && !second ? entry + (whole ? 1 : order.splits) : 0;
  h.work[entry] = work;
}

// Finds the tile's terms, and clears its sums of dq. A query that is not used gets weights of 0.
TIDE_INLINE void find_terms(const backward_params &h, unsigned number, int head) {
  constexpr int LANES = DV <= 32 ? 4 : DV <= 64 ? 8 : DV <= 128 ? 16 : 32, TURNS = QUERIES * LANES / THREADS;
  const attention_params &p = h.attention;
  int column = threadIdx.x % LANES * 8;
  auto [s, first] = find_tile(p, false, number, QUERIES, false);
  if (first >= max(s.q.owned, 1)) return;

  Vector<T, 8> out[TURNS] = {}, grad[TURNS] = {};
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    int query = first + (turn * THREADS + threadIdx.x) / LANES;
    if (query >= s.q.used || column >= p.value_size) continue;
    out[turn] = fetch<T, 8>(row_at<T>(p.out, s, s.q.start + query, head), column);
    grad[turn] = fetch<T, 8>(row_at<T>(p.grad, s, s.q.start + query, head), column);
  }
  bool used = threadIdx.x < QUERIES && first + threadIdx.x < s.q.used;
  i64 row = attention_statistic_offset(&p, &s, head, first + threadIdx.x), index = query_tile_index(h, s, head, first);
  float2 statistics = used ? static_cast<const float2 *>(p.statistics)[row] : float2{};
  UNROLL for (int i = 0; i < QUERIES * D / 4 && DQ == DQ_SUMMED; i += THREADS) {
    reinterpret_cast<float4 *>(&dq_sums_of(h, index, 0))[i + threadIdx.x] = {};
  }

  __shared__ float means[QUERIES];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    float x[8], y[8], mean = 0;
    widen(x, out[turn]), widen(y, grad[turn]);
    UNROLL for (int i = 0; i < 8; i++) mean += x[i] * y[i];
    mean = team_sum<LANES>(mean);
    if (column == 0) means[(turn * THREADS + threadIdx.x) / LANES] = mean;
  }
  bool sees = statistics.y != 0;
  float offset = sees ? statistics.x * score_to_log2(p) : 0;
  bool huge = __syncthreads_or(fabsf(offset) > HUGE_EXPONENT);
  if (threadIdx.x >= QUERIES) return;
  TileTerms &terms = terms_of_tile(h, index);
  int place = TileTerms::place(threadIdx.x);
  // Finite, so that it can be multiplied by 0.
  terms.log2_sum[place] = sees ? log2f(statistics.y) + (huge ? 0 : offset) : 0x1.fffffep127F;
  terms.lse_grad[place] = sees && p.lse_grad ? load_one<f32, float>(p.lse_grad, row) : 0;
  terms.mean[place] = sees ? means[threadIdx.x] - terms.lse_grad[place] : 0;
  terms.row_max[place] = sees ? statistics.x : 0;
  if (threadIdx.x == 0) terms.huge = huge;
}

// Tiles go in reverse, so that those that are needed first are still in cache.
KERNEL(attention_prepare, backward_params, THREADS) {
  unsigned block = gridDim.x - 1 - blockIdx.x, heads = p.attention.heads, entry = blockIdx.x * THREADS + threadIdx.x;
  if (block < p.query_tiles * heads) return find_terms(p, block / heads, block % heads);
  if (entry == 0) *p.drawn = 0;
  if (entry < p.schedule.entries) plan(p, entry);
}

// A warp adds up one slice of a strip of dk or dv, over the pieces of a tile.
TIDE_INLINE void join_pieces(const backward_params &h, unsigned job) {
  constexpr int SLICES = (D + DV) / SLICE, STRIPS = KEYS / 16;
  const attention_params &p = h.attention;
  int column = job % SLICES * SLICE, strip = job / SLICES % STRIPS * 16;
  unsigned entry = h.schedule.whole + job / SLICES / STRIPS * h.schedule.splits;
  if (entry >= h.schedule.entries) return;
  const backward_work work = h.work[entry];
  if (work.pieces < 2) return;
  float sums[SLICE / 8][4] = {};
  for (int piece = 0; piece < work.pieces; piece += 3) {
    float more[3][SLICE / 8][4] = {};
    UNROLL for (int i = 0; i < 3 * SLICE / 8; i++) {
      if (piece + i / 4 < work.pieces)
        piece_sums_of(h, entry + piece + i / 4, strip).get(column / 8 + i % 4, more[i / 4][i % 4]);
    }
    UNROLL for (int i = 0; i < 3 * SLICE / 2; i++) sums[i / 4 % 4][i % 4] += more[i / 16][i / 4 % 4][i % 4];
  }
  bool of_k = column < D;
  store_strip(of_k ? p.dk : p.dv, work.s, work.s.k, work.first + strip, work.kv_head, of_k ? column : column - D,
              of_k ? p.head_size : p.value_size, sums, of_k ? p.scale_f32 : float(p.dropout.scale));
}

TIDE_INLINE void round_dq(const backward_params &h, unsigned number, int head) {
  constexpr int SHARERS = WARPS / (QUERIES / 16), WIDTH = (D / SLICE + SHARERS - 1) / SHARERS * SLICE;
  const attention_params &p = h.attention;
  auto [s, first] = find_tile(p, false, number, QUERIES, false);
  int warp = threadIdx.x / WARP, strip = warp / SHARERS * 16, column = warp % SHARERS * WIDTH;
  if (first + strip >= s.q.owned) return;
  const StripSums<D> &from = dq_sums_of(h, query_tile_index(h, s, head, first), strip);
  float sums[WIDTH / 8][4] = {};
  UNROLL for (int block = 0; block < WIDTH / 8; block++) {
    if (column + 8 * block < D) from.get(column / 8 + block, sums[block]);
  }
  store_strip(p.dq, s, s.q, first + strip, head, column, p.head_size, sums, p.scale_f32);
}

// Tiles go in reverse, as the last to be summed are still in cache.
KERNEL(attention_finish, backward_params, THREADS) {
  unsigned block = gridDim.x - 1 - blockIdx.x, heads = p.attention.heads;
  if (DQ == DQ_SUMMED && block < p.query_tiles * heads) return round_dq(p, block / heads, block % heads);
  join_pieces(p, blockIdx.x * WARPS + threadIdx.x / WARP);
}
