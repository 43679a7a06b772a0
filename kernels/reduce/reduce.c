// Sums, sums of squares, products and extremes over any dimensions. The order of additions is fixed, so results repeat.
#include "kernels/reduce/reduce.h"

enum { LOADS_PER_THREAD = 32 }; // a longer loop is split across blocks, while the GPU has room for more

static void reduce_gpu(const reduction *r, const int64_t *x_indices) {
  const tide_tensor *x = &r->x;
  int64_t before = x->shape[0], length = x->shape[1], after = x->shape[2];
  bool along = after == 1 || (x->stride[1] == 1 && length > 1);
  tide_tensor walked = along ? tide_transpose(x, 1, 2) : *x;
  int64_t width = tide_min(TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype), 8);
  if (!tide_moves_in_vectors(&walked, width)) width = 1;

  int64_t columns = before * after / (along ? 1 : width), loads = along ? length / width : length;
  int64_t wanted = tide_ceil_div(tide_full_gpu_threads() / 2, columns);
  // Along the memory order the lanes read one run. Across it, eight columns side by side keep whole cache lines in use.
  int64_t lanes = along ? tide_max(tide_min(wanted, loads / 4), tide_min(loads, TIDE_WARP)) : tide_min(wanted, loads);
  int64_t side_by_side = along ? 1 : tide_min(8, tide_power_of_two_above(columns));
  lanes = tide_min(tide_power_of_two_above(lanes), REDUCE_THREADS / side_by_side);
  int64_t pieces = loads / lanes <= LOADS_PER_THREAD ? 1 : tide_min(tide_ceil_div(wanted, lanes), loads / lanes / 8);
  int64_t piece_length = tide_ceil_div(tide_ceil_div(length, pieces), 8) * 8;
  if (pieces > 1) pieces = tide_ceil_div(length, piece_length);

  tide_dtype sums = tide_accumulator(r->values.dtype == TIDE_F64 ? TIDE_F64 : x->dtype);
  if (tide_is_floating(r->values.dtype) && (sums == TIDE_I64 || r->kind == REDUCE_PROD)) sums = TIDE_F64;
  reduction pass = *r, rest = *r;
  if (pieces > 1) {
    pass.values = tide_empty(TIDE_CUDA, sums, TIDE_SHAPE(before, pieces, after));
    if (r->indices.storage) pass.indices = tide_empty_like(&pass.values, TIDE_I64);
    pass.accumulate = false;
    // A piece's result must fit if the whole's does. So squares are finished at once, which leaves a norm of norms or
    // a sum; and a mean's pieces are divided by a power of two, which is exact.
    if (r->kind != REDUCE_SQUARES) pass.divisor = r->divisor > 1 ? (double)tide_power_of_two_above(piece_length) : 1;
    if (r->kind == REDUCE_SQUARES && !r->root) rest.kind = REDUCE_SUM;
    rest.divisor = r->kind == REDUCE_SQUARES ? 1 : r->divisor / pass.divisor;
    rest.x = pass.values, rest.centres = NULL;
  }
  reduce_params params = {tide_strided_of(x),
                          x_indices,
                          r->centres,
                          pass.values.data,
                          (int64_t *)pass.indices.data,
                          .before = before,
                          .length = length,
                          .after = after,
                          .pieces = pieces,
                          .piece_length = piece_length,
                          .divisor = pass.divisor,
                          .lanes = (int)lanes,
                          .accumulate = pass.accumulate,
                          .root = r->root};
  tide_kernel kernel = {"kernels/reduce/reduce.cu",
                        "reduce",
                        {TIDE_INT("KIND", r->kind), TIDE_TYPE("X", x->dtype), TIDE_TYPE("ACC", sums),
                         TIDE_TYPE("OUT", pass.values.dtype), TIDE_INT("ALONG", along), TIDE_INT("WIDTH", width),
                         TIDE_INT("INDEXED", r->indices.storage != NULL), TIDE_INT("CENTRED", r->centres != NULL)},
                        .blocks = tide_ceil_div(columns, REDUCE_THREADS / lanes) * pieces,
                        .threads = REDUCE_THREADS};
  tide_launch(&kernel, &params);
  if (pieces > 1) reduce_gpu(&rest, params.indices);
}

static void reduce(const reduction *r) {
  if (tide_count(&r->values) == 0) return;
  if (r->x.device == TIDE_CUDA)
    reduce_gpu(r, NULL);
  else
    tide_reduce_cpu(r);
}

void tide_sum_into(const tide_tensor *sums, const tide_tensor *x, bool accumulate) {
  reduce(&(reduction){REDUCE_SUM, *x, *sums, .divisor = 1, .accumulate = accumulate});
}

typedef struct {
  const tide_tensor *x;
  tide_integers dim;
  bool keepdim, return_indices, centred, root;
  double divisor;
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

// Gathers the chosen axes in the middle of [before,length,after], and gives the result's shape.
static tide_tensor arrange(const reduce_args *a, tide_integers *shape) {
  const tide_tensor *x = a->x;
  unsigned chosen = chosen_axes(a);
  tide_tensor moved = *x;
  int64_t sizes[3] = {1, 1, 1};
  for (int part = 0, placed = 0; part < 3; part++) {
    for (int axis = 0; axis < x->rank; axis++) {
      if (part != (chosen >> axis & 1 ? 1 : chosen >> axis ? 0 : 2)) continue;
      sizes[part] *= moved.shape[placed] = x->shape[axis];
      moved.stride[placed++] = x->stride[axis];
    }
  }
  shape->count = 0;
  for (int axis = 0; axis < x->rank; axis++)
    if (a->keepdim || !(chosen >> axis & 1)) shape->at[shape->count++] = chosen >> axis & 1 ? 1 : x->shape[axis];
  return tide_reshape(&moved, 3, sizes);
}

static void accumulate(const reduce_args *a, int kind, bool mean, tide_tensor *results) {
  tide_integers shape;
  reduction r = {kind, arrange(a, &shape), .accumulate = a->into != NULL};
  r.divisor = mean ? (double)r.x.shape[1] : 1;
  tide_dtype dtype = tide_is_floating(a->x->dtype) ? a->x->dtype : mean ? TIDE_F32 : TIDE_I64;
  if (a->dtype >= 0 || a->into) dtype = a->into ? a->into->dtype : (tide_dtype)a->dtype;
  if (!tide_is_floating(dtype) && (mean || tide_is_floating(a->x->dtype)))
    tide_fail("dtype must be floating point here, got %s", tide_dtype_names[dtype]);
  if (a->into) {
    tide_check_sizes(a->into, "into", shape.count, shape.at);
    tide_check_dense(a->into, "into");
    if (tide_may_overlap(a->into, &r.x)) r.x = tide_clone(&r.x, r.x.dtype);
  }
  r.values = a->into ? *a->into : tide_empty(r.x.device, dtype, shape.count, shape.at);
  reduce(&r);
  if (!a->into) results[0] = r.values;
}

// Gives sum((x - mean)^2) / divisor or its root, and the mean if x is centred. Both are f64.
static void sum_squares(const reduce_args *a, tide_tensor *results) {
  tide_integers shape;
  reduction r = {REDUCE_SUM, arrange(a, &shape)};
  if (a->centred) {
    results[1] = r.values = tide_empty(r.x.device, TIDE_F64, shape.count, shape.at);
    r.divisor = (double)r.x.shape[1];
    reduce(&r);
    // Adding the mean of the deviations undoes the rounding of a mean of f64, so that equal values have no spread.
    r.centres = (const double *)r.values.data, r.accumulate = true;
    if (r.x.dtype == TIDE_F64) reduce(&r);
  }
  results[0] = tide_empty(r.x.device, TIDE_F64, shape.count, shape.at);
  reduce(&(reduction){REDUCE_SQUARES, r.x, results[0], .divisor = a->divisor, .root = a->root, .centres = r.centres});
}

static void find_extreme(const reduce_args *a, int kind, bool indexed, tide_tensor *values, tide_tensor *indices) {
  tide_integers shape;
  reduction r = {kind, arrange(a, &shape), .divisor = 1};
  if (r.x.shape[1] == 0) tide_fail("x %s has no elements to choose from", TIDE_SHAPE_TEXT(a->x));
  *values = r.values = tide_empty(r.x.device, r.x.dtype, shape.count, shape.at);
  if (indexed) *indices = r.indices = tide_empty_like(&r.values, TIDE_I64);
  reduce(&r);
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
TIDE_OP(max, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(return_indices))
TIDE_OP(min, reduce_args, REDUCE_PARAMETERS, TIDE_OPTION(return_indices))
TIDE_OP(argmax, reduce_args, REDUCE_PARAMETERS)
TIDE_OP(argmin, reduce_args, REDUCE_PARAMETERS)
