// Reads gzip files through zlib. Its own gzread is no use here: it takes a damaged second member for the file's end.
#include <errno.h>
#include <lualib.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

#include "lua/binding/binding.h"

static const char READER[] = "tide.gzip_reader";
enum { BLOCK_BYTES = 1 << 16, GZIP_ONLY = 16 };

typedef struct {
  z_stream stream;
  bool between_members; // a file is one or more, and zeros may pad them
  Bytef input[BLOCK_BYTES], output[BLOCK_BYTES];
} reader;

// (the bytes that were read from the file so far): a reader.
TIDE_NATIVE(open_gzip) {
  size_t length = 0;
  const char *start = luaL_checklstring(lua, 1, &length);
  luaL_argcheck(lua, length <= BLOCK_BYTES, 1, "is longer than a block");
  reader *r = memset(lua_newuserdata(lua, sizeof *r), 0, sizeof *r);
  luaL_setmetatable(lua, READER);
  r->stream = (z_stream){.next_in = memcpy(r->input, start, length), .avail_in = (uInt)length};
  return inflateInit2(&r->stream, MAX_WBITS + GZIP_ONLY) == Z_OK ? 1 : luaL_error(lua, "not enough memory");
}

static int close_gzip(lua_State *lua) { return inflateEnd(&((reader *)lua_touserdata(lua, 1))->stream), 0; }

static int refuse(lua_State *lua, const char *format, const char *cause) {
  return lua_pushnil(lua), lua_pushfstring(lua, format, cause), 2;
}

// (reader, file): the next bytes; nil at the end; or nil and a reason.
TIDE_NATIVE(read_gzip) {
  reader *r = luaL_checkudata(lua, 1, READER);
  FILE *file = *(FILE **)luaL_checkudata(lua, 2, LUA_FILEHANDLE);
  z_stream *z = &r->stream;
  for (z->next_out = r->output, z->avail_out = BLOCK_BYTES; z->avail_out == BLOCK_BYTES;) {
    if (z->avail_in == 0) z->next_in = r->input, z->avail_in = (uInt)fread(r->input, 1, BLOCK_BYTES, file);
    if (ferror(file)) return refuse(lua, "%s", strerror(errno));
    if (r->between_members && z->avail_in == 0) return lua_pushnil(lua), 1;
    if (r->between_members && *z->next_in == 0) {
      z->next_in++, z->avail_in--;
      continue;
    }
    const int status = inflate(z, Z_NO_FLUSH);
    r->between_members = status == Z_STREAM_END && inflateReset(z) == Z_OK;
    if (status == Z_BUF_ERROR) return refuse(lua, "it is truncated: %s", "its gzip data stops before the end");
    if (status != Z_OK && !r->between_members)
      return refuse(lua, "its gzip data is damaged (%s)", z->msg ? z->msg : zError(status));
  }
  return lua_pushlstring(lua, (char *)r->output, BLOCK_BYTES - z->avail_out), 1;
}

TIDE_BINDING(gzip_files) { tide_set_metamethod(lua, READER, "__gc", close_gzip); }
