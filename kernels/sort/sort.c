// The order that sorts a dimension. Equal values keep their order.
#include <stdlib.h>

#include "kernels/elementwise/copy.h"
#include "kernels/sort/params.h"

typedef struct {
  uint64_t key;
  int64_t index;
} entry;

static int compare(const void *left, const void *right) {
  const entry *a = left, *b = right;
  return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : (a->index > b->index) - (a->index < b->index);
}

static tide_tensor sort_cpu(const tide_tensor *x, bool descending) {
  int64_t length = x->shape[1];
  tide_tensor order = tide_empty_like(x, TIDE_I64);
  double *buffers = tide_thread_buffers(2 * length);
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < x->shape[0]; row++) {
    entry *entries = (entry *)tide_my_buffer(buffers, 2 * length);
    for (int64_t i = 0; i < length; i++) {
      int64_t offset = row * x->stride[0] + i;
      uint64_t key = tide_is_floating(x->dtype) ? sort_key_of_real(tide_read(x, offset))
                                                : sort_key_of_integer(tide_read_integer(x, offset));
      entries[i] = (entry){descending ? ~key : key, i};
    }
    qsort(entries, (size_t)length, sizeof *entries, compare);
    for (int64_t i = 0; i < length; i++) ((int64_t *)order.data)[row * length + i] = entries[i].index;
  }
  return order;
}

static tide_tensor sort_gpu(const tide_tensor *x, bool descending) {
  int64_t padded = tide_power_of_two_above(x->shape[1]), count = x->shape[0] * padded;
  tide_tensor order = tide_empty(TIDE_CUDA, TIDE_I64, TIDE_SHAPE(x->shape[0], padded));
  sort_params params = {tide_strided_of(x),
                        (uint64_t *)tide_empty_like(&order, TIDE_I64).data,
                        (int64_t *)order.data,
                        x->shape[1],
                        padded,
                        count,
                        .run = 2,
                        .descending = descending};
  tide_kernel near = {"kernels/sort/sort.cu",
                      "sort_within_chunks",
                      {TIDE_TYPE("X", x->dtype)},
                      .blocks = tide_ceil_div(count, SORT_CHUNK),
                      .threads = SORT_THREADS};
  tide_kernel far = near;
  far.entry = "sort_across_chunks";
  tide_launch(&near, &params);
  for (params.run = INT64_C(2) * SORT_CHUNK; params.run <= padded; params.run *= 2) {
    for (params.distance = params.run / 2; params.distance >= SORT_CHUNK; params.distance /= 2)
      tide_launch(&far, &params);
    tide_launch(&near, &params);
  }
  return tide_narrow(&order, 1, 0, x->shape[1]);
}

typedef struct {
  const tide_tensor *x;
  int64_t dim;
  bool descending;
} argsort_args;

static void argsort(const argsort_args *a, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim), last = a->x->rank - 1;
  if (tide_count(a->x) == 0) {
    results[0] = tide_empty_like(a->x, TIDE_I64);
    return;
  }
  tide_tensor moved = tide_transpose(a->x, axis, last), rows = tide_rows(&moved);
  tide_tensor order = (rows.device == TIDE_CUDA ? sort_gpu : sort_cpu)(&rows, a->descending);
  order = tide_reshape(&order, moved.rank, moved.shape);
  results[0] = tide_transpose(&order, axis, last);
}
TIDE_OP(argsort, argsort_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -1), TIDE_OPTION(descending))
