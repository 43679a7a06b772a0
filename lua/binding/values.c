// Between tensors and Lua's numbers and nested tables, and the traits of the dtypes that they have.
#include <inttypes.h>
#include <math.h>

#include "kernels/elementwise/copy.h"
#include "lua/binding/binding.h"
#include "runtime/plan.h"

enum { MAX_TABLE_ENTRIES = 1 << 26 }; // half of what one LuaJIT array holds

typedef struct {
  const tide_tensor *from;
  tide_tensor tensor;
  int64_t milestone;
} transfer;

static void make_host_tensor(void *data) {
  tide_tensor *x = &((transfer *)data)->tensor;
  *x = tide_empty(TIDE_CPU, x->dtype, x->rank, x->shape);
  tide_retain(x->storage);
}

static void upload(void *data) {
  transfer *t = data;
  t->tensor = tide_empty(TIDE_CUDA, t->from->dtype, t->from->rank, t->from->shape);
  tide_gpu_upload(t->tensor.data, t->from->data, t->from->storage->bytes);
  tide_retain(t->tensor.storage);
}

static void download(void *data) {
  transfer *t = data;
  tide_check_readable();
  t->tensor = tide_contiguous(t->from);
  if (t->from->device == TIDE_CUDA) {
    tide_tensor host = tide_empty(TIDE_CPU, t->from->dtype, t->from->rank, t->from->shape);
    tide_gpu_download(host.data, t->tensor.data, host.storage->bytes);
    t->tensor = host;
  }
  tide_retain(t->tensor.storage);
}

const tide_tensor *tide_push_on_host(lua_State *lua, const tide_tensor *x, const char *function) {
  transfer t = {.from = x};
  tide_run(lua, function, download, &t);
  tide_push_tensor(lua, &t.tensor);
  return tide_to_tensor(lua, -1);
}

// Refuses entries of the table on top of the stack that its length leaves out.
static void check_list(lua_State *lua) {
  int64_t length = (int64_t)lua_objlen(lua, -1), key;
  for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1))
    if (!tide_to_integer(lua, -2, &key) || key < 1 || key > length)
      tide_raise(lua, "tensor: values must be lists with no gaps or named keys, but one has the key %s",
                 tide_describe(lua, -2));
}

// Copies the value on top of the stack, which stands for the axes from `axis` on.
static void fill(lua_State *lua, const tide_tensor *x, int axis, int64_t *written) {
  int type = lua_type(lua, -1);
  if (axis == x->rank) {
    if (type != LUA_TNUMBER && type != LUA_TBOOLEAN)
      tide_raise(lua, "tensor: values of shape %s must be numbers or booleans, but element %" PRId64 " is %s",
                 TIDE_SHAPE_TEXT(x), *written + 1, tide_describe(lua, -1));
    double value = type == LUA_TNUMBER ? lua_tonumber(lua, -1) : lua_toboolean(lua, -1);
    if (!tide_holds(x->dtype, value))
      tide_raise(lua, "tensor: values holds %.16g, which is no %s", value, tide_dtype_names[x->dtype]);
    tide_write(x, (*written)++, value);
    return;
  }
  if (type == LUA_TTABLE) check_list(lua);
  if (type != LUA_TTABLE || (int64_t)lua_objlen(lua, -1) != x->shape[axis])
    tide_raise(lua,
               "tensor: values are ragged: the first entries give shape %s, but one at depth %d has no %" PRId64
               " entries",
               TIDE_SHAPE_TEXT(x), axis + 1, x->shape[axis]);
  for (int i = 1; i <= x->shape[axis]; i++) {
    lua_rawgeti(lua, -1, i);
    fill(lua, x, axis + 1, written);
    lua_pop(lua, 1);
  }
}

static void find_default_device(void *device) { *(tide_device *)device = tide_default_device(); }

// (values, dtype, device): booleans give bool and numbers f32, unless the dtype is given.
TIDE_NATIVE(from_table) {
  if (tide_observed && tide_trace_log.open) return tide_call_observer(lua, "from_table");
  lua_settop(lua, 3);
  transfer t = {0};
  for (lua_pushvalue(lua, 1); lua_istable(lua, -1); lua_rawgeti(lua, -1, 1)) {
    if (t.tensor.rank == TIDE_MAX_RANK) tide_raise(lua, "tensor: values are nested more than 8 deep");
    t.tensor.shape[t.tensor.rank++] = (int64_t)lua_objlen(lua, -1);
  }
  t.tensor.dtype = lua_isboolean(lua, -1) ? TIDE_BOOL : TIDE_F32;
  if (!lua_isnil(lua, 2)) t.tensor.dtype = tide_check_choice(lua, 2, "tensor", "dtype", tide_dtype_names);
  tide_device device = TIDE_CPU;
  if (lua_isnil(lua, 3))
    tide_run(lua, "tensor", find_default_device, &device);
  else
    device = tide_check_choice(lua, 3, "tensor", "device", tide_device_names);
  lua_settop(lua, 1);

  tide_run(lua, "tensor", make_host_tensor, &t);
  tide_push_tensor(lua, &t.tensor);
  t.from = tide_to_tensor(lua, -1);
  lua_pushvalue(lua, 1);
  fill(lua, t.from, 0, &(int64_t){0});
  lua_pop(lua, 1);
  if (device == TIDE_CPU) return 1;
  tide_run(lua, "tensor", upload, &t);
  return tide_push_tensor(lua, &t.tensor), 1;
}

// Pushes the axes from `axis` on.
static void push_values(lua_State *lua, const tide_tensor *x, int axis, int64_t *read) {
  if (axis >= x->rank) {
    double value = tide_read(x, (*read)++);
    if (x->dtype == TIDE_BOOL)
      lua_pushboolean(lua, value != 0);
    else
      lua_pushnumber(lua, isnan(value) ? NAN : value); // LuaJIT would take some NaNs for pointers
    return;
  }
  lua_createtable(lua, (int)x->shape[axis], 0);
  for (int i = 1; i <= x->shape[axis]; i++) {
    push_values(lua, x, axis + 1, read);
    lua_rawseti(lua, -2, i);
  }
}

TIDE_NATIVE(totable) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "totable");
  int64_t entries = 1;
  for (int axis = 0; axis < x->rank && x->shape[axis] > 0; axis++) entries *= x->shape[axis];
  if (entries > MAX_TABLE_ENTRIES)
    tide_raise(lua, "totable: x %s has more than the 2^26 elements that fit a table", TIDE_SHAPE_TEXT(x));
  return push_values(lua, tide_push_on_host(lua, x, "totable"), 0, &(int64_t){0}), 1;
}

static void set_milestone(void *milestone) { *(int64_t *)milestone = tide_gpu_milestone(); }

TIDE_NATIVE(milestone) {
  int64_t milestone = 0;
  tide_run(lua, "milestone", set_milestone, &milestone);
  return lua_pushnumber(lua, (double)milestone), 1;
}

static void download_at(void *data) {
  transfer *t = data;
  if (t->from->device != TIDE_CUDA || !tide_is_contiguous(t->from)) tide_fail("x must be contiguous, and on cuda");
  t->tensor = tide_empty(TIDE_CPU, t->from->dtype, t->from->rank, t->from->shape);
  tide_gpu_download_at(t->milestone, t->tensor.data, t->from->data, t->tensor.storage->bytes);
  tide_retain(t->tensor.storage);
}

// (x, milestone): as totable, of a tensor that nothing has written since then. Later work need not have run.
TIDE_NATIVE(totable_at) {
  transfer t = {.from = tide_check_tensor(lua, 1, "totable"), .milestone = (int64_t)luaL_checknumber(lua, 2)};
  tide_run(lua, "totable", download_at, &t);
  tide_push_tensor(lua, &t.tensor);
  return push_values(lua, &t.tensor, 0, &(int64_t){0}), 1;
}

TIDE_NATIVE(item) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "item");
  if (tide_count(x) != 1) tide_raise(lua, "item: x must have one element, got shape %s", TIDE_SHAPE_TEXT(x));
  return push_values(lua, tide_push_on_host(lua, x, "item"), x->rank, &(int64_t){0}), 1;
}

static void push_traits(lua_State *lua, tide_dtype dtype) {
  const tide_dtype_traits *traits = &tide_traits[dtype];
  lua_newtable(lua);
  tide_set_text(lua, "name", tide_dtype_names[dtype]);
  tide_set_number(lua, "code", dtype);
  tide_set_number(lua, "bytes", traits->bytes);
  tide_set_text(lua, "kind", (const char *[]){"bool", "integer", "real"}[traits->kind]);
  tide_set_number(lua, "digits", traits->digits);
  tide_set_number(lua, "least", traits->least);
  tide_set_text(lua, "accumulator", tide_dtype_names[traits->accumulator]);
  tide_set_text(lua, "safetensors", traits->safetensors);
  tide_set_text(lua, "torch", traits->torch);
}

TIDE_BINDING(values) {
  lua_newtable(lua);
  for (int dtype = 0; dtype < TIDE_DTYPE_COUNT; dtype++) push_traits(lua, dtype), lua_rawseti(lua, -2, dtype + 1);
  lua_setfield(lua, -2, "dtypes");
}
