// The step before attention's backward: LANES threads find one query's RowTerms, and clear its sums of dq.
#include "kernels/attention/params.h"
#include "kernels/attention/row_terms.cuh"
#include "kernels/common/device.cuh"

KERNEL(attention_prepare, attention_params, 256) {
  constexpr int WIDTH = 16 / sizeof(T);
  i64 index = global_thread() / LANES, token = index / p.heads;
  int head = index - token * p.heads, batch = token / p.queries.rows, query = token - i64(batch) * p.queries.rows;
  int member = threadIdx.x % LANES;
  bool active = batch < (p.queries.offsets ? 1 : int(p.queries.count));
  float mean = 0;
  for (int column = member * WIDTH; active && column < p.value_size; column += LANES * WIDTH) {
    float out[WIDTH], grad[WIDTH];
    load<T>(out, p.out.data, attention_row_offset(&p.out, batch, query, head) + column);
    load<T>(grad, p.grad.data, attention_row_offset(&p.grad, batch, query, head) + column);
    UNROLL for (int i = 0; i < WIDTH; i++) mean += out[i] * grad[i];
  }
  mean = team_sum<LANES>(mean);
  for (int column = member * 4; active && p.dq.data && column < p.head_size; column += LANES * 4)
    static_cast<float4 *>(p.dq.data)[(index * p.head_size + column) / 4] = {};
  if (!active || member > 0) return;
  i64 row = (i64(batch) * p.heads + head) * p.queries.rows + query;
  float2 statistics = static_cast<const float2 *>(p.statistics)[row];
  float lse_grad = p.lse_grad ? static_cast<const float *>(p.lse_grad)[row] : 0, sum = statistics.y;
  static_cast<RowTerms *>(p.row_terms)[row] =
      sum == 0 ? RowTerms{0, {is_half<T> ? INFINITY : 0}}
               : RowTerms{statistics.x, {is_half<T> ? log2f(sum) : 1 / sum}, mean - lse_grad, lse_grad};
}
