#include "kernels/reduce/reduce.h"
#include "kernels/reduce/unbounded.h"

enum { CHUNK = 256 };

static double finish_real(const reduction *r, int64_t slab, int64_t column, double total) {
  const tide_tensor *x = &r->x;
  if (!left_range(r->kind, x->dtype == TIDE_F64, total)) return r->root ? sqrt(total / r->divisor) : total / r->divisor;
  double centre = r->centres ? r->centres[slab * x->shape[2] + column] : 0;
  int64_t base = slab * x->stride[0] + column * x->stride[2];
  unbounded again = {r->kind == REDUCE_PROD, 0};
  for (int64_t at = 0; at < x->shape[1]; at++)
    if (!unbounded_include(&again, r->kind, tide_read(x, base + at * x->stride[1]), centre)) return total;
  return unbounded_result(again, r->divisor, r->root);
}
#define FINISH_INTEGER(r, slab, column, total) (total)

// Reduces up to CHUNK neighbouring columns of one [length,after] slab. A single column is read in runs instead.
#define DEFINE_REDUCE(name, type, load, store, finish)                                                                 \
  static void name(const reduction *r, int64_t slab, int64_t first, int64_t columns) {                                 \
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
      for (int64_t i = 0; i < count; i++) {                                                                            \
        int64_t c = columns == 1 ? 0 : i, index = columns == 1 ? at + i : at;                                          \
        if (r->kind == REDUCE_SUM || r->kind == REDUCE_SQUARES)                                                        \
          best[c] += read[i];                                                                                          \
        else if (r->kind == REDUCE_PROD)                                                                               \
          best[c] *= read[i];                                                                                          \
        else if (index == 0 || REDUCE_BEATS(r->kind, read[i], index, best[c], where[c]))                               \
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

void tide_reduce_cpu(const reduction *r) {
  int64_t after = r->x.shape[2], groups = tide_ceil_div(after, CHUNK);
#pragma omp parallel for if (tide_count(&r->x) >= TIDE_PARALLEL_WORK)
  for (int64_t task = 0; task < r->x.shape[0] * groups; task++) {
    int64_t first = task % groups * CHUNK;
    (tide_is_floating(r->values.dtype) ? reduce_reals : reduce_integers)(r, task / groups, first,
                                                                         tide_min(CHUNK, after - first));
  }
}
