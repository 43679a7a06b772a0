// Cumulative sums.
#include "kernels/elementwise/copy.h"
#include "kernels/scan/params.h"

enum { MIN_ITERATIONS = 16 }; // of the loop, for a piece to be worth the second pass

static void scan_cpu(const tide_tensor *x, const tide_tensor *out, bool reverse) {
  int64_t length = x->shape[1], after = x->shape[2];
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t column = 0; column < x->shape[0] * after; column++) {
    int64_t slab = column / after, inner = column % after, whole_sum = 0;
    double sum = 0;
    for (int64_t i = 0; i < length; i++) {
      int64_t at = reverse ? length - 1 - i : i, to = (slab * length + at) * after + inner;
      int64_t from = slab * x->stride[0] + at * x->stride[1] + inner * x->stride[2];
      if (out->dtype == TIDE_I64)
        ((int64_t *)out->data)[to] = whole_sum += tide_read_integer(x, from);
      else
        tide_write(out, to, sum += tide_read(x, from));
    }
  }
}

static void scan_gpu(const tide_tensor *x, const tide_tensor *out, bool reverse) {
  int64_t length = x->shape[1], columns = x->shape[0] * x->shape[2];
  int64_t lanes = x->shape[2] < TIDE_WARP / 4 && length > TIDE_WARP / 4 ? TIDE_WARP : 1;
  int64_t pieces =
      tide_max(1, tide_min(tide_full_gpu_threads() / (columns * lanes), length / (lanes * MIN_ITERATIONS)));
  tide_dtype sums = tide_accumulator(x->dtype);
  scan_params params = {tide_strided_of(x),   .before = x->shape[0], .length = length,
                        .after = x->shape[2], .pieces = pieces,      .piece_length = tide_ceil_div(length, pieces),
                        .reverse = reverse};
  tide_kernel kernel = {"kernels/scan/scan.cu",
                        "scan",
                        {TIDE_TYPE("X", x->dtype), TIDE_TYPE("ACC", sums), TIDE_TYPE("OUT", out->dtype),
                         TIDE_INT("LANES", lanes), TIDE_INT("THREADS", TIDE_THREADS)},
                        .blocks = tide_ceil_div(columns * pieces * lanes, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  if (pieces > 1) {
    tide_tensor totals = tide_empty(TIDE_CUDA, sums, TIDE_SHAPE(x->shape[0], pieces, x->shape[2]));
    params.totals = totals.data;
    tide_launch(&kernel, &params);
    scan_gpu(&totals, &totals, false);
  }
  params.out = out->data;
  tide_launch(&kernel, &params);
}

typedef struct {
  const tide_tensor *x;
  int64_t dim;
  bool reverse;
} cumsum_args;

static void cumsum(const cumsum_args *a, tide_tensor *results) {
  tide_tensor x = tide_around(a->x, tide_axis(a->x, "dim", a->dim));
  results[0] = tide_empty_like(a->x, tide_is_floating(x.dtype) ? x.dtype : TIDE_I64);
  if (tide_count(&x) > 0) (x.device == TIDE_CUDA ? scan_gpu : scan_cpu)(&x, &results[0], a->reverse);
}
TIDE_OP(cumsum, cumsum_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -1), TIDE_OPTION(reverse))
