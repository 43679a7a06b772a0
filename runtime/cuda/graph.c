// CUDA graphs. A graph replays into fixed addresses, and whoever records one keeps that memory.
#include <stdlib.h>

#include "runtime/cuda/driver.h"
#include "runtime/ranks.h"
#include "runtime/storage.h"

struct tide_graph {
  int64_t serial;
  CUgraphExec executable;
  tide_storage **holds; // what it writes
  int64_t hold_count, hold_capacity;
  uint64_t transfers; // a digest of those between ranks, or 0 for none
  bool dropped;
  tide_graph *next;
};

static tide_graph *recording, *graphs;

bool tide_graph_recording(void) { return recording != NULL; }

static void destroy(tide_graph *graph) {
  if (graph->executable) tide_driver.cuGraphExecDestroy(graph->executable);
  graph->executable = NULL;
}

static void destroy_dropped(void) {
  for (tide_graph **link = &graphs; *link;) {
    tide_graph *graph = *link;
    if (graph->dropped) {
      *link = graph->next;
      destroy(graph);
      free(graph);
    } else {
      link = &graph->next;
    }
  }
}

void tide_graphs_destroy(void) {
  for (tide_graph *graph = graphs; graph; graph = graph->next) destroy(graph);
}

void tide_graph_note_transfers(uint64_t digest) { recording->transfers = (recording->transfers * 31 + digest) | 1; }

tide_graph *tide_graph_begin(void) {
  static int64_t serial;
  if (recording) tide_fail("another graph is being recorded");
  tide_gpu();
  destroy_dropped();
  recording = tide_checked(malloc(sizeof *recording));
  *recording = (tide_graph){.serial = ++serial, .next = graphs};
  graphs = recording;
  // Relaxed, so that kernels can be loaded meanwhile.
  TIDE_DRIVER(cuStreamBeginCapture, tide_stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  return recording;
}

void tide_graph_hold(tide_storage *written) {
  tide_graph *graph = recording;
  written->holds = written->holder == graph->serial ? written->holds + 1 : 1;
  if (written->holds > 1) return;
  if (graph->hold_count == graph->hold_capacity) {
    int64_t capacity = 2 * graph->hold_capacity + 64;
    graph->holds = (tide_storage **)tide_checked(realloc((void *)graph->holds, (size_t)capacity * sizeof(void *)));
    graph->hold_capacity = capacity;
  }
  written->holder = graph->serial;
  tide_retain(graph->holds[graph->hold_count++] = written);
}

int64_t tide_graph_writes(const tide_storage *storage) {
  if (!recording || !storage->block) return INT64_MAX; // writes to a plan's memory, or to borrowed memory, go unseen
  int64_t writes = 0;
  for (int64_t i = 0; i < recording->hold_count; i++) {
    const tide_storage *held = recording->holds[i];
    if (held->data < storage->data + storage->bytes && storage->data < held->data + held->bytes) writes += held->holds;
  }
  return writes;
}

static CUresult stop_recording(CUgraph *recorded) {
  recording = NULL;
  return tide_compile_only ? CUDA_SUCCESS : tide_driver.cuStreamEndCapture(tide_stream, recorded);
}

void tide_graph_end(tide_graph *graph) {
  CUgraph recorded = NULL;
  tide_check_driver(stop_recording(&recorded), "cuStreamEndCapture");
  if (!recorded) return;
  CUresult result = tide_driver.cuGraphInstantiateWithFlags(&graph->executable, recorded, 0);
  tide_driver.cuGraphDestroy(recorded);
  tide_check_driver(result, "cuGraphInstantiate");
}

void tide_graph_abandon(tide_graph *graph) {
  CUgraph recorded = NULL;
  if (recording == graph) stop_recording(&recorded);
  if (recorded) tide_driver.cuGraphDestroy(recorded);
}

void tide_graph_replay(tide_graph *graph) {
  tide_raise_fault(TIDE_CUDA);
  tide_nccl_check();
  if (graph->transfers) tide_agree("the replay of a captured function", graph->transfers);
  tide_gpu_uses++;
  TIDE_DRIVER(cuGraphLaunch, graph->executable, tide_stream);
  for (int64_t i = 0; i < graph->hold_count; i++) graph->holds[i]->version++;
}

void tide_graph_drop(tide_graph *graph) {
  for (int64_t i = 0; i < graph->hold_count; i++) tide_release(graph->holds[i]);
  free((void *)graph->holds);
  graph->dropped = true;
}
