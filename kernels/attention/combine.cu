// A block merges one query's parts, whose outputs are in `grad` and statistics in `row_terms`. Decoding waits for this,
// so the warps share out the parts, and each asks for its outputs before it knows their weights.
#include "kernels/attention/softmax.cuh"

KERNEL(attention_combine, attention_params, ATTENTION_COMBINE_WARPS *WARP) {
  constexpr int AT_ONCE = ATTENTION_PARTS_AT_ONCE, TURNS = (DV + 4 * WARP - 1) / (4 * WARP);
  __shared__ float4 sums[ATTENTION_COMBINE_WARPS][TURNS * WARP];
  unsigned token = blockIdx.x / p.heads, head = blockIdx.x % p.heads, batch = token / p.queries.rows;
  int query = token - batch * p.queries.rows, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int warps = blockDim.x / WARP;
  i64 count = statistics_per_part(p), row = (i64(batch) * p.heads + head) * p.queries.rows + query;
  const float2 *parts = static_cast<const float2 *>(p.row_terms) + row;

  Vector<f32, 4> values[AT_ONCE][TURNS];
  float2 own; // lane i has the statistics of values[i]
  auto fetch_parts = [&](int first) {
    own = lane < AT_ONCE && first + lane < p.splits ? parts[(first + lane) * count] : float2{};
    UNROLL for (int i = 0; i < AT_ONCE * TURNS; i++) {
      int part = first + i / TURNS, column = 4 * (i % TURNS * WARP + lane);
      bool real = part < p.splits && column < p.value_size;
      values[i / TURNS][i % TURNS] =
          real ? fetch<f32, 4>(p.grad.data, (part * count + blockIdx.x) * p.value_size + column) : Vector<f32, 4>{};
    }
  };
  fetch_parts(warp * AT_ONCE);

  float row_max = -INFINITY, sum = 0;
#pragma unroll 4
  for (int part = lane; part < p.splits; part += WARP) row_max = fmaxf(row_max, parts[part * count].x);
  row_max = team_max<WARP>(row_max);
  auto weight = [&](float2 part) {
    return part.y == 0 ? 0 : part.y * fast_exp2((part.x - row_max) * score_to_log2(p));
  };
  for (int part = lane; part < p.splits; part += WARP) sum += weight(parts[part * count]);
  sum = team_sum<WARP>(sum);

  float out[TURNS][4] = {};
  for (int first = warp * AT_ONCE;;) {
    float own_share = sum == 0 ? 0 : weight(own) / sum;
    UNROLL for (int i = 0; i < AT_ONCE * TURNS; i++) {
      float four[4], share = __shfl_sync(ALL_LANES, own_share, i / TURNS);
      widen(four, values[i / TURNS][i % TURNS]);
      UNROLL for (int c = 0; c < 4; c++) out[i % TURNS][c] += share * four[c];
    }
    if ((first += warps * AT_ONCE) >= p.splits) break;
    fetch_parts(first);
  }
  UNROLL for (int turn = 0; turn < TURNS; turn++) store<f32>(sums[warp], 4 * (turn * WARP + lane), out[turn]);
  __syncthreads();
  for (int column = 4 * threadIdx.x; column < p.value_size; column += 4 * blockDim.x) {
    float total[4] = {}, four[4];
#pragma unroll 4
    for (int from = 0; from < warps; from++) {
      load<f32>(four, sums[from], column);
      UNROLL for (int c = 0; c < 4; c++) total[c] += four[c];
    }
    store<T>(p.out.data, attention_row_offset(&p.out, batch, query, head) + column, total);
  }
  if (threadIdx.x == 0) store_statistics(p, row, 0, row_max, sum);
}
