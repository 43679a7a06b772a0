// Makes a Lua function of every op, by reading its parameters: positional ones first, then one table of options.
#include <string.h>

#include "lua/binding/binding.h"
#include "runtime/op.h"

enum { MAX_OPTIONS = 32 };

static _Noreturn void refuse(lua_State *lua, int index, const tide_op *op, const char *name, const char *expected) {
  bool compared = lua_isboolean(lua, index) && strstr(expected, "tensor");
  tide_raise(lua, "%s: %s must be %s, got %s%s", op->title, name, expected, tide_describe(lua, index),
             compared ? " (== compares identity; tensors compare with :eq, :lt and the like)" : "");
}

static void read_integers(lua_State *lua, int index, const tide_op *op, const char *name, tide_integers *list) {
  list->count = 1;
  if (tide_to_integer(lua, index, &list->at[0])) return;
  if (!lua_istable(lua, index)) refuse(lua, index, op, name, "an integer or a list of integers");
  size_t count = lua_objlen(lua, index), keys = 0;
  if (count > TIDE_MAX_RANK) tide_raise(lua, "%s: %s has %zu entries, and the limit is 8", op->title, name, count);
  for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1)) keys++;
  if (keys != count) tide_raise(lua, "%s: %s must be a list of integers, with no gaps or named keys", op->title, name);
  list->count = (int)count;
  for (int i = 0; i < list->count; i++) {
    lua_rawgeti(lua, index, i + 1);
    if (!tide_to_integer(lua, -1, &list->at[i])) refuse(lua, -1, op, name, "a list of integers");
    lua_pop(lua, 1);
  }
}

// The array of pointers is a userdata, which stays at the bottom of the stack's spare part until the op returns.
static void read_tensors(lua_State *lua, int index, int base, const tide_op *op, const char *name, tide_tensors *list) {
  if (!lua_istable(lua, index)) refuse(lua, index, op, name, "a list of tensors");
  list->count = (int64_t)lua_objlen(lua, index);
  luaL_checkstack(lua, 4, NULL);
  list->at = lua_newuserdata(lua, (size_t)list->count * sizeof(tide_tensor *));
  for (int i = 0; i < list->count; i++) {
    lua_rawgeti(lua, index, i + 1);
    if (!(list->at[i] = tide_to_tensor(lua, -1))) refuse(lua, -1, op, name, "a list of tensors");
    lua_pop(lua, 1);
  }
  lua_insert(lua, base + 1);
}

static void read_argument(lua_State *lua, int index, int base, const tide_op *op, const tide_parameter *parameter,
                          char *args) {
  void *field = args + parameter->offset;
  const char *name = parameter->name;
  bool is_number = lua_type(lua, index) == LUA_TNUMBER;
  switch (parameter->kind) {
  case TIDE_TENSOR:
  case TIDE_TARGET:
    if (!(*(tide_tensor **)field = tide_to_tensor(lua, index))) refuse(lua, index, op, name, "a tensor");
    break;
  case TIDE_OPERAND:
    *(tide_operand *)field = (tide_operand){tide_to_tensor(lua, index), is_number ? lua_tonumber(lua, index) : 0};
    if (!is_number && !((tide_operand *)field)->tensor) refuse(lua, index, op, name, "a tensor or a number");
    break;
  case TIDE_NUMBER:
    if (!is_number) refuse(lua, index, op, name, "a number");
    *(double *)field = lua_tonumber(lua, index);
    break;
  case TIDE_INTEGER:
    if (!tide_to_integer(lua, index, field)) refuse(lua, index, op, name, "an integer");
    break;
  case TIDE_FLAG:
    if (!lua_isboolean(lua, index)) refuse(lua, index, op, name, "true or false");
    *(bool *)field = lua_toboolean(lua, index);
    break;
  case TIDE_CHOICE: *(int *)field = tide_check_choice(lua, index, op->title, name, parameter->choices); break;
  case TIDE_INTEGERS: read_integers(lua, index, op, name, field); break;
  case TIDE_TENSORS: read_tensors(lua, index, base, op, name, field); break;
  case TIDE_STRING:
    if (lua_type(lua, index) != LUA_TSTRING) refuse(lua, index, op, name, "a string");
    *(const char **)field = lua_tostring(lua, index);
    break;
  case TIDE_OPAQUE: break;
  }
}

static void read_options(lua_State *lua, int index, int base, const tide_op *op, const tide_parameter *options,
                         char *args) {
  if (!lua_istable(lua, index)) refuse(lua, index, op, "the options", "a table");
  for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1)) {
    if (lua_type(lua, -2) != LUA_TSTRING) refuse(lua, -2, op, "an option's name", "a string");
    const char *key = lua_tostring(lua, -2), *names[MAX_OPTIONS + 1];
    int found = 0;
    for (; (names[found] = options[found].name) && strcmp(key, names[found]) != 0; found++) continue;
    if (!names[found]) tide_raise_unknown(lua, op->title, "option", key, names);
    read_argument(lua, lua_gettop(lua), base, op, &options[found], args);
  }
}

static int call_op(lua_State *lua) {
  const tide_op *op = lua_touserdata(lua, lua_upvalueindex(1));
  if (tide_observed) return tide_call_observer(lua, op->name);
  _Alignas(max_align_t) char args[TIDE_MAX_ARGS_BYTES] = {0};
  int given = lua_gettop(lua), index = 1;
  const tide_parameter *parameter = op->parameters;
  for (; parameter->name && !parameter->named; parameter++, index++) {
    if (parameter->optional && (index > given || lua_isnil(lua, index)))
      tide_set_fallback(parameter, args);
    else if (index > given)
      tide_raise(lua, "%s: %s is missing", op->title, parameter->name);
    else
      read_argument(lua, index, given, op, parameter, args);
  }
  if (parameter->name) {
    for (const tide_parameter *option = parameter; option->name; option++) tide_set_fallback(option, args);
    if (index <= given && !lua_isnil(lua, index)) read_options(lua, index, given, op, parameter, args);
    index++;
  }
  for (; index <= given; index++)
    if (!lua_isnil(lua, index))
      tide_raise(lua, "%s: argument %d, %s, is one too many", op->title, index, tide_describe(lua, index));

  tide_tensor results[TIDE_MAX_RESULTS];
  for (int i = 0; i < TIDE_MAX_RESULTS; i++) results[i].storage = NULL;
  tide_caller = lua;
  const char *failure = tide_call(op, args, results);
  if (failure) tide_raise(lua, "%s", failure);
  int count = TIDE_MAX_RESULTS;
  while (count > 0 && !results[count - 1].storage) count--;
  for (int i = 0; i < count; i++) {
    if (results[i].storage)
      tide_push_tensor(lua, &results[i]);
    else
      lua_pushnil(lua);
  }
  return count;
}

// The type that read_argument accepts, as LuaLS writes it.
static void push_type(lua_State *lua, const tide_parameter *parameter) {
  static const char *const types[] = {
      [TIDE_TENSOR] = "tide.Tensor",   [TIDE_TARGET] = "tide.Tensor", [TIDE_TENSORS] = "tide.Tensor[]",
      [TIDE_OPERAND] = "tide.Operand", [TIDE_NUMBER] = "number",      [TIDE_INTEGER] = "integer",
      [TIDE_INTEGERS] = "tide.Sizes",  [TIDE_FLAG] = "boolean",       [TIDE_CHOICE] = "",
      [TIDE_STRING] = "string",        [TIDE_OPAQUE] = "any"};
  lua_pushstring(lua, types[parameter->kind]);
  for (int i = 0; parameter->choices && parameter->choices[i]; i++) {
    lua_pushfstring(lua, "%s\"%s\"", i ? "|" : "", parameter->choices[i]);
    lua_concat(lua, 2);
  }
}

// Gives each op's parameters, by its name.
static int signatures(lua_State *lua) {
  lua_newtable(lua);
  for (const tide_op *op = tide_first_op(); op; op = op->next) {
    lua_newtable(lua);
    for (int i = 0; op->parameters[i].name; i++) {
      const tide_parameter *parameter = &op->parameters[i];
      lua_newtable(lua);
      tide_set_text(lua, "name", parameter->name);
      tide_set_text(lua, "use", parameter->named ? "option" : parameter->optional ? "optional" : "required");
      push_type(lua, parameter);
      lua_setfield(lua, -2, "type");
      lua_rawseti(lua, -2, i + 1);
    }
    lua_setfield(lua, -2, op->name);
  }
  return 1;
}

TIDE_BINDING(ops) {
  lua_pushcfunction(lua, signatures);
  lua_setfield(lua, -2, "signatures");
  lua_newtable(lua);
  for (const tide_op *op = tide_first_op(); op; op = op->next) {
    lua_pushlightuserdata(lua, (void *)op);
    lua_pushcclosure(lua, call_op, 1);
    lua_setfield(lua, -2, op->name);
  }
  lua_setfield(lua, -2, "kernels");
}
