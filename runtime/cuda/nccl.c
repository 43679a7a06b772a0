// Transfers between GPUs. NCCL has a stream of its own, forked from the main one and joined to it by events, which is
// also how it enters and leaves a graph that is being recorded.
//
// After a broken link NCCL's kernels spin for ever, and the host then blocks in any driver call: a wait, a copy, or a
// launch into a full queue. So a watchdog thread polls for errors and aborts the communicator, which ends the kernels.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "runtime/cuda/driver.h"
#include "runtime/dtype.h"
#include "runtime/ranks.h"

// nccl.h is not part of the Toolkit. These have not changed since NCCL 2.4.
enum { NCCL_IN_PROGRESS = 7 };
typedef struct {
  char bytes[128];
} nccl_id;
static const int NCCL_OPS[] = {[TIDE_RANKS_SUM] = 0, [TIDE_RANKS_MAX] = 2, [TIDE_RANKS_MIN] = 3};

static struct {
  const char *(*GetErrorString)(int result);
  int (*GetUniqueId)(nccl_id *id);
  int (*CommInitRank)(void **communicator, int size, nccl_id id, int rank);
  int (*CommDestroy)(void *communicator);
  int (*CommAbort)(void *communicator);
  int (*CommGetAsyncError)(void *communicator, int *error);
  int (*GroupStart)(void);
  int (*GroupEnd)(void);
  int (*Broadcast)(const void *from, void *to, size_t count, int type, int root, void *communicator, CUstream);
  int (*Reduce)(const void *from, void *to, size_t count, int type, int op, int root, void *communicator, CUstream);
  int (*AllReduce)(const void *from, void *to, size_t count, int type, int op, void *communicator, CUstream);
  int (*AllGather)(const void *from, void *to, size_t count, int type, void *communicator, CUstream);
  int (*ReduceScatter)(const void *from, void *to, size_t count, int type, int op, void *communicator, CUstream);
} nccl;

static void *communicator;
static CUstream stream;
static CUevent forked, joined;
static bool running; // there are transfers that the main stream has not waited for

enum { POLL_NANOSECONDS = 50 * 1000 * 1000, STUCK_SECONDS = 2 };

static pthread_t watchdog;
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER; // an abort frees the communicator
static atomic_bool disconnecting;

static void *watch_for_errors(void *unused) {
  (void)unused;
  int error = 0;
  while (error == 0 || error == NCCL_IN_PROGRESS) {
    nanosleep(&(struct timespec){0, POLL_NANOSECONDS}, NULL);
    if (disconnecting) return NULL;
    int failure = nccl.CommGetAsyncError(communicator, &error);
    if (failure) error = failure;
  }
  tide_link_error = nccl.GetErrorString(error);
  if (pthread_mutex_timedlock(&in_use, &(struct timespec){time(NULL) + STUCK_SECONDS, 0}) != 0) {
    // The main thread is stuck inside NCCL, where no error can be raised. The launcher ends the other ranks.
    fprintf(stderr, "tide: rank %d: " TIDE_BROKEN_LINK "\n", tide_launched_as()->rank, tide_link_error);
    _exit(1);
  }
  pthread_mutex_unlock(&in_use); // whoever takes it next sees tide_link_error
  nccl.CommAbort(communicator);  // ends the kernels at once, but returns only when their graphs are gone
  return NULL;
}

static void start_watchdog(void) {
  sigset_t all, usual; // signals are for the main thread
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  int failure = pthread_create(&watchdog, NULL, watch_for_errors, NULL);
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
  if (failure) communicator = NULL, tide_fail("cannot start the thread that watches NCCL");
}

static void check(int result, const char *call) {
  if (result != 0)
    tide_fail("NCCL failed to %s: %s. Each rank needs a GPU of its own; NCCL_DEBUG=WARN says more", call,
              nccl.GetErrorString(result));
}

// NCCL waits for every graph that uses a communicator to be destroyed.
static void disconnect(void) {
  tide_nccl_await();
  tide_gpu_wait();
  tide_graphs_destroy();
  disconnecting = true;
  pthread_join(watchdog, NULL);
  tide_nccl_check();
  check(nccl.CommDestroy(communicator), "disconnect");
}

static void connect_ranks(void) {
  // A function runs once before it is recorded, which also has NCCL make the connections that its transfers need.
  if (tide_graph_recording()) tide_fail("a captured function must make the same transfers on every call");
  void *library = tide_open_library("libnccl.so.2", "NCCL, which carries GPU tensors between ranks, is not installed");
#define LOAD(name) nccl.name = (__typeof__(nccl.name))tide_find_symbol(library, "nccl" #name)
  LOAD(GetErrorString), LOAD(GetUniqueId), LOAD(CommInitRank), LOAD(CommDestroy), LOAD(GroupStart), LOAD(GroupEnd);
  LOAD(Broadcast), LOAD(Reduce), LOAD(AllReduce), LOAD(AllGather), LOAD(ReduceScatter);
  LOAD(CommAbort), LOAD(CommGetAsyncError);
  const tide_place *place = tide_join_ranks();
  nccl_id id = {0};
  if (place->rank == 0) check(nccl.GetUniqueId(&id), "start");
  tide_agree("the start of NCCL", 0);
  tide_mpi_transfer(&(tide_transfer){TIDE_BROADCAST, TIDE_U8, id.bytes, sizeof id});
  TIDE_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  TIDE_DRIVER(cuEventCreate, &forked, CU_EVENT_DISABLE_TIMING);
  TIDE_DRIVER(cuEventCreate, &joined, CU_EVENT_DISABLE_TIMING);
  void *made = NULL;
  tide_reclaim_gpu_memory(); // first, as one rank alone could not try again
  check(nccl.CommInitRank(&made, place->size, id, place->rank), "connect the ranks");
  communicator = made;
  start_watchdog();
  tide_before_leaving(disconnect);
}

static int enqueue(const tide_transfer *t) {
  size_t count = (size_t)t->count;
  int type = tide_traits[t->dtype].nccl, op = NCCL_OPS[t->combiner];
  if (t->kind == TIDE_BROADCAST) return nccl.Broadcast(t->data, t->data, count, type, t->root, communicator, stream);
  if (t->kind == TIDE_REDUCE) return nccl.Reduce(t->data, t->data, count, type, op, t->root, communicator, stream);
  if (t->kind == TIDE_ALL_REDUCE) return nccl.AllReduce(t->data, t->data, count, type, op, communicator, stream);
  char *own = t->data + tide_launched_as()->rank * t->count * tide_dtype_size(t->dtype);
  if (t->kind == TIDE_ALL_GATHER) return nccl.AllGather(own, t->data, count, type, communicator, stream);
  return nccl.ReduceScatter(t->data, own, count, type, op, communicator, stream);
}

static int enqueue_group(const tide_transfer *transfers, int64_t count) {
  int result = nccl.GroupStart();
  if (result) return result;
  for (int64_t i = 0; i < count && result == 0; i++)
    if (transfers[i].count > 0) result = enqueue(&transfers[i]);
  int ended = nccl.GroupEnd();
  return result ? result : ended;
}

void tide_nccl_start(const tide_transfer *transfers, int64_t count, uint64_t digest) {
  if (tide_graph_recording()) tide_graph_note_transfers(digest);
  if (tide_compile_only) return;
  if (!communicator) connect_ranks();
  TIDE_DRIVER(cuEventRecord, forked, tide_stream);
  TIDE_DRIVER(cuStreamWaitEvent, stream, forked, 0);
  running = true;
  pthread_mutex_lock(&in_use);
  int result = tide_link_error ? 0 : enqueue_group(transfers, count);
  pthread_mutex_unlock(&in_use);
  tide_nccl_check();
  check(result, "make a transfer");
  // A captured function's first call is when matmuls are timed, and nothing should run beside them.
  if (tide_inside_capture && !tide_graph_recording()) tide_nccl_await();
}

void tide_nccl_await(void) {
  if (!running) return;
  running = false;
  TIDE_DRIVER(cuEventRecord, joined, stream);
  TIDE_DRIVER(cuStreamWaitEvent, tide_stream, joined, 0);
}
