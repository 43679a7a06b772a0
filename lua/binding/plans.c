// What lua/tide/plan needs: tracing ops, giving traced storages memory, and telling ops where their results go.
#include "lua/binding/binding.h"
#include "runtime/device.h"
#include "runtime/gpu.h"
#include "runtime/plan.h"
#include "runtime/tensor.h"

static void clear_log(void) {
  tide_trace_log.allocations.count = 0;
  tide_trace_log.may_fault = tide_trace_log.is_barrier = tide_trace_log.is_cold = false;
}

// (device, gpu_only) starts to trace, and no arguments stop.
TIDE_NATIVE(tracing) {
  tide_trace_log.open = !lua_isnoneornil(lua, 1);
  if (tide_trace_log.open) tide_trace_log.device = luaL_checkoption(lua, 1, NULL, tide_device_names);
  tide_dry_run = tide_trace_log.open && tide_trace_log.device == TIDE_CUDA;
  tide_gpu_only = lua_toboolean(lua, 2);
  clear_log();
  return 0;
}

TIDE_NATIVE(take_log) {
  const tide_extents *allocations = &tide_trace_log.allocations;
  lua_createtable(lua, (int)allocations->count, 0);
  for (int i = 0; i < allocations->count; i++) {
    lua_pushnumber(lua, (double)allocations->at[i].bytes);
    lua_rawseti(lua, -2, i + 1);
  }
  lua_pushboolean(lua, tide_trace_log.may_fault);
  lua_pushboolean(lua, tide_trace_log.is_barrier);
  lua_pushboolean(lua, tide_trace_log.is_cold);
  clear_log();
  return 4;
}

static void compile_missed(void *wanted) { tide_settle_kernels(*(bool *)wanted); }
TIDE_NATIVE(settle_kernels) { return tide_run(lua, "capture", compile_missed, &(bool){lua_toboolean(lua, 1)}), 0; }

TIDE_NATIVE(storage_of) {
  const tide_storage *storage = tide_check_tensor(lua, 1, "capture")->storage;
  lua_pushnumber(lua, (double)(uintptr_t)storage);
  lua_pushnumber(lua, (double)storage->bytes);
  lua_pushinteger(lua, storage->traced);
  lua_pushboolean(lua, storage->give_back != NULL);
  return 4;
}

// Ends the tracing of x's storage, which is left with no memory. Tells whether another handle has it too.
TIDE_NATIVE(vacate) {
  tide_storage *storage = tide_check_tensor(lua, 1, "capture")->storage;
  if (storage->block) tide_block_give_back(storage->block);
  storage->block = NULL, storage->data = NULL, storage->traced = 0;
  return lua_pushboolean(lua, storage->references > 1), 1;
}

typedef struct {
  tide_storage *storage;
  tide_device device;
} vacancy;

static void take_memory(void *data) {
  const vacancy *v = data;
  v->storage->block = tide_block_take(v->device, v->storage->bytes, &v->storage->data);
}

// (the number from storage_of, device): gives memory to a vacated storage, which the caller must hold.
TIDE_NATIVE(furnish) {
  vacancy v = {(tide_storage *)(uintptr_t)luaL_checknumber(lua, 1), // NOLINT(performance-no-int-to-ptr)
               luaL_checkoption(lua, 2, NULL, tide_device_names)};
  return tide_run(lua, "capture", take_memory, &v), 0;
}

static void make_arena(void *data) {
  tide_tensor *x = data;
  if (x->rank) tide_release_cache(x->device);
  *x = tide_empty(x->device, TIDE_U8, TIDE_SHAPE(x->shape[0]));
  tide_retain(x->storage);
}

// (bytes, device, whether to release the cache first)
TIDE_NATIVE(arena) {
  tide_tensor x = {.device = luaL_checkoption(lua, 2, NULL, tide_device_names),
                   .rank = lua_toboolean(lua, 3),
                   .shape = {(int64_t)luaL_checknumber(lua, 1)}};
  tide_run(lua, "capture", make_arena, &x);
  return tide_push_tensor(lua, &x), 1;
}

static void lend(void *data) {
  tide_tensor *x = data;
  x->storage = tide_storage_borrow(x->data, (size_t)x->shape[0]);
  x->storage->planned = true;
  tide_retain(x->storage);
}

// (x, offset, bytes): that part of x's storage as a storage of its own, which does not keep the memory.
TIDE_NATIVE(borrow) {
  const tide_tensor *whole = tide_check_tensor(lua, 1, "capture");
  int64_t offset = luaL_checkinteger(lua, 2), bytes = luaL_checkinteger(lua, 3);
  tide_tensor x = {NULL, whole->storage->data + offset, TIDE_U8, whole->device, 1, {bytes}, {1}};
  tide_run(lua, "capture", lend, &x);
  return tide_push_tensor(lua, &x), 1;
}

// (x, dtype's code, offset, shape, strides): any view of x's storage.
TIDE_NATIVE(view) {
  tide_tensor x = *tide_check_tensor(lua, 1, "capture");
  x.dtype = (tide_dtype)luaL_checkinteger(lua, 2);
  x.data = x.storage->data + luaL_checkinteger(lua, 3) * tide_dtype_size(x.dtype);
  x.rank = (int)lua_objlen(lua, 4);
  luaL_argcheck(lua, x.rank <= TIDE_MAX_RANK, 4, "too many dimensions");
  for (int axis = 0; axis < x.rank; axis++, lua_pop(lua, 2)) {
    lua_rawgeti(lua, 4, axis + 1), x.shape[axis] = lua_tointeger(lua, -1);
    lua_rawgeti(lua, 5, axis + 1), x.stride[axis] = lua_tointeger(lua, -1);
  }
  if ((size_t)(tide_element(&x, tide_span(&x)) - x.storage->data) > x.storage->bytes && tide_count(&x) > 0)
    tide_raise(lua, "capture: a view of the plan leaves its storage");
  tide_retain(x.storage);
  return tide_push_tensor(lua, &x), 1;
}

static void add_place(void *storage) {
  tide_add_extent(&tide_step_memory.extents, ((tide_storage *)storage)->data, ((tide_storage *)storage)->bytes);
}

// (device, list): the next new tensors there lie in the list's storages, in order. No arguments end that.
TIDE_NATIVE(place) {
  tide_step_memory.extents.count = 0, tide_step_memory.taken = -1;
  if (lua_isnoneornil(lua, 1)) return 0;
  tide_step_memory.device = luaL_checkoption(lua, 1, NULL, tide_device_names);
  for (int i = 1; i <= (int)lua_objlen(lua, 2); i++, lua_pop(lua, 1)) {
    lua_rawgeti(lua, 2, i);
    tide_run(lua, "capture", add_place, tide_check_tensor(lua, -1, "capture")->storage);
  }
  tide_step_memory.taken = 0;
  return 0;
}
