// A tensor in Lua: a full userdata that holds a tide_tensor and one reference to its storage.
#include "lua/binding/binding.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

typedef struct {
  tide_tensor tensor;
  int64_t version; // of the storage, when this handle was made
  char *start;     // of the storage, when last seen: one that was traced gets its memory later
  const void *tag;
} handle;

static const char TAG;
static const char METATABLE[] = "tide.Tensor";

static handle *to_handle(lua_State *lua, int index) {
  if (lua_type(lua, index) != LUA_TUSERDATA || lua_objlen(lua, index) != sizeof(handle)) return NULL;
  handle *found = lua_touserdata(lua, index);
  return found->tag == &TAG ? found : NULL;
}

tide_tensor *tide_to_tensor(lua_State *lua, int index) {
  handle *found = to_handle(lua, index);
  if (!found) return NULL;
  const tide_storage *storage = found->tensor.storage;
  if (!storage || (found->start != storage->data && !storage->data))
    tide_raise(lua, "this tensor's memory has been released");
  if (found->start != storage->data) {
    found->tensor.data = storage->data + (found->tensor.data - found->start);
    found->start = storage->data;
  }
  return &found->tensor;
}

tide_tensor *tide_check_tensor(lua_State *lua, int index, const char *function) {
  tide_tensor *x = tide_to_tensor(lua, index);
  if (x) return x;
  tide_raise(lua, "%s: x must be a tensor, got %s (methods take a colon: x:%s())", function, tide_describe(lua, index),
             function);
}

void tide_push_tensor(lua_State *lua, const tide_tensor *x) {
  *(handle *)lua_newuserdata(lua, sizeof(handle)) = (handle){*x, x->storage->version, x->storage->data, &TAG};
  luaL_getmetatable(lua, METATABLE);
  lua_setmetatable(lua, -2);
}

TIDE_NATIVE(is_tensor) { return lua_pushboolean(lua, to_handle(lua, 1) != NULL), 1; }

// Gives up the storage now, without waiting for the collector.
TIDE_NATIVE(release) {
  handle *found = to_handle(lua, 1);
  if (found && found->tensor.storage) tide_release(found->tensor.storage);
  if (found) found->tensor.storage = NULL;
  return 0;
}

// Another handle on the same elements, with no autograd record.
TIDE_NATIVE(alias) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "detach");
  tide_retain(x->storage);
  return tide_push_tensor(lua, x), 1;
}

// Points the first handle at the second's elements.
TIDE_NATIVE(rebind) {
  tide_tensor *x = tide_check_tensor(lua, 1, "rebind"), old = *x;
  *x = *tide_check_tensor(lua, 2, "rebind");
  to_handle(lua, 1)->start = x->storage->data;
  tide_retain(x->storage);
  tide_release(old.storage);
  return 0;
}

// Whether the storage has been written to since this handle was made.
TIDE_NATIVE(changed) {
  const handle *x = (const handle *)tide_check_tensor(lua, 1, "changed");
  return lua_pushboolean(lua, x->version != x->tensor.storage->version), 1;
}

// Whether this handle is contiguous, fills its storage, and is alone in holding it.
TIDE_NATIVE(owns_storage) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "owns_storage");
  bool whole = tide_is_contiguous(x) && (size_t)(tide_count(x) * tide_dtype_size(x->dtype)) == x->storage->bytes;
  if (x->storage->traced) return lua_pushboolean(lua, whole && x->storage->references == 2), 1; // one is the trace's
  return lua_pushboolean(lua, whole && x->storage->block && x->storage->references == 1), 1;
}

TIDE_NATIVE(shares_storage) {
  const tide_tensor *a = tide_check_tensor(lua, 1, "shares_storage"), *b = tide_check_tensor(lua, 2, "shares_storage");
  return lua_pushboolean(lua, a->storage == b->storage), 1;
}

TIDE_NATIVE(storage_id) {
  return lua_pushfstring(lua, "%p", (void *)tide_check_tensor(lua, 1, "storage_id")->storage), 1;
}

TIDE_NATIVE(same_shape) {
  const tide_tensor *a = tide_check_tensor(lua, 1, "same_shape"), *b = tide_check_tensor(lua, 2, "same_shape");
  return lua_pushboolean(lua, tide_has_shape(a, b->rank, b->shape)), 1;
}

static int push_integers(lua_State *lua, int count, const int64_t *values) {
  lua_createtable(lua, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(lua, values[i]);
    lua_rawseti(lua, -2, i + 1);
  }
  return 1;
}

TIDE_NATIVE(shape) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "shape");
  return push_integers(lua, x->rank, x->shape);
}

TIDE_NATIVE(strides) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "strides");
  return push_integers(lua, x->rank, x->stride);
}

TIDE_NATIVE(offset) {
  const tide_tensor *x = tide_check_tensor(lua, 1, "offset");
  return lua_pushinteger(lua, (x->data - x->storage->data) / tide_dtype_size(x->dtype)), 1;
}

typedef struct {
  const tide_tensor *x;
  int64_t dim;
} dimension;

static void resolve(void *data) {
  dimension *d = data;
  d->dim = tide_axis(d->x, "dim", d->dim);
}

static int axis_at(lua_State *lua, const char *function) {
  dimension d = {tide_check_tensor(lua, 1, function), 0};
  if (!tide_to_integer(lua, 2, &d.dim))
    tide_raise(lua, "%s: dim must be an integer, got %s", function, tide_describe(lua, 2));
  tide_run(lua, function, resolve, &d);
  return (int)d.dim;
}

// (x, dim, function): the dimension counted from the front.
TIDE_NATIVE(dimension) { return lua_pushinteger(lua, axis_at(lua, luaL_checkstring(lua, 3)) + 1), 1; }

TIDE_NATIVE(size) {
  int axis = axis_at(lua, "size");
  return lua_pushinteger(lua, tide_to_tensor(lua, 1)->shape[axis]), 1;
}

TIDE_NATIVE(rank) { return lua_pushinteger(lua, tide_check_tensor(lua, 1, "rank")->rank), 1; }
TIDE_NATIVE(numel) { return lua_pushinteger(lua, tide_count(tide_check_tensor(lua, 1, "numel"))), 1; }

TIDE_NATIVE(dtype) { return lua_pushstring(lua, tide_dtype_names[tide_check_tensor(lua, 1, "dtype")->dtype]), 1; }

TIDE_NATIVE(device) { return lua_pushstring(lua, tide_device_names[tide_check_tensor(lua, 1, "device")->device]), 1; }

TIDE_NATIVE(is_contiguous) {
  return lua_pushboolean(lua, tide_is_contiguous(tide_check_tensor(lua, 1, "is_contiguous"))), 1;
}

TIDE_BINDING(handles) {
  luaL_newmetatable(lua, METATABLE);
  lua_pushcfunction(lua, native_release);
  lua_setfield(lua, -2, "__gc");
  lua_setfield(lua, -2, "metatable");
}
