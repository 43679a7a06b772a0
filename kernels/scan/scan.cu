// Running sums. A TEAM, one thread or one warp, walks one piece of one column. The output may be the input.
#include "kernels/common/device.cuh"
#include "kernels/scan/params.h"

KERNEL(scan, scan_params, 256) {
  i64 task = global_thread() / TEAM, inner = task % p.after, piece = task / p.after % p.pieces;
  i64 slab = task / p.after / p.pieces, end = tide_min(p.length, (piece + 1) * p.piece_length);
  if (slab >= p.before) return;
  int member = threadIdx.x % TEAM;
  ACC *totals = static_cast<ACC *>(p.totals), carried = p.out && piece > 0 ? totals[task - p.after] : 0;
  for (i64 start = piece * p.piece_length; start < end; start += TEAM) {
    bool inside = start + member < end;
    i64 at = p.reverse ? p.length - 1 - start - member : start + member;
    ACC sum =
        inside ? load_one<X, ACC>(p.x.data, slab * p.x.stride[0] + at * p.x.stride[1] + inner * p.x.stride[2]) : 0;
    UNROLL for (int distance = 1; distance < TEAM; distance *= 2) {
      ACC earlier = __shfl_up_sync(ALL_LANES, sum, distance);
      if (member >= distance) sum += earlier;
    }
    sum += carried;
    if (inside && p.out) store_one<OUT>(p.out, (slab * p.length + at) * p.after + inner, sum);
    carried = TEAM == 1 ? sum : __shfl_sync(ALL_LANES, sum, TEAM - 1);
  }
  if (!p.out && member == 0) totals[task] = carried;
}
