// Where new tensors lie while a captured function is traced, and while its plan runs. The rest is in lua/tide/plan.
#pragma once
#include "runtime/storage.h"

typedef struct {
  char *data;
  size_t bytes;
} tide_extent;

typedef struct {
  tide_extent *at;
  int64_t count, capacity;
} tide_extents;
void tide_add_extent(tide_extents *list, char *data, size_t bytes);

// What ops have done since the tracer last asked.
typedef struct {
  bool open;
  tide_device device; // new tensors there are traced; on the GPU, they get addresses but no memory
  tide_extents allocations;
  bool may_fault;  // so it must run, even if nothing reads its results
  bool is_barrier; // other ranks take part, so no work may move past it
  bool is_cold;    // it needs a kernel that is not loaded
} tide_op_log;
extern tide_op_log tide_trace_log;
extern bool tide_gpu_only; // the trace is for a graph, so CPU tensors are refused

// The memory that the running step of a plan is to take, in order.
typedef struct {
  tide_device device;
  tide_extents extents;
  int64_t taken; // -1 outside a step
} tide_placement;
extern tide_placement tide_step_memory;

tide_storage *tide_plan_storage(tide_device device, size_t bytes); // for a new tensor; else as tide_storage_new
