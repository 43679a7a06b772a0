// Reductions over any dimensions. The order of additions is fixed, so results repeat.
#include "kernels/reduce/reduce.h"

#include "kernels/rows/rows.h"

#define REDUCING(total, outputs)                                                                                       \
  "Reduction<0, " total "> r; if (row.pass<0>(EACH { r.next[i] = INPUT(0, ACC); }, r)) row.finish(EACH { " outputs     \
  " });"
#define SQUARES_BODY(outputs)                                                                                          \
  REDUCING("Squares<ACC, ABOUT_MEAN>",                                                                                 \
           "OUTPUT(0, ROOT ? r[i].root_over(NUMBER(0, ACC)) : r[i].over(NUMBER(0, ACC)))" outputs)

static const char *body_of(const reduction *r) {
  switch (r->kind) {
  case REDUCE_SUM:
    if (r->accumulate) return REDUCING("Sum<ACC>", "OUTPUT(0, r[i].over(1) + INPUT(1, ACC))");
    return r->divisor == 1 ? REDUCING("Sum<ACC>", "OUTPUT(0, r[i].over(1))")
                           : REDUCING("Sum<ACC>", "OUTPUT(0, r[i].over(p.length))");
  case REDUCE_PROD: return REDUCING("Product<ACC>", "OUTPUT(0, r[i].value())");
  case REDUCE_EXPONENTIALS: return REDUCING("Exponentials<ACC>", "OUTPUT(0, r[i].logarithm())");
  case REDUCE_SQUARES: return r->extra.storage ? SQUARES_BODY(" OUTPUT(1, r[i].centre())") : SQUARES_BODY("");
  default:
    if (r->extra.storage) return REDUCING("PlacedExtreme<ACC, IS_MAX>", "OUTPUT(0, r[i].best) OUTPUT(1, r[i].place)");
    return REDUCING("Extreme<ACC, IS_MAX>", "OUTPUT(0, r[i].best)");
  }
}

// Puts the axes in the memory order of the first tensor, with those along which it repeats outermost.
static unsigned sort_axes(tide_tensor *tensors, int count, unsigned chosen) {
  for (int end = 1; end < tensors->rank; end++) {
    for (int axis = end; axis > 0; axis--) {
      if ((uint64_t)tensors->stride[axis - 1] - 1 >= (uint64_t)tensors->stride[axis] - 1) break;
      for (int k = 0; k < count; k++) tensors[k] = tide_transpose(&tensors[k], axis - 1, axis);
      if ((chosen >> axis ^ chosen >> (axis - 1)) & 1) chosen ^= 3U << (axis - 1);
    }
  }
  return chosen;
}

static void reduce_gpu(const reduction *r) {
  tide_dtype sums = r->values.dtype == TIDE_F64 ? TIDE_F64 : tide_accumulator(r->x.dtype);
  if (tide_is_floating(r->values.dtype) && (sums == TIDE_I64 || r->kind == REDUCE_PROD)) sums = TIDE_F64;
  int64_t kept[TIDE_MAX_RANK];
  for (int axis = 0; axis < r->x.rank; axis++) kept[axis] = r->axes >> axis & 1 ? 1 : r->x.shape[axis];
  tide_tensor values = tide_reshape(&r->values, r->x.rank, kept), operands[] = {r->x, values, values};
  if (r->extra.storage) operands[2] = tide_reshape(&r->extra, r->x.rank, kept);
  bool has_places = r->extra.storage && r->kind != REDUCE_SQUARES;
  map_number divisor = map_number_as(sums, r->divisor);
  row_map map = {"reduce",
                 body_of(r),
                 (const tide_define[]){TIDE_TYPE("ACC", sums),
                                       TIDE_INT("IS_MAX", r->kind == REDUCE_MAX),
                                       TIDE_INT("ABOUT_MEAN", r->centred),
                                       TIDE_INT("ROOT", r->root),
                                       {0}},
                 .reductions = 1,
                 .rounds = 1,
                 .light_along = true,
                 .light_across = sums == TIDE_F32 && !has_places && r->kind != REDUCE_SQUARES,
                 .shape = {r->x.rank},
                 .row_axes = has_places ? r->axes : sort_axes(operands, 3, r->axes),
                 .inputs = 1 + r->accumulate,
                 .outputs = r->extra.storage ? 2 : 1,
                 .numbers = 1,
                 .operands = operands,
                 .number = &divisor};
  for (int axis = 0; axis < r->x.rank; axis++) map.shape.at[axis] = operands->shape[axis];
  tide_map_rows(&map);
}

void tide_reduce(const reduction *r) {
  if (tide_count(&r->values) > 0) (r->x.device == TIDE_CUDA ? reduce_gpu : tide_reduce_cpu)(r);
}

void tide_sum_into(const tide_tensor *sums, const tide_tensor *x, bool accumulate) {
  tide_reduce(&(reduction){REDUCE_SUM, *x, 1U << 1, *sums, .divisor = 1, .accumulate = accumulate});
}

typedef struct {
  const tide_tensor *x;
  tide_integers dim;
  bool keepdim, return_indices, centred, root;
  double divisor, correction;
  int dtype;
  tide_tensor *into;
} reduce_args;

static unsigned chosen_axes(const reduce_args *a) {
  if (a->dim.count < 0) return (1U << a->x->rank) - 1;
  unsigned chosen = 0;
  for (int i = 0; i < a->dim.count; i++) {
    int axis = tide_axis(a->x, "dim", a->dim.at[i]);
    if (chosen >> axis & 1) tide_fail("dim names dimension %d twice", axis + 1);
    chosen |= 1U << axis;
  }
  return chosen;
}

// A reduction of x, with the result's shape and the number of elements behind each of its values.
static reduction begin(const reduce_args *a, int kind, tide_integers *shape, int64_t *length) {
  reduction r = {kind, *a->x, chosen_axes(a), .divisor = 1};
  shape->count = 0, *length = 1;
  for (int axis = 0; axis < r.x.rank; axis++) {
    bool chosen = r.axes >> axis & 1;
    if (chosen) *length *= r.x.shape[axis];
    if (a->keepdim || !chosen) shape->at[shape->count++] = chosen ? 1 : r.x.shape[axis];
  }
  return r;
}

static tide_dtype floating_dtype(const tide_tensor *x) { return tide_is_floating(x->dtype) ? x->dtype : TIDE_F32; }

static void accumulate(const reduce_args *a, int kind, bool mean, tide_tensor *results) {
  tide_integers shape;
  int64_t length = 0;
  reduction r = begin(a, kind, &shape, &length);
  r.divisor = mean ? (double)length : 1, r.accumulate = a->into != NULL;
  tide_dtype dtype = tide_is_floating(a->x->dtype) || mean ? floating_dtype(a->x) : TIDE_I64;
  if (a->dtype >= 0 || a->into) dtype = a->into ? a->into->dtype : (tide_dtype)a->dtype;
  if (!tide_is_floating(dtype) && (mean || tide_is_floating(a->x->dtype)))
    tide_fail("dtype must be floating point here, got %s", tide_dtype_names[dtype]);
  if (a->into) {
    tide_check_sizes(a->into, "into", shape.count, shape.at);
    tide_check_dense(a->into, "into");
    if (tide_may_overlap(a->into, &r.x)) r.x = tide_clone(&r.x, r.x.dtype);
  }
  r.values = a->into ? *a->into : tide_empty(r.x.device, dtype, shape.count, shape.at);
  tide_reduce(&r);
  if (!a->into) results[0] = r.values;
}

// Gives sum((x - mean)^2) / divisor or its root, and the mean if x is centred. Both are f64.
static void sum_squares(const reduce_args *a, tide_tensor *results) {
  tide_integers shape;
  reduction r = begin(a, REDUCE_SQUARES, &shape, &(int64_t){0});
  r.divisor = a->divisor, r.centred = a->centred, r.root = a->root;
  results[0] = r.values = tide_empty(r.x.device, TIDE_F64, shape.count, shape.at);
  if (a->centred) results[1] = r.extra = tide_empty_like(&r.values, TIDE_F64);
  tide_reduce(&r);
}

static tide_tensor statistic(const reduce_args *a, int kind, bool centred, bool root) {
  tide_integers shape;
  int64_t length = 0;
  reduction r = begin(a, kind, &shape, &length);
  if (isnan(a->correction)) tide_fail("correction must be a number, got NaN");
  r.divisor = centred ? fmax((double)length - a->correction, 0) : 1, r.centred = centred, r.root = root;
  r.values = tide_empty(r.x.device, floating_dtype(a->x), shape.count, shape.at);
  tide_reduce(&r);
  return r.values;
}

static void find_extreme(const reduce_args *a, int kind, bool indexed, tide_tensor *values, tide_tensor *indices) {
  tide_integers shape;
  int64_t length = 0;
  reduction r = begin(a, kind, &shape, &length);
  if (length == 0) tide_fail("x %s has no elements to choose from", TIDE_SHAPE_TEXT(a->x));
  *values = r.values = tide_empty(r.x.device, r.x.dtype, shape.count, shape.at);
  if (indexed) *indices = r.extra = tide_empty_like(&r.values, TIDE_I64);
  tide_reduce(&r);
}

static void var(const reduce_args *a, tide_tensor *out) { *out = statistic(a, REDUCE_SQUARES, true, false); }
static void std(const reduce_args *a, tide_tensor *out) { *out = statistic(a, REDUCE_SQUARES, true, true); }
static void norm(const reduce_args *a, tide_tensor *out) { *out = statistic(a, REDUCE_SQUARES, false, true); }
static void logsumexp(const reduce_args *a, tide_tensor *out) {
  *out = statistic(a, REDUCE_EXPONENTIALS, false, false);
}
static void sum(const reduce_args *a, tide_tensor *results) { accumulate(a, REDUCE_SUM, false, results); }
static void sum_into(const reduce_args *a, tide_tensor *results) { sum(a, results); }
static void mean(const reduce_args *a, tide_tensor *results) { accumulate(a, REDUCE_SUM, true, results); }
static void prod(const reduce_args *a, tide_tensor *results) { accumulate(a, REDUCE_PROD, false, results); }
static void max(const reduce_args *a, tide_tensor *out) {
  find_extreme(a, REDUCE_MAX, a->return_indices, out, out + 1);
}
static void min(const reduce_args *a, tide_tensor *out) {
  find_extreme(a, REDUCE_MIN, a->return_indices, out, out + 1);
}
static void argmax(const reduce_args *a, tide_tensor *out) {
  find_extreme(a, REDUCE_MAX, true, &(tide_tensor){0}, out);
}
static void argmin(const reduce_args *a, tide_tensor *out) {
  find_extreme(a, REDUCE_MIN, true, &(tide_tensor){0}, out);
}

#define REDUCE_PARAMETERS TIDE_ARG(x), TIDE_OPTIONAL(dim), TIDE_OPTION(keepdim)
TIDE_OP(sum, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(dtype, TIDE_DTYPES))
TIDE_OP(sum_into, reduce_args, TIDE_ARG(into), REDUCE_PARAMETERS)
TIDE_OP(mean, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(dtype, TIDE_DTYPES))
TIDE_OP(prod, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(dtype, TIDE_DTYPES))
TIDE_OP(sum_squares, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(centred), TIDE_OPTION(divisor, .fallback = 1),
        TIDE_OPTION(root))
TIDE_OP(var, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(correction, .fallback = 1))
TIDE_OP(std, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(correction, .fallback = 1))
TIDE_OP(norm, reduce_args, REDUCE_PARAMETERS)
TIDE_OP(logsumexp, reduce_args, REDUCE_PARAMETERS)
TIDE_OP(max, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(return_indices))
TIDE_OP(min, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(return_indices))
TIDE_OP(argmax, reduce_args, REDUCE_PARAMETERS)
TIDE_OP(argmin, reduce_args, REDUCE_PARAMETERS)
