// JSON to Lua values, through RapidJSON. It is the one C++ file, and needs no C++ library: it parses in place.
//
// Of the libraries that Debian 12 has, this one alone gives NaN, Infinity and long integers their values.
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <lua.hpp>

#define RAPIDJSON_DELETE(allocator) (void)0 // none is ever made
// As in Python, a number too large for a double is no error.
#define RAPIDJSON_PARSE_ERROR(code, offset)                                                                            \
  do {                                                                                                                 \
    if ((code) != kParseErrorNumberTooBig) return SetParseError(code, offset);                                         \
  } while (0)
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

namespace {

using rapidjson::SizeType;

enum { MAX_DEPTH = 1000, LONGEST_CHARACTER = 4, EXACT_DIGITS = 16 };
enum { ARRAY_METATABLE = 1, NUMBER_METATABLE, LAYOUTS }; // the upvalues
enum Mode { PLAIN, UNIQUE, VERBATIM, ORDERED };

// NOLINTBEGIN(misc-non-private-member-variables-in-classes)
// Builds the value on Lua's stack, where each open table lies below the key that awaits its value.
struct Builder : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Builder> {
  lua_State *lua;
  Mode mode;
  const char *problem = "Invalid value.";
  int depth = 0;
  int lengths[MAX_DEPTH + 1] = {}; // of each open array so far, or -1 for an object

  Builder(lua_State *lua, Mode mode) : lua(lua), mode(mode) {}

  bool store() {
    if (depth > 0) lengths[depth] < 0 ? lua_rawset(lua, -3) : lua_rawseti(lua, -2, ++lengths[depth]);
    return true;
  }
  bool open(int length) {
    if (depth == MAX_DEPTH || !lua_checkstack(lua, 8)) return problem = "It is nested too deeply.", false;
    lengths[++depth] = length;
    return lua_newtable(lua), true;
  }
  void mark(int upvalue) const { lua_pushvalue(lua, lua_upvalueindex(upvalue)), lua_setmetatable(lua, -2); }
  // Pushes the table that `holder` has under the key on top of the stack, which it pops. It is made if need be.
  void push_table(int holder) const {
    lua_pushvalue(lua, -1), lua_rawget(lua, holder);
    if (lua_isnil(lua, -1))
      lua_pop(lua, 1), lua_newtable(lua), lua_pushvalue(lua, -2), lua_pushvalue(lua, -2), lua_rawset(lua, holder);
    lua_replace(lua, -2);
  }
  // Keeps the text of the number on top of the stack, if that is whole but was not written as a short integer.
  void note_literal(const char *text, SizeType length) const {
    const int number = lua_gettop(lua), in_object = lengths[depth] < 0;
    const double value = lua_tonumber(lua, number);
    if (value - __builtin_trunc(value) != 0 || (length < EXACT_DIGITS && strspn(text, "-0123456789") >= length)) return;
    lua_pushvalue(lua, number - 1 - in_object), push_table(lua_upvalueindex(LAYOUTS));
    lua_pushliteral(lua, "literals"), push_table(number + 1);
    in_object ? lua_pushvalue(lua, number - 1) : lua_pushinteger(lua, lengths[depth] + 1);
    lua_pushlstring(lua, text, length), lua_rawset(lua, -3), lua_settop(lua, number);
  }

  bool Null() { return lua_pushlightuserdata(lua, nullptr), store(); } // nil would leave a hole
  bool Bool(bool value) { return lua_pushboolean(lua, value), store(); }
  bool String(const char *text, SizeType length, bool) { return lua_pushlstring(lua, text, length), store(); }
  bool RawNumber(const char *text, SizeType length, bool) {
    if (mode != VERBATIM && length < EXACT_DIGITS &&
        strspn(text, "0123456789") == length) // spares a string for each id
      return lua_pushnumber(lua, static_cast<double>(strtoll(text, nullptr, 10))), store();
    lua_pushlstring(lua, text, length);
    if (mode == VERBATIM) {
      lua_newtable(lua), lua_insert(lua, -2), lua_setfield(lua, -2, "text"), mark(NUMBER_METATABLE);
    } else {
      if (!lua_isnumber(lua, -1)) return false;
      lua_pushnumber(lua, lua_tonumber(lua, -1)), lua_replace(lua, -2);
      if (mode == ORDERED && depth > 0) note_literal(text, length);
    }
    return store();
  }
  bool Key(const char *text, SizeType length, bool) {
    lua_pushlstring(lua, text, length);
    if (mode == ORDERED) {
      lua_pushvalue(lua, -2), push_table(lua_upvalueindex(LAYOUTS));
      lua_pushvalue(lua, -2), lua_rawseti(lua, -2, static_cast<int>(lua_objlen(lua, -2)) + 1), lua_pop(lua, 1);
    }
    if (mode != UNIQUE) return true;
    lua_pushvalue(lua, -1), lua_rawget(lua, -3);
    if (lua_isnil(lua, -1)) return lua_pop(lua, 1), true;
    return problem = lua_pushfstring(lua, "The key '%s' is repeated.", text), false;
  }
  bool StartObject() { return open(-1); }
  bool StartArray() { return open(0); }
  bool EndObject(SizeType) { return depth--, store(); }
  bool EndArray(SizeType) { return mark(ARRAY_METATABLE), depth--, store(); }
};
// NOLINTEND(misc-non-private-member-variables-in-classes)

bool is_surrogate(const char *escape, const char *second_digits) {
  return escape[0] == '\\' && escape[1] == 'u' && tolower(escape[2]) == 'd' && isxdigit(escape[3]) &&
         strchr(second_digits, tolower(escape[3])) && isxdigit(escape[4]) && isxdigit(escape[5]);
}

// Python's strings can hold half of a surrogate pair. UTF-8 cannot, so each becomes U+FFFD.
void replace_lone_surrogates(char *text) {
  for (char *at = text; (at = strchr(at, '\\')) && at[1]; at += 2) {
    if (is_surrogate(at, "89ab") && is_surrogate(at + 6, "cdef"))
      at += 6;
    else if (is_surrogate(at, "89abcdef"))
      memcpy(at + 2, "fffd", 4); // NOLINT(bugprone-not-null-terminated-result)
  }
}

} // namespace

// (text, mode): the value, or nil and a reason. "unique" refuses a repeated key; "verbatim" gives each number as
// {text = its digits}; "ordered" fills the layouts that lua/tide/json/init.lua describes.
extern "C" int tide_decode_json(lua_State *lua) {
  static const char *const modes[] = {"plain", "unique", "verbatim", "ordered", nullptr};
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  Builder builder(lua, static_cast<Mode>(luaL_checkoption(lua, 2, "plain", modes)));
  char *copy = static_cast<char *>(lua_newuserdata(lua, length + LONGEST_CHARACTER));
  memcpy(copy, text, length);
  memset(copy + length, 0, LONGEST_CHARACTER); // the reader takes a whole character before it checks it
  replace_lone_surrogates(copy);

  using namespace rapidjson;
  InsituStringStream stream(copy);
  ParseResult result =
      Reader().Parse<kParseInsituFlag | kParseValidateEncodingFlag | kParseNanAndInfFlag | kParseNumbersAsStringsFlag>(
          stream, builder);
  if (!result.IsError() && stream.Tell() < length) result.Set(kParseErrorDocumentRootNotSingular, stream.Tell());
  if (!result.IsError()) return 1;
  const char *problem = result.Code() == kParseErrorTermination ? builder.problem : GetParseError_En(result.Code());
  lua_pushnil(lua), lua_pushfstring(lua, "byte %d: %s", static_cast<int>(result.Offset()) + 1, problem);
  return 2;
}
