// Ops that every rank calls together. This file brings tensors into the form that MPI and NCCL take.
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "kernels/elementwise/copy.h"
#include "runtime/plan.h"
#include "runtime/ranks.h"

static const char *const COMBINERS[] = {"sum", "max", "min", NULL};

typedef struct {
  tide_tensors tensors;
  const tide_tensor *x;
  const char *roots; // a rank for each tensor, with spaces between
  const char *label; // must be the same on every rank
  int op;
  bool background;
} collective_args;

// The pool assumes one stream, so memory that NCCL may still be using must not go back to it.
static struct {
  tide_storage **at;
  int64_t count;
} in_flight;

static void await(void) {
  tide_nccl_await();
  while (in_flight.count > 0) tide_release(in_flight.at[--in_flight.count]);
}

static void keep_until_awaited(tide_storage *storage) {
  size_t bytes = (size_t)(in_flight.count + 1) * sizeof(tide_storage *);
  in_flight.at = (tide_storage **)tide_checked(realloc((void *)in_flight.at, bytes));
  tide_retain(in_flight.at[in_flight.count++] = storage);
}

static bool only_copies(tide_collective kind) { return kind == TIDE_BROADCAST || kind == TIDE_ALL_GATHER; }

// The dtype that a tensor travels in.
static tide_dtype carrier(tide_collective kind, tide_dtype dtype) {
  if (only_copies(kind) || tide_dtype_size(dtype) >= 4) return dtype;
  return tide_is_floating(dtype) ? TIDE_F32 : TIDE_I32;
}

static tide_transfer transfer_of(tide_collective kind, const tide_tensor *buffer, int64_t count, int root, int op) {
  if (only_copies(kind))
    return (tide_transfer){kind, TIDE_U8, buffer->data, count * tide_dtype_size(buffer->dtype), root};
  return (tide_transfer){kind, buffer->dtype, buffer->data, count, root, (tide_combiner)op};
}

static uint64_t with_text(uint64_t digest, const char *text) {
  return text ? XXH64(text, strlen(text), digest) : digest;
}

// One transfer for each of `given`, which are the caller's tensors.
static void exchange(const collective_args *a, tide_tensors given, const tide_transfer *transfers) {
  tide_trace_log.is_barrier = true;
  if (tide_join_ranks()->size == 1 || (tide_dry_run && given.at[0]->device == TIDE_CUDA)) return;
  uint64_t digest = with_text(with_text(0, a->roots), a->label);
  for (int64_t i = 0; i < given.count; i++)
    digest = with_text(with_text(digest, TIDE_SHAPE_TEXT(given.at[i])), tide_dtype_names[given.at[i]->dtype]);
  const tide_tensor *x = given.at[0];
  char action[512], detail[32] = "";
  if (!only_copies(transfers->kind)) snprintf(detail, sizeof detail, " (%s)", COMBINERS[a->op]);
  if (transfers->kind == TIDE_BROADCAST) snprintf(detail, sizeof detail, " (from %d)", transfers->root);
  snprintf(action, sizeof action, "%s%s of %s %s%s on %s", tide_scope_name(), detail, tide_dtype_names[x->dtype],
           TIDE_SHAPE_TEXT(x), given.count > 1 ? " and more" : "", tide_device_names[x->device]);
  if (!tide_graph_recording()) tide_agree(action, digest); // they agree before each replay, and may record alone
  if (x->device == TIDE_CUDA) tide_nccl_start(transfers, given.count, with_text(digest, action));
  for (int64_t i = 0; x->device == TIDE_CPU && i < given.count; i++) tide_mpi_transfer(&transfers[i]);
}

static int next_root(const char **roots) {
  char *end = NULL;
  long root = strtol(*roots, &end, 10);
  if (end == *roots || root < 0 || root >= tide_join_ranks()->size)
    tide_fail("roots must give a rank from 0 to %d for each tensor", tide_join_ranks()->size - 1);
  *roots = end;
  return (int)root;
}

static void in_place(tide_collective kind, const collective_args *a) {
  int64_t count = a->tensors.count;
  if (count == 0) return;
  tide_tensor *buffers = tide_scratch((size_t)count * sizeof *buffers);
  tide_transfer *transfers = tide_scratch((size_t)count * sizeof *transfers);
  const char *roots = a->roots;
  bool staged = false;
  for (int64_t i = 0; i < count; i++) {
    const tide_tensor *x = a->tensors.at[i];
    tide_dtype dtype = carrier(kind, x->dtype);
    buffers[i] = dtype == x->dtype ? tide_contiguous(x) : tide_clone(x, dtype);
    staged |= buffers[i].storage != x->storage;
    transfers[i] = transfer_of(kind, &buffers[i], tide_count(x), roots ? next_root(&roots) : 0, a->op);
  }
  exchange(a, a->tensors, transfers);
  if (staged || !a->background) await();
  for (int64_t i = 0; i < count; i++) {
    if (buffers[i].storage != a->tensors.at[i]->storage) tide_copy(a->tensors.at[i], &buffers[i]);
    if (a->background && !staged && !tide_trace_log.open) keep_until_awaited(buffers[i].storage);
  }
}

#define IN_PLACE TIDE_ARG(tensors, .written = true), TIDE_OPTION(roots), TIDE_OPTION(label), TIDE_OPTION(background)

static void broadcast(const collective_args *a, tide_tensor *results) { (void)results, in_place(TIDE_BROADCAST, a); }
TIDE_OP(broadcast, collective_args, IN_PLACE)

// With `roots`, only a tensor's root is sure to get its result. In the `background`, the tensors must be left alone
// until await_transfers.
static void all_reduce(const collective_args *a, tide_tensor *results) {
  (void)results;
  in_place(a->roots ? TIDE_REDUCE : TIDE_ALL_REDUCE, a);
}
TIDE_OP(all_reduce, collective_args, IN_PLACE, TIDE_OPTION(op, .choices = COMBINERS))

static void await_transfers(const collective_args *a, tide_tensor *results) { (void)a, (void)results, await(); }
TIDE_OP(await_transfers, collective_args, {0})

static void exchange_parts(tide_collective kind, const collective_args *a, const tide_tensor *whole) {
  tide_transfer transfer = transfer_of(kind, whole, tide_count(whole) / tide_join_ranks()->size, 0, a->op);
  exchange(a, (tide_tensors){1, (const tide_tensor *[]){a->x}}, &transfer);
  await();
}

static tide_tensor own_part(const tide_tensor *whole) {
  const tide_place *place = tide_join_ranks();
  int64_t rows = whole->shape[0] / place->size;
  return tide_narrow(whole, 0, place->rank * rows, rows);
}

static void all_gather(const collective_args *a, tide_tensor *results) {
  tide_tensor joined = a->x->rank == 0 ? tide_reshape(a->x, TIDE_SHAPE(1)) : *a->x;
  joined.shape[0] *= tide_join_ranks()->size;
  results[0] = tide_empty_like(&joined, joined.dtype);
  tide_tensor own = own_part(&results[0]);
  tide_copy(&own, a->x);
  exchange_parts(TIDE_ALL_GATHER, a, &results[0]);
}
TIDE_OP(all_gather, collective_args, TIDE_ARG(x))

static void reduce_scatter(const collective_args *a, tide_tensor *results) {
  int size = tide_join_ranks()->size;
  if (a->x->rank == 0 || a->x->shape[0] % size != 0)
    tide_fail("x must have a first dimension that is a multiple of the count of ranks, %d, got %s", size,
              TIDE_SHAPE_TEXT(a->x));
  tide_tensor whole = tide_clone(a->x, carrier(TIDE_REDUCE_SCATTER, a->x->dtype)), own = own_part(&whole);
  exchange_parts(TIDE_REDUCE_SCATTER, a, &whole);
  results[0] = tide_clone(&own, a->x->dtype);
}
TIDE_OP(reduce_scatter, collective_args, TIDE_ARG(x), TIDE_OPTION(op, .choices = COMBINERS))
