// Reading and writing by index: gather, index_select, embedding, and their inverses. Indices count from 0. A bad one is
// reported and skipped, and reads as 0.
#include "kernels/elementwise/copy.h"
#include "kernels/index/params.h"

typedef enum { GATHER, SCATTER, SCATTER_ADD } movement;

static const char BAD_INDEX[] = "index holds %lld, out of range for a dimension of %lld (indices count from 0)";
static const char BAD_ID[] = "ids holds %lld, out of range for a weight of %lld rows (ids count from 0)";

static void move_run(movement how, const tide_tensor *table, int64_t at, const tide_tensor *listed, int64_t from,
                     int64_t count) {
  size_t size = (size_t)tide_dtype_size(table->dtype);
  for (int64_t k = 0; k < count; k++, at += table->stride[2], from += listed->stride[2]) {
    if (how == GATHER)
      memcpy(tide_element(listed, from), tide_element(table, at), size);
    else if (how == SCATTER)
      memcpy(tide_element(table, at), tide_element(listed, from), size);
    else if (table->dtype == TIDE_I64)
      ((int64_t *)table->data)[at] += tide_read_integer(listed, from);
    else
      tide_write(table, at, tide_read(table, at) + tide_read(listed, from));
  }
}

static void move_cpu(movement how, const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index,
                     const index_params *p) {
  int64_t run = index->stride[2] == 0 ? p->after : 1;
  for (int64_t i = 0; i < p->before; i++) {
    for (int64_t j = 0; j < p->count; j++) {
      for (int64_t k = 0; k < p->after; k += run) {
        int64_t id = tide_read_integer(index, i * index->stride[0] + j * index->stride[1] + k * index->stride[2]);
        if (id < 0 || id >= p->limit)
          tide_report(p->fault, id, p->limit);
        else
          move_run(how, table, i * table->stride[0] + id * table->stride[1] + k * table->stride[2], listed,
                   i * listed->stride[0] + j * listed->stride[1] + k * listed->stride[2], run);
      }
    }
  }
}

// All three are [before,*,after].
static void move(movement how, const tide_tensor *table, const tide_tensor *listed, const tide_tensor *index,
                 const char *message) {
  if (tide_count(listed) == 0) return;
  index_params p = {tide_strided_of(table),
                    tide_strided_of(listed),
                    tide_strided_of(index),
                    listed->shape[0],
                    listed->shape[1],
                    listed->shape[2],
                    table->shape[1],
                    1,
                    tide_fault_site_for(table->device, message)};
  if (table->device == TIDE_CPU) {
    move_cpu(how, table, listed, index, &p);
    return;
  }
  int64_t width = tide_min(TIDE_VECTOR_BYTES / tide_dtype_size(table->dtype), 8);
  if (index->stride[2] != 0 || !tide_moves_in_vectors(table, width) || !tide_moves_in_vectors(listed, width)) width = 1;
  int64_t columns = p.before * p.after / width;
  bool deterministic = how != GATHER && tide_deterministic;
  if (deterministic) p.partitions = tide_power_of_two_above(tide_min(p.limit, tide_full_gpu_threads() / 2 / columns));
  tide_kernel kernel = {"kernels/index/index.cu",
                        how == GATHER ? "gather" : "scatter",
                        {TIDE_TYPE("TABLE", table->dtype), TIDE_TYPE("LISTED", listed->dtype),
                         TIDE_TYPE("INDEX", index->dtype), TIDE_INT("WIDTH", width),
                         TIDE_INT("ADD", how == SCATTER_ADD), TIDE_INT("DETERMINISTIC", deterministic)},
                        .blocks = tide_ceil_div(columns * (deterministic ? p.partitions : p.count), TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, &p);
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

// Sums are made in the accumulator's dtype, in a copy if the target has another or has no [before,*,after] view.
static void write_through(const index_args *a, const tide_tensor *target, int axis, tide_tensor listed,
                          tide_tensor index) {
  if (tide_is_floating(listed.dtype) && !tide_is_floating(target->dtype))
    tide_fail("source is %s, which a target of %s cannot hold", tide_dtype_names[listed.dtype],
              tide_dtype_names[target->dtype]);
  if (!a->add) listed = tide_cast(&listed, target->dtype);
  if (tide_may_overlap(&listed, target)) listed = tide_clone(&listed, listed.dtype);
  if (tide_may_overlap(&index, target)) index = tide_clone(&index, index.dtype);
  tide_tensor table = tide_cast(target, a->add ? tide_accumulator(target->dtype) : target->dtype);
  table = tide_around(&table, axis);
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
