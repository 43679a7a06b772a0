// Sorting, the first k of a sort, and searching what is sorted. Equal values keep their order.
#include "kernels/sort/sort.h"

#include <stdlib.h>

#include "kernels/elementwise/copy.h"
#include "kernels/sort/params.h"

enum { SHORT_ROW = 512 };                     // the longest that a warp sorts
enum { MAX_TILE_THREADS = 512 };              // of a block that sorts or selects
enum { SORT_BYTES = 64, SELECT_BYTES = 128 }; // of keys, in each thread's registers

// Keys order as their values do, with NaN above all and both zeros alike.
static uint64_t key_at(const tide_tensor *x, int64_t offset) {
  const uint64_t sign = UINT64_C(1) << 63;
  if (!tide_is_floating(x->dtype)) return (uint64_t)tide_read_integer(x, offset) ^ sign;
  union {
    double value;
    uint64_t bits;
  } number = {tide_read(x, offset)};
  return isnan(number.value) ? UINT64_MAX : number.bits & sign ? sign - (number.bits ^ sign) : sign + number.bits;
}

typedef struct {
  uint64_t key;
  int64_t index;
} entry;

static int compare(const void *left, const void *right) {
  const entry *a = left, *b = right;
  return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : (a->index > b->index) - (a->index < b->index);
}

static void sort_cpu(const tide_tensor *x, sort_params p) {
  int64_t size = tide_dtype_size(x->dtype);
  double *buffers = tide_thread_buffers(2 * p.length);
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < p.rows; row++) {
    entry *entries = (entry *)tide_my_buffer(buffers, 2 * p.length);
    for (int64_t i = 0; i < p.length; i++) {
      uint64_t key = key_at(x, row * p.length + i);
      entries[i] = (entry){p.descending ? ~key : key, i};
    }
    qsort(entries, (size_t)p.length, sizeof *entries, compare);
    for (int64_t i = 0, to = row * p.kept; i < p.kept; i++, to++) {
      if (p.values) memcpy((char *)p.values + to * size, tide_element(x, row * p.length + entries[i].index), size);
      if (p.indices) p.indices[to] = entries[i].index;
    }
  }
}

static void *gpu_rows(tide_dtype dtype, int64_t rows, int64_t length) {
  return tide_empty(TIDE_CUDA, dtype, TIDE_SHAPE(rows, length)).data;
}

// A kernel with a block for each tile, in which a thread holds at most `most_items` elements.
static tide_kernel tiled(const char *source, const char *name, tide_dtype dtype, int64_t most_items, sort_params *p) {
  int64_t tile = tide_min(tide_power_of_two_above(p->length), MAX_TILE_THREADS * most_items);
  int64_t threads = tide_max(SORT_BINS, tile / most_items);
  p->tiles = tide_ceil_div(p->length, tile);
  return (tide_kernel){source,
                       name,
                       {TIDE_TYPE("X", dtype), TIDE_INT("THREADS", threads), TIDE_INT("ITEMS", tile / threads)},
                       .blocks = p->rows * p->tiles,
                       .threads = (int)threads};
}

// Shortens the rows to some candidates for their first `kept`, while that pays.
static void select_candidates(tide_dtype dtype, sort_params *p) {
  int64_t items = SELECT_BYTES / tide_max(tide_dtype_size(dtype), 4), tile = MAX_TILE_THREADS * items;
  while (p->length > SHORT_ROW && p->kept * SORT_MIN_SHRINKAGE <= tide_min(p->length, tile)) {
    sort_params pass = *p;
    tide_kernel kernel = tiled("kernels/sort/select.cu", "select_in_tiles", dtype, items, &pass);
    pass.quota = (int)p->kept;
    pass.kept = p->length / tile * p->kept + tide_min(p->length % tile, p->kept);
    pass.values = gpu_rows(dtype, p->rows, pass.kept);
    if (p->indices) pass.indices = gpu_rows(TIDE_I64, p->rows, pass.kept);
    tide_launch(&kernel, &pass);
    p->x = pass.values, p->origins = pass.indices, p->length = pass.kept;
  }
}

static void sort_short_rows(tide_dtype dtype, const sort_params *p) {
  int64_t padded = tide_power_of_two_above(p->length), lanes = tide_min(TIDE_WARP, tide_ceil_div(padded, 4));
  tide_kernel kernel = {"kernels/sort/network.cu",
                        "sort_short_rows",
                        {TIDE_TYPE("X", dtype), TIDE_INT("THREADS", TIDE_THREADS), TIDE_INT("LANES", lanes),
                         TIDE_INT("ITEMS", padded / lanes)},
                        .blocks = tide_ceil_div(p->rows * lanes, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, p);
}

static void sweep_digits(tide_kernel *kernel, tide_dtype dtype, tide_dtype index_dtype, sort_params p) {
  int64_t digits = tide_dtype_size(dtype), words = digits + p.rows * (1 + (digits + p.tiles) * SORT_BINS);
  p.progress = (uint64_t *)tide_zeros(TIDE_CUDA, TIDE_I64, TIDE_SHAPE(words)).data;
  p.histogram = p.progress + p.rows * p.tiles * SORT_BINS;
  p.varying = p.histogram + p.rows * digits * SORT_BINS;
  p.tickets = p.varying + p.rows;
  if (digits > 1) p.spare_values = gpu_rows(dtype, p.rows, p.length);
  if (digits > 1 && p.indices) p.spare_indices = gpu_rows(index_dtype, p.rows, p.length);
  kernel->entry = "count_digits";
  tide_launch(kernel, &p);
  kernel->entry = "sweep";
  for (p.digit = 0; p.digit < digits; p.digit++) tide_launch(kernel, &p);
}

// Allocates those results that are wanted, as [rows,kept].
static void make_results(const tide_tensor *x, bool values, bool indices, sort_params *p, tide_tensor *results) {
  if (values) p->values = (results[0] = tide_empty(x->device, x->dtype, TIDE_SHAPE(p->rows, p->kept))).data;
  if (indices)
    p->indices = (int64_t *)(results[1] = tide_empty(x->device, TIDE_I64, TIDE_SHAPE(p->rows, p->kept))).data;
}

static void sort_gpu(const tide_tensor *x, sort_params p, const tide_tensor *results) {
  select_candidates(x->dtype, &p);
  if (p.length <= SHORT_ROW) {
    sort_short_rows(x->dtype, &p);
    return;
  }
  tide_dtype index_dtype = p.length > INT32_MAX ? TIDE_I64 : TIDE_I32;
  int64_t items = SORT_BYTES / tide_max(tide_dtype_size(x->dtype), tide_dtype_size(index_dtype));
  tide_kernel kernel = tiled("kernels/sort/radix.cu", "sort_tiles", x->dtype, items, &p);
  TIDE_DEFINE(&kernel, TIDE_TYPE("INDEX", index_dtype), TIDE_INT("INDEXED", p.indices != NULL),
              TIDE_INT("SWEEPS", p.tiles > 1));
  if (p.tiles == 1) {
    tide_launch(&kernel, &p);
    return;
  }
  // Sweeps move whole rows of values, wanted or not.
  int64_t kept = p.kept;
  bool partial = kept < p.length;
  tide_tensor whole[2] = {0};
  p.kept = p.length;
  make_results(x, partial || !p.values, partial && p.indices, &p, whole);
  sweep_digits(&kernel, x->dtype, index_dtype, p);
  for (int i = 0; partial && i < 2; i++) {
    if (!results[i].storage) continue;
    tide_tensor first = tide_narrow(&whole[i], 1, 0, kept);
    tide_copy(&results[i], &first);
  }
}

typedef struct {
  const tide_tensor *x;
  int64_t dim, k;
  bool descending, return_indices;
} sort_args;

// Gives the values, the indices or both, in that order.
static void sort_along(const sort_args *a, bool values, bool indices, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim), last = a->x->rank - 1;
  tide_tensor moved = tide_transpose(a->x, axis, last), x = tide_contiguous(&moved), found[2] = {0};
  int64_t length = x.shape[last], kept = tide_min(a->k, length);
  if (kept < 0) tide_fail("k must be at least 0, got %" PRId64, a->k);
  sort_params p = {x.data, .rows = length ? tide_count(&x) / length : 0, .length = length, .kept = kept,
                   .descending = a->descending};
  make_results(&x, values, indices, &p, found);
  if (p.rows * kept > 0) x.device == TIDE_CUDA ? sort_gpu(&x, p, found) : sort_cpu(&x, p);
  moved.shape[last] = kept;
  for (int i = !values; i <= indices; i++) {
    tide_tensor shaped = tide_reshape(&found[i], moved.rank, moved.shape);
    shaped = tide_transpose(&shaped, axis, last);
    *results++ = tide_contiguous(&shaped);
  }
}

void tide_sort(const tide_tensor *x, int axis, tide_tensor results[2]) {
  sort_along(&(sort_args){x, axis + 1, .k = INT64_MAX}, true, true, results);
}

static void sort(const sort_args *a, tide_tensor *results) { sort_along(a, true, a->return_indices, results); }
TIDE_OP(sort, sort_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_ARG(k), TIDE_OPTION(descending), TIDE_OPTION(return_indices))

static void argsort(const sort_args *a, tide_tensor *results) {
  sort_along(&(sort_args){a->x, a->dim, INT64_MAX, .descending = a->descending}, false, true, results);
}
TIDE_OP(argsort, sort_args, TIDE_ARG(x), TIDE_OPTIONAL(dim, .fallback = -1), TIDE_OPTION(descending))

static void search_cpu(const tide_tensor *sorted, const tide_tensor *values, const search_params *p) {
#pragma omp parallel for if (p->count >= TIDE_PARALLEL_WORK)
  for (int64_t at = 0; at < p->count; at++) {
    int64_t low = 0, high = p->length;
    uint64_t goal = key_at(values, at);
    while (low < high) {
      int64_t middle = (low + high) / 2;
      uint64_t key = key_at(sorted, at / p->per_row * p->length + middle);
      if (key < goal || (p->right && key == goal))
        low = middle + 1;
      else
        high = middle;
    }
    p->out[at] = low;
  }
}

typedef struct {
  const tide_tensor *sorted, *values;
  bool right;
} search_args;

static void searchsorted(const search_args *a, tide_tensor *results) {
  int last = a->sorted->rank - 1;
  if (last < 0) tide_fail("sorted must have 1 or more dimensions");
  if (last > 0 &&
      (a->values->rank != last + 1 || memcmp(a->sorted->shape, a->values->shape, last * sizeof(int64_t)) != 0))
    tide_fail("sorted %s must have 1 dimension, or differ from values %s only in the last", TIDE_SHAPE_TEXT(a->sorted),
              TIDE_SHAPE_TEXT(a->values));
  // An integer and a float are compared in f64, as the float's own dtype could round them together.
  bool mixed = tide_is_floating(a->sorted->dtype) != tide_is_floating(a->values->dtype);
  tide_dtype dtype = mixed ? TIDE_F64 : tide_promote(a->sorted->dtype, a->values->dtype);
  tide_tensor sorted = tide_cast(a->sorted, dtype), values = tide_cast(a->values, dtype);
  sorted = tide_contiguous(&sorted), values = tide_contiguous(&values);
  results[0] = tide_empty_like(&values, TIDE_I64);
  int64_t count = tide_count(&values);
  search_params p = {
      sorted.data, values.data, (int64_t *)results[0].data, sorted.shape[last], last > 0 ? values.shape[last] : count,
      count,       a->right};
  tide_kernel kernel = {"kernels/sort/search.cu",
                        "search",
                        {TIDE_TYPE("X", dtype), TIDE_INT("THREADS", TIDE_THREADS)},
                        .blocks = tide_ceil_div(count, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  values.device == TIDE_CUDA ? tide_launch(&kernel, &p) : search_cpu(&sorted, &values, &p);
}
TIDE_OP(searchsorted, search_args, TIDE_ARG(sorted), TIDE_ARG(values), TIDE_OPTION(right))
