// Reading and writing by index: gather, index_select, embedding, and their inverses. Indices count from 0. A bad one is
// reported and skipped, and reads as 0.
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/index/params.h"
#include "kernels/sort/sort.h"

// Where an index repeats, SCATTER_ANY may keep any of the values, even in deterministic mode.
typedef enum { GATHER, SCATTER, SCATTER_ANY, SCATTER_ADD } movement;

enum {
  STAGED_BYTES = 48 << 10, // of a row in shared memory; more would leave too few blocks on a multiprocessor
  LEAST_STAGED = 1024,     // elements of that row, and of its list, to keep a block's threads busy
  STAGING_THREADS = 512,
  CACHED_BYTES = 8 << 20,  // of a table that stays in the L2 cache while its list streams through
  LEAST_STRIP_BYTES = 256, // shorter runs would slow device memory
};

static const char BAD_INDEX[] = "index holds %lld, out of range for a dimension of %lld (indices count from 0)";
static const char BAD_ID[] = "ids holds %lld, out of range for a weight of %lld rows (ids count from 0)";

static void move_run(movement how, const tide_tensor *table, int64_t at, const tide_tensor *listed, int64_t from,
                     int64_t count) {
  size_t size = (size_t)tide_dtype_size(table->dtype);
  for (int64_t k = 0; k < count; k++, at += table->stride[2], from += listed->stride[2]) {
    if (how == GATHER && listed->dtype != table->dtype)
      tide_write(listed, from, tide_read(table, at));
    else if (how == GATHER)
      memcpy(tide_element(listed, from), tide_element(table, at), size);
    else if (how != SCATTER_ADD)
      memcpy(tide_element(table, at), tide_element(listed, from), size);
    else if (table->dtype == TIDE_I64)
      ((int64_t *)table->data)[at] += tide_read_integer(listed, from);
    else
      tide_write(table, at, tide_read(table, at) + tide_read(listed, from));
  }
}

static void move_cpu(movement how, const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index,
                     const index_params *p) {
  int64_t run = index->stride[2] == 0 ? listed->shape[2] : 1;
  for (int64_t i = 0; i < listed->shape[0]; i++) {
    for (int64_t j = 0; j < p->count; j++) {
      for (int64_t k = 0; k < listed->shape[2]; k += run) {
        int64_t id = tide_read_integer(index, i * index->stride[0] + j * index->stride[1] + k * index->stride[2]);
        int64_t from = i * listed->stride[0] + j * listed->stride[1] + k * listed->stride[2];
        if (id >= 0 && id < p->limit) {
          move_run(how, table, i * table->stride[0] + id * table->stride[1] + k * table->stride[2], listed, from, run);
          continue;
        }
        tide_report(p->fault, id, p->limit);
        for (int64_t n = 0; how == GATHER && n < run; n++) tide_write(listed, from + n * listed->stride[2], 0);
      }
    }
  }
}

// Whether each row of the table should go through shared memory.
static bool stages_rows(const tide_tensor *table, const tide_tensor *listed) {
  int64_t size = table->shape[1], count = listed->shape[1];
  return listed->shape[2] == 1 && table->stride[1] == 1 && listed->shape[0] >= tide_gpu()->multiprocessors &&
         size * tide_dtype_size(table->dtype) <= STAGED_BYTES && size >= LEAST_STAGED && count >= LEAST_STAGED &&
         count >= size / 4;
}

// A list that is longer than its table names rows again. If all of it is done for one strip of columns before the
// next, that strip is still in the cache by then. The strips become the outer dimension.
static void cut_into_strips(tide_tensor *table, tide_tensor *listed, tide_tensor *index) {
  int64_t size = tide_dtype_size(table->dtype), rows = table->shape[1], strip = table->shape[2];
  if (listed->shape[0] > 1 || index->stride[2] != 0 || listed->shape[1] < 2 * rows) return;
  while (rows * strip * size > CACHED_BYTES && strip * size % (INT64_C(2) * LEAST_STRIP_BYTES) == 0) strip /= 2;
  if (rows * strip * size > INT64_C(2) * CACHED_BYTES) return;
  tide_tensor *all[] = {table, listed, index};
  for (int k = 0; k < 3; k++) {
    all[k]->shape[0] = all[k]->shape[2] / strip, all[k]->stride[0] = strip * all[k]->stride[2];
    all[k]->shape[2] = strip;
  }
}

static index_params params_of(const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index,
                              const char *message) {
  return (index_params){tide_strided_of(table), tide_strided_of(listed),
                        tide_strided_of(index), table->shape[1],
                        listed->shape[1],       .fault = tide_fault_site_for(table->device, message)};
}

static int64_t width_for(const tide_tensor *table, const tide_tensor *listed) {
  int64_t width = tide_min(TIDE_VECTOR_BYTES / tide_dtype_size(table->dtype), 8);
  return tide_moves_in_vectors(table, width) && tide_moves_in_vectors(listed, width) ? width : 1;
}

static tide_tensor without_repeats(const tide_tensor *index) {
  tide_tensor ids = *index;
  for (int axis = 0; axis < 3; axis += 2) ids.shape[axis] = ids.stride[axis] == 0 ? 1 : ids.shape[axis];
  return ids;
}

static void sort_index(const tide_tensor *index, index_params *p) {
  tide_tensor ids = without_repeats(index), sorted[2];
  tide_sort(&ids, 1, sorted);
  p->index = tide_strided_of(&sorted[0]), p->origins = tide_strided_of(&sorted[1]);
  for (int axis = 0; axis < 3; axis += 2)
    if (ids.shape[axis] == 1) p->index.stride[axis] = p->origins.stride[axis] = 0;
}

static void move_gpu(movement how, tide_tensor table, tide_tensor listed, tide_tensor index, const char *message) {
  bool in_order = tide_deterministic && listed.shape[1] > 1 &&
                  (how == SCATTER || (how == SCATTER_ADD && tide_is_floating(table.dtype)));
  if (!in_order) cut_into_strips(&table, &listed, &index);
  index_params p = params_of(&table, &listed, &index, message);
  int64_t width = index.stride[2] == 0 ? width_for(&table, &listed) : 1;
  int64_t columns = listed.shape[2] / width;
  if (in_order) sort_index(&index, &p);
  p.vectors = tide_count(&listed) / width, p.columns = tide_divisor_of(columns), p.entries = tide_divisor_of(p.count);
  int64_t unrolled = in_order || p.vectors < 4 * tide_full_gpu_threads() ? 1 : how == GATHER ? 4 : 2;
  tide_kernel kernel = {"kernels/index/index.cu",
                        how == GATHER ? "gather"
                        : in_order    ? "scatter_in_order"
                                      : "scatter",
                        .blocks = tide_ceil_div(p.vectors, unrolled * TIDE_THREADS), .threads = TIDE_THREADS};
  if (!in_order && stages_rows(&table, &listed)) {
    kernel.source = "kernels/index/staged.cu", kernel.entry = how == GATHER ? "gather_staged" : "scatter_staged";
    kernel.blocks = listed.shape[0], kernel.shared_bytes = (int)(p.limit * tide_dtype_size(table.dtype));
    tide_tensor rows = tide_select(&table, 2, 0);
    width = width_for(&rows, &rows), unrolled = 4, kernel.threads = STAGING_THREADS;
  }
  TIDE_DEFINE(&kernel, TIDE_TYPE("TABLE", table.dtype), TIDE_TYPE("LISTED", listed.dtype),
              TIDE_TYPE("INDEX", index.dtype), TIDE_INT("WIDTH", width), TIDE_INT("UNROLLED", unrolled),
              TIDE_INT("THREADS", kernel.threads), TIDE_INT("ADD", how == SCATTER_ADD),
              TIDE_INT("DETERMINISTIC", in_order),
              TIDE_TEXT("COUNTER", p.vectors * width < INT32_MAX ? "uint32_t" : "uint64_t"));
  tide_launch(&kernel, &p);
}

// All three are [before,*,after].
static void move(movement how, const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index,
                 const char *message) {
  if (tide_count(listed) == 0) return;
  if (table->device == TIDE_CUDA) {
    move_gpu(how, *table, *listed, *index, message);
    return;
  }
  index_params p = params_of(table, listed, index, message);
  move_cpu(how, table, listed, index, &p);
}

typedef struct {
  const tide_tensor *x, *index, *source;
  tide_tensor *target;
  int64_t dim;
  bool add;
} index_args;

// One list of indices, for all the other coordinates of `listed`.
static tide_tensor broadcast_index(const tide_tensor *index, const tide_tensor *listed) {
  tide_tensor list = tide_reshape(index, TIDE_SHAPE(tide_count(index), 1)), view;
  tide_try_expand(&list, 3, listed->shape, &view);
  view.stride[2] = 0;
  return view;
}

// The part of x that an elementwise index reaches.
static tide_tensor indexed_part(const tide_tensor *x, int axis, const tide_tensor *index) {
  tide_check_ids(index, "index");
  tide_tensor part = *x;
  bool fits = index->rank == x->rank;
  for (int other = 0; fits && other < x->rank; other++) {
    if (other == axis) continue;
    fits = index->shape[other] <= x->shape[other];
    part.shape[other] = index->shape[other];
  }
  if (!fits)
    tide_fail("index %s must have as many dimensions as x %s, and be no larger outside dimension %d",
              TIDE_SHAPE_TEXT(index), TIDE_SHAPE_TEXT(x), axis + 1);
  return part;
}

// x's shape, with the index's in place of the axis.
static tide_integers selection_shape(const tide_tensor *x, int axis, const tide_tensor *index) {
  tide_integers shape = {0};
  if (x->rank - 1 + index->rank > TIDE_MAX_RANK) tide_fail("the result would have more than 8 dimensions");
  for (int i = 0; i < axis; i++) shape.at[shape.count++] = x->shape[i];
  for (int i = 0; i < index->rank; i++) shape.at[shape.count++] = index->shape[i];
  for (int i = axis + 1; i < x->rank; i++) shape.at[shape.count++] = x->shape[i];
  return shape;
}

static void gather(const index_args *a, tide_tensor *results) {
  int axis = tide_axis(a->x, "dim", a->dim);
  tide_tensor part = indexed_part(a->x, axis, a->index), table = tide_around(&part, axis);
  results[0] = tide_empty_like(a->index, table.dtype);
  tide_tensor listed = tide_around(&results[0], axis), index = tide_around(a->index, axis);
  move(GATHER, &table, &listed, &index, BAD_INDEX);
}
TIDE_OP(gather, index_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_ARG(index))

static tide_tensor select_along(const tide_tensor *x, int axis, const tide_tensor *ids, const char *message) {
  tide_integers shape = selection_shape(x, axis, ids);
  tide_tensor table = tide_around(x, axis), out = tide_empty(x->device, x->dtype, shape.count, shape.at);
  tide_tensor listed = tide_reshape(&out, TIDE_SHAPE(table.shape[0], tide_count(ids), table.shape[2]));
  tide_tensor index = broadcast_index(ids, &listed);
  move(GATHER, &table, &listed, &index, message);
  return out;
}

static void index_select(const index_args *a, tide_tensor *results) {
  tide_check_ids(a->index, "index");
  results[0] = select_along(a->x, tide_axis(a->x, "dim", a->dim), a->index, BAD_INDEX);
}
TIDE_OP(index_select, index_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_ARG(index))

static void embedding(const index_args *a, tide_tensor *results) {
  tide_check_ids(a->index, "ids");
  if (a->x->rank != 2) tide_fail("weight must be [rows,width], got %s", TIDE_SHAPE_TEXT(a->x));
  results[0] = select_along(a->x, 0, a->index, BAD_ID);
}
TIDE_OP(embedding, index_args, TIDE_PARAMETER("ids", index), TIDE_PARAMETER("weight", x))

// Adds a list of one entry to a table of half precision. No index can repeat, so nothing needs a wider sum.
static void add_to_one_row(const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index) {
  tide_tensor row = tide_empty_like(listed, table->dtype);
  move(GATHER, table, &row, index, BAD_INDEX);
  tide_map(&map_add, (tide_operand[MAP_INPUTS]){{&row, 0}, {listed, 0}}, &row);
  move(SCATTER_ANY, table, &row, index, BAD_INDEX);
}

// Adds a short list to a long table of half precision, widening only the rows that it names. Each such row elects one
// of its entries, and is summed in that entry's place. Places count from 1, as a bad index reads 0.
static void add_to_few_rows(const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index) {
  tide_tensor ids = without_repeats(index);
  tide_tensor places = tide_empty(ids.device, TIDE_I32, TIDE_SHAPE(ids.shape[1], 1)), candidates, winners;
  tide_map(&map_ramp, (tide_operand[MAP_INPUTS]){{NULL, 1}, {NULL, 1}}, &places);
  tide_try_expand(&places, 3, ids.shape, &candidates);
  tide_tensor votes = tide_empty(ids.device, TIDE_I32, TIDE_SHAPE(ids.shape[0], table->shape[1], ids.shape[2]));
  tide_tensor elected = tide_empty_like(&ids, TIDE_I32);
  tide_tensor sums = tide_empty(ids.device, TIDE_F32, TIDE_SHAPE(listed->shape[0], ids.shape[1] + 1, listed->shape[2]));
  tide_tensor starts = tide_narrow(&sums, 1, 1, ids.shape[1]);
  move(SCATTER_ANY, &votes, &candidates, &ids, BAD_INDEX);
  move(GATHER, &votes, &elected, &ids, BAD_INDEX);
  tide_try_expand(&elected, 3, listed->shape, &winners);
  move(GATHER, table, &starts, index, BAD_INDEX);
  move(SCATTER_ADD, &sums, listed, &winners, BAD_INDEX);
  tide_tensor rows = tide_empty_like(listed, table->dtype);
  move(GATHER, &sums, &rows, &winners, BAD_INDEX);
  move(SCATTER_ANY, table, &rows, index, BAD_INDEX);
}

// Sums are made in the accumulator's dtype, in a copy if the target has another or has no [before,*,after] view.
static void write_through(const index_args *a, const tide_tensor *target, int axis, tide_tensor listed,
                          tide_tensor index) {
  if (tide_is_floating(listed.dtype) && !tide_is_floating(target->dtype))
    tide_fail("source is %s, which a target of %s cannot hold", tide_dtype_names[listed.dtype],
              tide_dtype_names[target->dtype]);
  if (!a->add) listed = tide_cast(&listed, target->dtype);
  if (tide_may_overlap(&listed, target)) listed = tide_clone(&listed, listed.dtype);
  if (tide_may_overlap(&index, target)) index = tide_clone(&index, index.dtype);
  if (tide_count(&listed) == 0) return;
  bool few =
      a->add && tide_is_half(target->dtype) && listed.shape[1] <= tide_min(target->shape[axis] / 3, INT32_MAX - 1);
  tide_tensor table = tide_cast(target, a->add && !few ? tide_accumulator(target->dtype) : target->dtype);
  table = tide_around(&table, axis);
  if (few)
    (listed.shape[1] == 1 ? add_to_one_row : add_to_few_rows)(&table, &listed, &index);
  else
    move(a->add ? SCATTER_ADD : SCATTER, &table, &listed, &index, BAD_INDEX);
  if (table.storage == target->storage) return;
  table = tide_reshape(&table, target->rank, target->shape);
  tide_copy(target, &table);
}

static tide_tensor source_as(const tide_tensor *source, int rank, const int64_t *shape) {
  tide_tensor view;
  if (!tide_try_expand(source, rank, shape, &view))
    tide_fail("source %s does not broadcast to the %s that index picks", TIDE_SHAPE_TEXT(source),
              tide_sizes_text(rank, shape).chars);
  return view;
}

// The inverse of gather.
static void scatter(const index_args *a, tide_tensor *results) {
  (void)results;
  int axis = tide_axis(a->target, "dim", a->dim);
  tide_tensor part = indexed_part(a->target, axis, a->index),
              source = source_as(a->source, a->index->rank, a->index->shape);
  write_through(a, &part, axis, tide_around(&source, axis), tide_around(a->index, axis));
}
TIDE_OP(scatter, index_args, TIDE_ARG(target), TIDE_ARG(dim), TIDE_ARG(index), TIDE_ARG(source), TIDE_OPTION(add))

// The inverse of index_select and embedding.
static void index_put(const index_args *a, tide_tensor *results) {
  (void)results;
  const tide_tensor *target = a->target;
  tide_check_ids(a->index, "index");
  int axis = tide_axis(target, "dim", a->dim);
  tide_integers shape = selection_shape(target, axis, a->index);
  int64_t sizes[3] = {1, tide_count(a->index), 1};
  for (int other = 0; other < target->rank; other++)
    if (other != axis) sizes[other < axis ? 0 : 2] *= target->shape[other];
  tide_tensor source = source_as(a->source, shape.count, shape.at), listed = tide_reshape(&source, 3, sizes);
  write_through(a, target, axis, listed, broadcast_index(a->index, &listed));
}
TIDE_OP(index_put, index_args, TIDE_ARG(target), TIDE_ARG(dim), TIDE_ARG(index), TIDE_ARG(source), TIDE_OPTION(add))
