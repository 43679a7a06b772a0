// The tables of tide.tokenizer. lua/tide/tokenizer/ reads the settings, and checks what users give.
#include <string.h>
#include <utf8proc.h>

#include "lua/binding/binding.h"
#include "runtime/tensor.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

static const char TABLES[] = "tide.tokenizer_tables";

// The arguments and result of what runs under tide_protect.
typedef struct {
  tide_tokenizer *t;
  const char *text, *right;
  size_t length;
  int64_t id;
  tide_token token;
  tide_step step;
  bool special, more, with_starts;
  tide_text_position position;
  tide_tensor ids;
} request;

static tide_tokenizer *check_tables(lua_State *lua) { return luaL_checkudata(lua, 1, TABLES); }

static int free_tables(lua_State *lua) { return tide_free_tokenizer(lua_touserdata(lua, 1)), 0; }

#define STEP(name, call)                                                                                               \
  static void name(void *data) {                                                                                       \
    const request *r = data;                                                                                           \
    call;                                                                                                              \
  }
STEP(add_to_vocabulary, tide_add_to_vocabulary(r->t, r->id, r->text))
STEP(finish_vocabulary, tide_finish_vocabulary(r->t, r->text))
STEP(add_merge, tide_add_merge(r->t, r->text, r->length, r->right))
STEP(add_step, tide_add_step(r->t, r->step, r->text, r->right))
STEP(add_token, tide_add_token(r->t, r->id, r->token))

// Raises a failure as the bare reason.
static void run_step(lua_State *lua, void (*step)(void *), request *r) {
  const char *failure = tide_protect("", step, r);
  if (failure) lua_pushstring(lua, failure + strlen(": ")), lua_error(lua);
}

static const char *token_text(lua_State *lua, int index) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, index, &length);
  if (strlen(text) < length) lua_pushfstring(lua, "the token that starts '%s' has a zero byte", text), lua_error(lua);
  return text;
}

// A token of the vocabulary, as it is stored. That may be a new string, which is left on the stack.
static const char *spelling(lua_State *lua, const tide_tokenizer *t, int index) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, index, &length);
  if (t->byte_level || strlen(text) == length) return token_text(lua, index);
  char *spelled = lua_newuserdata(lua, 2 * length + 1);
  return tide_spell(t, text, length, spelled), spelled;
}

static int64_t to_id(lua_State *lua, int index) {
  int64_t id = -1;
  return tide_to_integer(lua, index, &id) ? id : -1;
}

static bool flag(lua_State *lua, int index, const char *name) {
  lua_getfield(lua, index, name);
  const bool value = lua_toboolean(lua, -1);
  return lua_pop(lua, 1), value;
}

// The string belongs to the table.
static const char *text_field(lua_State *lua, int index, const char *name, const char *otherwise) {
  lua_getfield(lua, index, name);
  const char *text = lua_isnil(lua, -1) ? otherwise : token_text(lua, -1);
  return lua_pop(lua, 1), text;
}

// Runs the statement after it with each item of a list among the settings at ITEM.
enum { SETTINGS = 1, RESULT, LIST, ITEM };
#define FOR_EACH_ITEM(name)                                                                                            \
  lua_settop(lua, RESULT), lua_getfield(lua, SETTINGS, name);                                                          \
  for (int i = 1; lua_settop(lua, LIST), lua_rawgeti(lua, LIST, i), !lua_isnil(lua, ITEM); i++)

// The item is "left right" or {"left", "right"}.
static bool read_merge(lua_State *lua, request *r) {
  if (lua_type(lua, ITEM) == LUA_TSTRING) {
    r->text = spelling(lua, r->t, ITEM), r->length = strcspn(r->text, " "), r->right = r->text + r->length + 1;
    return r->text[r->length] == ' ';
  }
  if (!lua_istable(lua, ITEM) || lua_objlen(lua, ITEM) != 2) return false;
  lua_rawgeti(lua, ITEM, 1), lua_rawgeti(lua, ITEM, 2);
  if (lua_type(lua, -2) != LUA_TSTRING || lua_type(lua, -1) != LUA_TSTRING) return false;
  r->text = spelling(lua, r->t, ITEM + 1), r->length = strlen(r->text), r->right = spelling(lua, r->t, ITEM + 2);
  return true;
}

// (settings): the tables, the number of ids, and whether every byte has one. It raises the reason for a refusal.
TIDE_NATIVE(build_tokenizer) {
  lua_settop(lua, SETTINGS);
  tide_tokenizer *t = memset(lua_newuserdata(lua, sizeof *t), 0, sizeof *t);
  luaL_setmetatable(lua, TABLES);
  t->byte_level = flag(lua, SETTINGS, "byte_level"), t->byte_fallback = flag(lua, SETTINGS, "byte_fallback");
  t->fuses_unknown = flag(lua, SETTINGS, "fuse_unk"), t->ignore_merges = flag(lua, SETTINGS, "ignore_merges");
  request r = {t};
  lua_getfield(lua, SETTINGS, "vocabulary");
  for (lua_pushnil(lua); lua_next(lua, LIST); lua_settop(lua, ITEM)) {
    r.id = to_id(lua, -1), r.text = spelling(lua, t, ITEM);
    run_step(lua, add_to_vocabulary, &r);
  }
  r.text = text_field(lua, SETTINGS, "unk_token", NULL);
  run_step(lua, finish_vocabulary, &r);
  FOR_EACH_ITEM("merges") {
    if (!read_merge(lua, &r)) lua_pushfstring(lua, "merge %d is not a pair of tokens", i), lua_error(lua);
    run_step(lua, add_merge, &r);
  }
  FOR_EACH_ITEM("steps") {
    static const char *const kinds[] = {"added", "split", "normalize", "replace", "prepend", NULL};
    lua_getfield(lua, ITEM, "kind");
    r.step = (tide_step){.kind = (tide_step_kind)luaL_checkoption(lua, -1, NULL, kinds),
                         .drops_gaps = flag(lua, ITEM, "drops_gaps"),
                         .composes = flag(lua, ITEM, "composes"),
                         .compatible = flag(lua, ITEM, "compatible"),
                         .unless_present = flag(lua, ITEM, "unless_present"),
                         .only_first = flag(lua, ITEM, "only_first")};
    r.text = text_field(lua, ITEM, "from", ""), r.right = text_field(lua, ITEM, "to", "");
    run_step(lua, add_step, &r);
  }
  FOR_EACH_ITEM("added") {
    lua_getfield(lua, ITEM, "id"), lua_getfield(lua, ITEM, "content");
    r.id = to_id(lua, -2);
    r.token = (tide_token){.text = token_text(lua, -1),
                           .special = flag(lua, ITEM, "special"),
                           .normalized = flag(lua, ITEM, "normalized"),
                           .single_word = flag(lua, ITEM, "single_word"),
                           .lstrip = flag(lua, ITEM, "lstrip"),
                           .rstrip = flag(lua, ITEM, "rstrip")};
    run_step(lua, add_token, &r);
  }
  bool complete = true;
  for (int byte = 0; byte < 256; byte++) complete &= t->byte_ids[byte] >= 0;
  return lua_settop(lua, RESULT), lua_pushinteger(lua, t->size), lua_pushboolean(lua, complete), 3;
}

static void encode_text(void *data) {
  request *r = data;
  r->ids = tide_encode(r->t, r->text, r->length, r->special, r->more, &r->position);
  if (!r->with_starts) r->ids = tide_select(&r->ids, 0, 0);
  tide_retain(r->ids.storage);
}

// (tables, text, special, more, bytes, cut_steps, with_starts): a tensor of ids, or of ids above their starts; and the
// position after them, as bytes and cut_steps.
TIDE_NATIVE(encode_text) {
  request r = {check_tables(lua), .special = lua_toboolean(lua, 3), .more = lua_toboolean(lua, 4),
               .with_starts = lua_toboolean(lua, 7),
               .position = {lua_tointeger(lua, 5), (int32_t)lua_tointeger(lua, 6)}};
  r.text = luaL_checklstring(lua, 2, &r.length);
  tide_run(lua, "encode", encode_text, &r);
  tide_push_tensor(lua, &r.ids);
  return lua_pushinteger(lua, r.position.bytes), lua_pushinteger(lua, r.position.cut_steps), 3;
}

// (tables, id): the token's bytes and whether it is special, or nothing if there is none.
TIDE_NATIVE(token_bytes) {
  const tide_tokenizer *t = check_tables(lua);
  const int64_t id = to_id(lua, 2);
  if (id < 0 || id >= t->size || !t->tokens[id].text) return 0;
  if (t->tokens[id].decoded)
    return lua_pushstring(lua, t->tokens[id].decoded), lua_pushboolean(lua, t->tokens[id].special), 2;
  char small[256];
  size_t length = strlen(t->tokens[id].text);
  char *bytes = length <= sizeof small ? small : lua_newuserdata(lua, length);
  lua_pushlstring(lua, bytes, tide_token_bytes(t, (int32_t)id, bytes));
  return lua_pushboolean(lua, t->tokens[id].special), 2;
}

// (tables, spelled): its id in the vocabulary, or nothing.
TIDE_NATIVE(token_id) {
  int32_t id = tide_token_id(check_tables(lua), luaL_checkstring(lua, 2));
  return lua_pushinteger(lua, id), id >= 0;
}

// (bytes, more): the text with U+FFFD for what is not UTF-8. If more may come, an unfinished end is given apart.
TIDE_NATIVE(repair_utf8) {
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

// (bytes): how many at the start are UTF-8, and whether the rest is the beginning of a character.
TIDE_NATIVE(valid_utf8) {
  size_t length = 0;
  const char *bytes = luaL_checklstring(lua, 1, &length);
  const size_t valid = tide_utf8_valid_bytes(bytes, length);
  const bool unfinished =
      valid < length && tide_utf8_first(bytes + valid, length - valid).point == TIDE_UTF8_UNFINISHED;
  return lua_pushinteger(lua, (lua_Integer)valid), lua_pushboolean(lua, unfinished), 2;
}

// (text): the columns that it takes in a terminal.
TIDE_NATIVE(text_columns) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  lua_Integer columns = 0;
  for (size_t at = 0; at < length;) {
    const tide_character character = tide_utf8_first(text + at, length - at);
    columns += character.point < 0 ? 1 : utf8proc_charwidth(character.point);
    at += character.bytes;
  }
  return lua_pushinteger(lua, columns), 1;
}

static void set_character(lua_State *lua, const char *name, int32_t point) {
  utf8proc_uint8_t bytes[4];
  lua_pushlstring(lua, (char *)bytes, utf8proc_encode_char(point, bytes)), lua_setfield(lua, -2, name);
}

// (a character, or its number): {text, point, category, upper, lower}
TIDE_NATIVE(describe_character) {
  size_t length = 0;
  const char *text = lua_type(lua, 1) == LUA_TSTRING ? lua_tolstring(lua, 1, &length) : NULL;
  const int32_t point = length > 0 ? tide_utf8_first(text, length).point : (int32_t)luaL_checkinteger(lua, 1);
  luaL_argcheck(lua, utf8proc_codepoint_valid(point), 1, "is no character");
  lua_createtable(lua, 0, 5);
  tide_set_number(lua, "point", point), tide_set_text(lua, "category", utf8proc_category_string(point));
  set_character(lua, "text", point);
  set_character(lua, "upper", utf8proc_toupper(point)), set_character(lua, "lower", utf8proc_tolower(point));
  return 1;
}

TIDE_BINDING(tokenizer) { tide_set_metamethod(lua, TABLES, "__gc", free_tables); }
