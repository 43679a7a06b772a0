// Random fills, dropout and weighted draws. Each takes a key, which fixes every number that it draws.
#include "kernels/elementwise/copy.h"
#include "kernels/random/params.h"

enum { CHUNK = 512 };

// The type cannot be named T: it may be bool, and NVRTC's own header has a `typename T`.
static void launch(const char *entry, tide_dtype dtype, int64_t variant, int64_t threads, const void *params) {
  tide_kernel kernel = {"kernels/random/random.cu",
                        entry,
                        {TIDE_TYPE("OUT", dtype), TIDE_TYPE("REAL", dtype == TIDE_F64 ? TIDE_F64 : TIDE_F32),
                         TIDE_INT("VARIANT", variant)},
                        .blocks = tide_ceil_div(threads, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, params);
}

typedef struct {
  tide_tensor *target;
  const tide_tensor *x, *key, *uniform;
  int64_t low, high;
  double probability;
} random_args;

// Takes the next key from a generator's state. This runs on the device, so each replay of a graph gets a new one.
static void random_key(const random_args *a, tide_tensor *results) {
  tide_key_of(a->target);
  results[0] = tide_empty_like(a->target, TIDE_I64);
  key_params params = {(tide_key *)a->target->data, (tide_key *)results[0].data};
  if (a->target->device == TIDE_CUDA)
    launch("next_key", TIDE_F32, 0, 1, &params);
  else
    random_advance(&params);
}
TIDE_OP(random_key, random_args, TIDE_PARAMETER("state", target))

static double value_of(int kind, const fill_params *p, tide_bits bits, int which) {
  if (kind == RANDOM_UNIFORM) return random_uniform(random_half(bits, which), p->precision);
  if (kind == RANDOM_INTEGER) return (double)random_integer(p, random_half(bits, which));
  double radius = sqrt(-2 * log(1 - random_uniform(random_half(bits, 0), 53)));
  double angle = 2 * M_PI * random_uniform(random_half(bits, 1), 53);
  return radius * (which ? sin(angle) : cos(angle));
}

static void fill(const random_args *a, int kind) {
  const tide_tensor *out = a->target;
  tide_check_dense(out, "target");
  if (kind != RANDOM_INTEGER && !tide_is_floating(out->dtype))
    tide_fail("dtype must be floating point, got %s", tide_dtype_names[out->dtype]);
  int precision = tide_traits[out->dtype].digits;
  fill_params p = {out->data, tide_key_of(a->key), tide_count(out), a->low, a->high - a->low, precision};
  if (out->device == TIDE_CUDA) {
    launch("random_fill", out->dtype, kind, tide_ceil_div(p.count, 2 * (int64_t)FILL_DRAWS), &p);
    return;
  }
#pragma omp parallel for if (p.count >= TIDE_PARALLEL_WORK)
  for (int64_t first = 0; first < p.count; first += 2) {
    tide_bits bits = tide_philox(*p.key, (uint64_t)first / 2, TIDE_PHILOX_ROUNDS);
    double pair[] = {value_of(kind, &p, bits, 0), value_of(kind, &p, bits, 1)};
    tide_store(tide_element(out, first), out->dtype, 1, pair, tide_min(2, p.count - first));
  }
}

static void uniform(const random_args *a, tide_tensor *results) { (void)results, fill(a, RANDOM_UNIFORM); }
static void normal(const random_args *a, tide_tensor *results) { (void)results, fill(a, RANDOM_NORMAL); }
TIDE_OP_NAMED("rand", uniform, random_args, TIDE_ARG(target), TIDE_ARG(key))
TIDE_OP_NAMED("randn", normal, random_args, TIDE_ARG(target), TIDE_ARG(key))

static void randint(const random_args *a, tide_tensor *results) {
  (void)results;
  if (a->low >= a->high) tide_fail("low must be below high, got %" PRId64 " and %" PRId64, a->low, a->high);
  tide_dtype dtype = a->target->dtype;
  double gapless = ldexp(1, (int)tide_min(tide_traits[dtype].digits, 53)); // the CPU's values pass through a double
  double low = (double)a->low, last = (double)(a->high - 1);
  if (low < -gapless || last > gapless || !tide_holds(dtype, low) || !tide_holds(dtype, last))
    tide_fail("%s cannot hold every integer from %" PRId64 " to %" PRId64, tide_dtype_names[dtype], a->low,
              a->high - 1);
  fill(a, RANDOM_INTEGER);
}
TIDE_OP(randint, random_args, TIDE_ARG(target), TIDE_ARG(key), TIDE_ARG(low), TIDE_ARG(high))

// Its own backward: the same key drops the same places.
static void dropout(const random_args *a, tide_tensor *results) {
  tide_check_floating(a->x, "x");
  tide_dropout rule = tide_dropout_of(a->probability, a->key);
  tide_tensor x = tide_contiguous(a->x), *out = &results[0];
  *out = rule.key ? tide_empty_like(&x, x.dtype) : tide_clone(&x, x.dtype);
  int64_t count = rule.key ? tide_count(&x) : 0;
  if (x.device == TIDE_CUDA) {
    int64_t width = (uintptr_t)x.data % TIDE_VECTOR_BYTES ? 1 : TIDE_DROPOUT_GROUP;
    launch("dropout", x.dtype, width > 1, tide_ceil_div(count, width),
           &(dropout_params){x.data, out->data, count, rule});
    return;
  }
#pragma omp parallel for if (count >= TIDE_PARALLEL_WORK)
  for (int64_t first = 0; first < count; first += CHUNK) {
    double values[CHUNK];
    int64_t run = tide_min(CHUNK, count - first);
    tide_load(values, tide_element(&x, first), x.dtype, 1, run);
    tide_drop(values, run, rule, first);
    tide_store(tide_element(out, first), x.dtype, 1, values, run);
  }
}
TIDE_OP(dropout, random_args, TIDE_ARG(x), TIDE_ARG(probability), TIDE_OPTIONAL(key))

// Picks by weight, given the weights' running sums and one uniform number for each pick.
static void multinomial(const random_args *a, tide_tensor *results) {
  tide_check_dtype(a->x, "cumulative", TIDE_F64);
  tide_check_dtype(a->uniform, "uniform", TIDE_F64);
  if (a->x->rank != 2 || a->uniform->rank != 2 || a->x->shape[0] != a->uniform->shape[0] || a->x->shape[1] == 0)
    tide_fail("cumulative %s must be [rows,choices] with a choice or more, and uniform %s [rows,draws]",
              TIDE_SHAPE_TEXT(a->x), TIDE_SHAPE_TEXT(a->uniform));
  results[0] = tide_empty_like(a->uniform, TIDE_I64);
  draw_params p = {(double *)tide_contiguous(a->x).data,
                   (double *)tide_contiguous(a->uniform).data,
                   (int64_t *)results[0].data,
                   tide_count(a->uniform),
                   a->x->shape[1],
                   a->uniform->shape[1],
                   tide_fault_site_for(a->x->device, "the weights of row %lld of %lld must be finite, at least 0, "
                                                     "and above 0 in enough places to draw from")};
  if (a->x->device == TIDE_CUDA)
    launch("weighted_draw", TIDE_F32, 0, p.count, &p);
  else
    for (int64_t i = 0; i < p.count; i++) random_draw(&p, i);
}
TIDE_OP(multinomial, random_args, TIDE_PARAMETER("cumulative", x), TIDE_ARG(uniform))
