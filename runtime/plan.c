#include "runtime/plan.h"

#include <stdlib.h>

#include "runtime/gpu.h"

tide_op_log tide_trace_log;
tide_placement tide_step_memory = {.taken = -1};
bool tide_gpu_only;

void tide_add_extent(tide_extents *list, char *data, size_t bytes) {
  if (list->count == list->capacity) {
    list->at = tide_checked(realloc(list->at, (size_t)(2 * list->capacity + 16) * sizeof *list->at));
    list->capacity = 2 * list->capacity + 16;
  }
  list->at[list->count++] = (tide_extent){data, bytes};
}

// Aligned as the pool's blocks are, so that ops choose the kernels that they will use, and apart from all real memory.
static char *unused_address(size_t bytes) {
  static const uintptr_t FIRST = (uintptr_t)1 << 62;
  static uintptr_t used;
  tide_gpu();
  uintptr_t address = FIRST + used;
  used = (used + (bytes / 256 + 1) * 256) % FIRST;
  return (char *)address; // NOLINT(performance-no-int-to-ptr)
}

static tide_storage *traced_storage(tide_device device, size_t bytes) {
  tide_storage *storage =
      device == TIDE_CUDA ? tide_storage_borrow(unused_address(bytes), bytes) : tide_storage_new(device, bytes);
  tide_add_extent(&tide_trace_log.allocations, storage->data, bytes);
  storage->traced = tide_trace_log.allocations.count;
  return storage;
}

static tide_storage *placed_storage(tide_placement *step, size_t bytes) {
  if (step->taken == step->extents.count || step->extents.at[step->taken].bytes != bytes)
    tide_fail("it takes other memory than when it was traced, so it cannot be captured");
  tide_storage *storage = tide_storage_borrow(step->extents.at[step->taken++].data, bytes);
  storage->planned = true;
  return storage;
}

tide_storage *tide_plan_storage(tide_device device, size_t bytes) {
  if (tide_trace_log.open && device == tide_trace_log.device) return traced_storage(device, bytes);
  if (tide_step_memory.taken >= 0 && device == tide_step_memory.device) return placed_storage(&tide_step_memory, bytes);
  return tide_storage_new(device, bytes);
}
