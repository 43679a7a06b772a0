// The tables of tide.tokenizer. lua/tide/tokenizer/ reads the settings, and checks what users give.
#include <string.h>

#include "runtime/binding/binding.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

static const char TABLES[] = "tide.tokenizer_tables";

typedef struct {
  tide_tokenizer t;
  json_t *vocabulary, *merges; // from parsing until building
  bool built;
} tables;

// The arguments and result of what runs under tide_protect.
typedef struct {
  tables *tables;
  const char *text;
  size_t length;
  int64_t id;
  tide_token token;
  bool special;
  tide_tensor ids;
} request;

static tables *check_built(lua_State *lua) {
  tables *self = luaL_checkudata(lua, 1, TABLES);
  luaL_argcheck(lua, self->built, 1, "is not built");
  return self;
}

static int free_tables(lua_State *lua) {
  tables *self = lua_touserdata(lua, 1);
  json_decref(self->vocabulary), json_decref(self->merges), tide_free_tokenizer(&self->t);
  return 0;
}

static json_t *take_member(json_t *object, const char *key) {
  json_t *member = json_incref(json_object_get(object, key));
  json_object_del(object, key);
  return member;
}

// (text): tables to build, and the JSON less its vocabulary and merges; or nil and a reason.
static int parse(lua_State *lua) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  tables *self = memset(lua_newuserdata(lua, sizeof *self), 0, sizeof *self);
  luaL_setmetatable(lua, TABLES);
  json_error_t error;
  json_t *root = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error), *model = json_object_get(root, "model");
  if (!root) return lua_pushnil(lua), lua_pushfstring(lua, "%s at byte %d", error.text, error.position), 2;
  self->vocabulary = take_member(model, "vocab"), self->merges = take_member(model, "merges");
  char *settings = json_dumps(root, JSON_COMPACT);
  json_decref(root);
  lua_pushstring(lua, settings);
  free(settings);
  return 2;
}

static void read_vocabulary(void *data) {
  tables *self = ((request *)data)->tables;
  tide_read_vocabulary(&self->t, self->vocabulary, self->merges);
}
static void add_split(void *data) { tide_add_split(&((request *)data)->tables->t, ((request *)data)->text); }
static void add_token(void *data) {
  const request *r = data;
  tide_add_token(&r->tables->t, r->id, r->token);
}

// These leave the field on the stack.
static const char *text_field(lua_State *lua, int index, const char *name) {
  return lua_getfield(lua, index, name), luaL_checkstring(lua, -1);
}
static int64_t integer_field(lua_State *lua, int index, const char *name) {
  int64_t value = -1;
  return lua_getfield(lua, index, name), tide_to_integer(lua, -1, &value), value;
}
static bool flag_field(lua_State *lua, int index, const char *name) {
  return lua_getfield(lua, index, name), lua_toboolean(lua, -1);
}

// (tables, settings): the number of ids, and whether every byte has one; or nil and a reason.
static int build(lua_State *lua) {
  enum { SETTINGS = 2, PATTERNS, ADDED, ITEM };
  request r = {luaL_checkudata(lua, 1, TABLES)};
  tide_tokenizer *t = &r.tables->t;
  luaL_argcheck(lua, !t->vocabulary, 1, "is built already");
  t->ignore_merges = flag_field(lua, SETTINGS, "ignore_merges");
  t->prefix_space_at = (int)integer_field(lua, SETTINGS, "prefix_space_at");
  lua_settop(lua, SETTINGS), lua_getfield(lua, SETTINGS, "patterns"), lua_getfield(lua, SETTINGS, "added");
  luaL_checktype(lua, PATTERNS, LUA_TTABLE), luaL_checktype(lua, ADDED, LUA_TTABLE);
  const char *failure = tide_protect("", read_vocabulary, &r);
  for (int i = 1; !failure && i <= (int)lua_objlen(lua, PATTERNS); i++, lua_settop(lua, ADDED)) {
    lua_rawgeti(lua, PATTERNS, i);
    r.text = luaL_checkstring(lua, ITEM);
    failure = tide_protect("", add_split, &r);
  }
  for (int i = 1; !failure && i <= (int)lua_objlen(lua, ADDED); i++, lua_settop(lua, ADDED)) {
    lua_rawgeti(lua, ADDED, i);
    r.id = integer_field(lua, ITEM, "id");
    r.token = (tide_token){.text = text_field(lua, ITEM, "content"),
                           .special = flag_field(lua, ITEM, "special"),
                           .normalized = flag_field(lua, ITEM, "normalized"),
                           .single_word = flag_field(lua, ITEM, "single_word"),
                           .lstrip = flag_field(lua, ITEM, "lstrip"),
                           .rstrip = flag_field(lua, ITEM, "rstrip")};
    failure = tide_protect("", add_token, &r);
  }
  json_decref(r.tables->merges), r.tables->merges = NULL;
  if (failure) return lua_pushnil(lua), lua_pushstring(lua, failure + strlen(": ")), 2;
  r.tables->built = true;
  bool complete = true;
  for (int byte = 0; byte < 256; byte++) complete &= t->byte_ids[byte] >= 0;
  return lua_pushinteger(lua, t->size), lua_pushboolean(lua, complete), 2;
}

static void encode_text(void *data) {
  request *r = data;
  r->ids = tide_encode(&r->tables->t, r->text, r->length, r->special);
  tide_retain(r->ids.storage);
}

// (tables, text, special): a tensor of ids.
static int encode(lua_State *lua) {
  request r = {check_built(lua), .special = lua_toboolean(lua, 3)};
  r.text = luaL_checklstring(lua, 2, &r.length);
  tide_run(lua, "encode", encode_text, &r);
  return tide_push_tensor(lua, &r.ids), 1;
}

// (tables, id): the token's bytes and whether it is special, or nothing if there is none.
static int token_bytes(lua_State *lua) {
  const tide_tokenizer *t = &check_built(lua)->t;
  int64_t id = -1;
  if (!tide_to_integer(lua, 2, &id) || id < 0 || id >= t->size || !t->tokens[id].text) return 0;
  char small[256];
  size_t length = strlen(t->tokens[id].text);
  char *bytes = length <= sizeof small ? small : lua_newuserdata(lua, length);
  lua_pushlstring(lua, bytes, tide_token_bytes(&t->tokens[id], bytes));
  return lua_pushboolean(lua, t->tokens[id].special), 2;
}

// (tables, spelled): its id in the vocabulary, or nothing.
static int token_id(lua_State *lua) {
  int32_t id = tide_token_id(&check_built(lua)->t, luaL_checkstring(lua, 2));
  return lua_pushinteger(lua, id), id >= 0;
}

// (bytes, more): the text with U+FFFD for what is not UTF-8. If more may come, an unfinished end is given apart.
static int repair_utf8(lua_State *lua) {
  size_t length = 0, at = 0;
  const char *bytes = luaL_checklstring(lua, 1, &length);
  const bool more = lua_toboolean(lua, 2);
  luaL_Buffer text;
  luaL_buffinit(lua, &text);
  while (at < length) {
    const tide_character c = tide_utf8_first(bytes + at, length - at);
    if (c.point == TIDE_UTF8_UNFINISHED && more) break;
    if (c.point < 0)
      luaL_addstring(&text, "\uFFFD");
    else
      luaL_addlstring(&text, bytes + at, c.bytes);
    at += c.bytes;
  }
  luaL_pushresult(&text);
  return lua_pushlstring(lua, bytes + at, length - at), 2;
}

TIDE_BINDING(tokenizer) {
  static const luaL_Reg functions[] = {{"parse_tokenizer", parse},
                                       {"build_tokenizer", build},
                                       {"encode_text", encode},
                                       {"token_bytes", token_bytes},
                                       {"token_id", token_id},
                                       {"repair_utf8", repair_utf8},
                                       {0}};
  luaL_register(lua, NULL, functions);
  tide_set_metamethod(lua, TABLES, "__gc", free_tables);
}
