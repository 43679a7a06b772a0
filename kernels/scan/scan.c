// Running sums and products.
#include "kernels/elementwise/copy.h"
#include "kernels/scan/params.h"

enum { RUN_BYTES = 128 }; // of shared memory, for each thread

static void scan_cpu(const tide_tensor *x, const tide_tensor *out, const scan_params *p, int kind, bool reverse) {
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t line = 0; line < p->lines; line++) {
    bool product = kind == SCAN_PRODUCT;
    uint64_t whole = product; // unsigned, to wrap
    double real = product;
    for (int64_t i = 0; i < p->length; i++) {
      int64_t at = (line / p->after * p->length + (reverse ? p->length - 1 - i : i)) * p->after + line % p->after;
      if (out->dtype == TIDE_I64) {
        uint64_t next = (uint64_t)tide_read_integer(x, at);
        ((uint64_t *)out->data)[at] = whole = product ? whole * next : whole + next;
      } else {
        double next = tide_read(x, at);
        tide_write(out, at, real = product ? real * next : kind == SCAN_WEIGHTS && next < 0 ? NAN : real + next);
      }
    }
  }
}

static void scan_gpu(const tide_tensor *x, const tide_tensor *out, scan_params *p, int kind, bool reverse) {
  tide_dtype staged = tide_accumulator(out->dtype);
  int64_t longest_run = RUN_BYTES / tide_dtype_size(staged);
  int64_t fewest_lines = tide_min(tide_power_of_two_above(p->after), TIDE_WARP); // for whole reads across them
  int64_t span = tide_min(tide_power_of_two_above(p->length), TIDE_THREADS * longest_run / fewest_lines);
  int64_t run = tide_min(span, longest_run);
  p->tiles = tide_ceil_div(p->length, span);
  if (p->tiles > 1) {
    int64_t words = p->lines * 2 * p->tiles * SCAN_WORDS;
    p->totals = (uint64_t *)tide_zeros(TIDE_CUDA, TIDE_I64, TIDE_SHAPE(words + 1)).data;
    p->ticket = p->totals + words;
  }
  tide_kernel kernel = {"kernels/scan/scan.cu",
                        "scan",
                        {TIDE_TYPE("X", x->dtype), TIDE_TYPE("ACC", staged), TIDE_TYPE("OUT", out->dtype),
                         TIDE_INT("KIND", kind), TIDE_INT("REVERSE", reverse), TIDE_INT("ACROSS", p->after > 1),
                         TIDE_INT("TILED", p->tiles > 1), TIDE_INT("SPAN", span), TIDE_INT("RUN", run),
                         TIDE_INT("THREADS", TIDE_THREADS)},
                        .blocks = tide_ceil_div(p->lines, TIDE_THREADS * run / span) * p->tiles,
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, p);
}

typedef struct {
  const tide_tensor *x;
  int64_t dim;
  bool reverse;
} scan_args;

static tide_tensor scan(const scan_args *a, int kind) {
  int axis = tide_axis(a->x, "dim", a->dim);
  tide_tensor x = tide_contiguous(a->x);
  tide_tensor out = tide_empty_like(&x, kind == SCAN_WEIGHTS        ? TIDE_F64
                                        : tide_is_floating(x.dtype) ? x.dtype
                                                                    : TIDE_I64);
  if (tide_count(&x) == 0) return out;
  x = tide_around(&x, axis);
  scan_params p = {x.data, out.data, .lines = x.shape[0] * x.shape[2], .length = x.shape[1], .after = x.shape[2]};
  x.device == TIDE_CUDA ? scan_gpu(&x, &out, &p, kind, a->reverse) : scan_cpu(&x, &out, &p, kind, a->reverse);
  return out;
}

static void cumsum(const scan_args *a, tide_tensor *results) { results[0] = scan(a, SCAN_SUM); }
TIDE_OP(cumsum, scan_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -1), TIDE_OPTION(reverse))

static void cumprod(const scan_args *a, tide_tensor *results) { results[0] = scan(a, SCAN_PRODUCT); }
TIDE_OP(cumprod, scan_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -1), TIDE_OPTION(reverse))

// Running sums in f64, which are NaN from the first negative weight on.
static void cumulative_weights(const scan_args *a, tide_tensor *results) { results[0] = scan(a, SCAN_WEIGHTS); }
TIDE_OP(cumulative_weights, scan_args, TIDE_ARG(x), TIDE_ARG(dim))
