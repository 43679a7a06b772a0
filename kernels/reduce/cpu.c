#include "kernels/reduce/reduce.h"
#include "kernels/reduce/unbounded.h"

enum { CHUNK = 256 };

// Whether a comes before b as a maximum or minimum. NaN beats all numbers.
#define BEATS(kind, a, b) ((b) == (b) && !((kind) == REDUCE_MAX ? (a) <= (b) : (a) >= (b)))

// Reduces the middle axis of [before,length,after].
typedef struct {
  int kind;
  tide_tensor x, values, indices;
  double divisor;
  bool accumulate, root;
  const double *centres; // NULL, or one for each of the values; subtracted from the entries
} sweep;

static double finish_real(const sweep *r, int64_t slab, int64_t column, double total) {
  const tide_tensor *x = &r->x;
  double centre = r->centres ? r->centres[slab * x->shape[2] + column] : 0;
  if (r->kind == REDUCE_EXPONENTIALS) return isinf(centre) ? centre : log(total) + centre;
  if (!left_range(r->kind, x->dtype == TIDE_F64, total)) return r->root ? sqrt(total / r->divisor) : total / r->divisor;
  int64_t base = slab * x->stride[0] + column * x->stride[2];
  unbounded again = {r->kind == REDUCE_PROD, 0};
  for (int64_t at = 0; at < x->shape[1]; at++)
    if (!unbounded_include(&again, r->kind, tide_read(x, base + at * x->stride[1]), centre)) return total;
  return unbounded_result(again, r->divisor, r->root);
}
#define FINISH_INTEGER(r, slab, column, total) (total)

// Reduces up to CHUNK neighbouring columns of one [length,after] slab. A single column is read in runs instead.
#define DEFINE_REDUCE(name, type, load, store, finish)                                                                 \
  static void name(const sweep *r, int64_t slab, int64_t first, int64_t columns) {                                     \
    const tide_tensor *x = &r->x;                                                                                      \
    type best[CHUNK], read[CHUNK];                                                                                     \
    int64_t where[CHUNK], run = columns == 1 ? CHUNK : 1, offset = slab * x->shape[2] + first;                         \
    for (int64_t c = 0; c < columns; c++) best[c] = r->kind == REDUCE_PROD, where[c] = 0;                              \
    for (int64_t at = 0; at < x->shape[1]; at += run) {                                                                \
      int64_t count = columns == 1 ? tide_min(CHUNK, x->shape[1] - at) : columns;                                      \
      load(read, tide_element(x, slab * x->stride[0] + at * x->stride[1] + first * x->stride[2]), x->dtype,            \
           x->stride[columns == 1 ? 1 : 2], count);                                                                    \
      for (int64_t i = 0; r->centres && i < count; i++) read[i] -= (type)r->centres[offset + (columns == 1 ? 0 : i)];  \
      for (int64_t i = 0; r->kind == REDUCE_SQUARES && i < count; i++) read[i] *= read[i];                             \
      for (int64_t i = 0; r->kind == REDUCE_EXPONENTIALS && i < count; i++) read[i] = (type)exp((double)read[i]);      \
      for (int64_t i = 0; i < count; i++) {                                                                            \
        int64_t c = columns == 1 ? 0 : i, index = columns == 1 ? at + i : at;                                          \
        if (r->kind == REDUCE_SUM || r->kind == REDUCE_SQUARES || r->kind == REDUCE_EXPONENTIALS)                      \
          best[c] += read[i];                                                                                          \
        else if (r->kind == REDUCE_PROD)                                                                               \
          best[c] *= read[i];                                                                                          \
        else if (index == 0 || BEATS(r->kind, read[i], best[c]))                                                       \
          best[c] = read[i], where[c] = index;                                                                         \
      }                                                                                                                \
    }                                                                                                                  \
    if (r->accumulate) load(read, tide_element(&r->values, offset), r->values.dtype, 1, columns);                      \
    for (int64_t c = 0; c < columns; c++)                                                                              \
      best[c] = finish(r, slab, first + c, best[c]) + (r->accumulate ? read[c] : 0);                                   \
    store(tide_element(&r->values, offset), r->values.dtype, 1, best, columns);                                        \
    if (r->indices.storage) memcpy(tide_element(&r->indices, offset), where, (size_t)columns * sizeof *where);         \
  }

DEFINE_REDUCE(reduce_reals, double, tide_load, tide_store, finish_real)
DEFINE_REDUCE(reduce_integers, int64_t, tide_load_integers, tide_store_integers, FINISH_INTEGER)

static void run(const sweep *r) {
  int64_t after = r->x.shape[2], groups = tide_ceil_div(after, CHUNK);
#pragma omp parallel for if (tide_count(&r->x) >= TIDE_PARALLEL_WORK)
  for (int64_t task = 0; task < r->x.shape[0] * groups; task++) {
    int64_t first = task % groups * CHUNK;
    (tide_is_floating(r->values.dtype) ? reduce_reals : reduce_integers)(r, task / groups, first,
                                                                         tide_min(CHUNK, after - first));
  }
}

// Gathers the reduced axes in the middle of [before,length,after].
static tide_tensor arranged(const tide_tensor *x, unsigned chosen) {
  tide_tensor moved = *x;
  int64_t sizes[3] = {1, 1, 1};
  for (int part = 0, placed = 0; part < 3; part++) {
    for (int axis = 0; axis < x->rank; axis++) {
      if (part != (chosen >> axis & 1 ? 1 : chosen >> axis ? 0 : 2)) continue;
      sizes[part] *= moved.shape[placed] = x->shape[axis];
      moved.stride[placed++] = x->stride[axis];
    }
  }
  return tide_reshape(&moved, 3, sizes);
}

void tide_reduce_cpu(const reduction *r) {
  sweep last = {r->kind, arranged(&r->x, r->axes), r->values, .divisor = r->divisor, r->accumulate, r->root};
  if (r->centred || r->kind == REDUCE_EXPONENTIALS) {
    sweep first = {r->centred ? REDUCE_SUM : REDUCE_MAX, last.x,
                   r->extra.storage ? r->extra : tide_empty_like(&r->values, TIDE_F64),
                   .divisor = r->centred ? (double)last.x.shape[1] : 1};
    run(&first);
    last.centres = first.centres = (const double *)first.values.data, first.accumulate = true;
    // Adding the mean of the deviations undoes the rounding of a mean of f64, so that equal values have no spread.
    if (r->centred && r->x.dtype == TIDE_F64) run(&first);
  } else {
    last.indices = r->extra;
  }
  run(&last);
}
