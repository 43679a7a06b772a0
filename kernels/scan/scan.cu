// Running sums. LANES threads, one or a warp, walk one piece of one column. The output may be the input.
#include "kernels/common/device.cuh"
#include "kernels/scan/params.h"

KERNEL(scan, scan_params, THREADS) {
  i64 task = global_thread() / LANES, inner = task % p.after, piece = task / p.after % p.pieces;
  i64 slab = task / p.after / p.pieces, end = tide_min(p.length, (piece + 1) * p.piece_length);
  if (slab >= p.before) return;
  int lane = threadIdx.x % LANES;
  ACC *totals = static_cast<ACC *>(p.totals), carry = p.out && piece > 0 ? totals[task - p.after] : 0;
  for (i64 start = piece * p.piece_length; start < end; start += LANES) {
    bool inside = start + lane < end;
    i64 at = p.reverse ? p.length - 1 - start - lane : start + lane;
    ACC sum =
        inside ? load_one<X, ACC>(p.x.data, slab * p.x.stride[0] + at * p.x.stride[1] + inner * p.x.stride[2]) : 0;
    // A Hillis-Steele scan: after the step of distance d, each lane holds the sum of the last 2d elements.
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      ACC earlier = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    sum += carry;
    if (inside && p.out) store_one<OUT>(p.out, (slab * p.length + at) * p.after + inner, sum);
    carry = LANES == 1 ? sum : __shfl_sync(ALL_LANES, sum, LANES - 1);
  }
  if (!p.out && lane == 0) totals[task] = carry;
}
