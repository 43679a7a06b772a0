// One HTTP request at a time, through libcurl, which is opened on first use. Lua pulls the answer a part at a time, so
// no Lua runs inside libcurl, and Ctrl-C is heard. Redirects are Lua's to follow.
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "lua/binding/binding.h"
#include "runtime/device.h"

#undef curl_easy_setopt
#undef curl_easy_getinfo
// clang-format off
#define FUNCTIONS(X) \
  X(easy_init) X(easy_setopt) X(easy_getinfo) X(easy_strerror) X(easy_cleanup) X(slist_append) X(slist_free_all) \
  X(multi_init) X(multi_add_handle) X(multi_remove_handle) X(multi_perform) X(multi_poll) X(multi_info_read)
// clang-format on

#define DECLARE(name) __typeof__(curl_##name) *(name);
static struct {
  FUNCTIONS(DECLARE)
  CURLM *transfers; // it keeps connections open between requests
} curl;

static const char REQUEST[] = "tide.request";
enum { PATIENCE_MS = 100 };

typedef struct {
  char *bytes;
  size_t length;
} received;

typedef struct {
  CURL *handle;
  struct curl_slist *headers;
  received head, body; // the second since Lua last took it
  char reason[CURL_ERROR_SIZE];
} request;

static void open_curl(void *unused) {
  (void)unused;
  void *library = tide_open_library("libcurl.so.4", "downloading needs libcurl; install the libcurl4 package");
#define FIND(name) curl.name = tide_find_symbol(library, "curl_" #name);
  FUNCTIONS(FIND)
  curl.transfers = curl.multi_init();
  if (!curl.transfers) tide_fail("libcurl cannot start");
}

static size_t receive(const char *bytes, size_t size, size_t count, received *into) {
  char *larger = realloc(into->bytes, into->length + size * count + 1);
  if (!larger) return 0;
  memcpy(larger + into->length, bytes, size * count);
  *into = (received){larger, into->length + size * count};
  return size * count;
}

TIDE_NATIVE(close_request) {
  request *r = luaL_checkudata(lua, 1, REQUEST);
  if (!r->handle) return 0;
  curl.multi_remove_handle(curl.transfers, r->handle), curl.easy_cleanup(r->handle), curl.slist_free_all(r->headers);
  free(r->head.bytes), free(r->body.bytes);
  return *r = (request){0}, 0;
}

// (url, a list of headers, whether only the head is wanted, seconds of silence to bear, a file of certificates or nil)
TIDE_NATIVE(open_request) {
  const char *url = luaL_checkstring(lua, 1), *certificates = luaL_optstring(lua, 5, NULL);
  const long head_only = lua_toboolean(lua, 3), seconds = luaL_checkinteger(lua, 4);
  if (!curl.transfers) tide_run(lua, "hub.download", open_curl, NULL);
  request *r = memset(lua_newuserdata(lua, sizeof *r), 0, sizeof *r);
  luaL_setmetatable(lua, REQUEST);
  r->handle = curl.easy_init();
  if (!r->handle) return luaL_error(lua, "not enough memory");
  for (int i = 1; i <= (int)lua_objlen(lua, 2); i++, lua_pop(lua, 1))
    lua_rawgeti(lua, 2, i), r->headers = curl.slist_append(r->headers, luaL_checkstring(lua, -1));
#define SET(option, value) curl.easy_setopt(r->handle, CURLOPT_##option, value)
  SET(URL, url), SET(HTTPHEADER, r->headers), SET(NOBODY, head_only), SET(USERAGENT, "tide/" TIDE_VERSION);
  SET(CONNECTTIMEOUT, seconds), SET(LOW_SPEED_TIME, seconds), SET(LOW_SPEED_LIMIT, 1L);
  SET(HEADERFUNCTION, receive), SET(HEADERDATA, &r->head), SET(WRITEFUNCTION, receive), SET(WRITEDATA, &r->body);
  SET(BUFFERSIZE, 1L << 18), SET(ERRORBUFFER, r->reason), SET(SUPPRESS_CONNECT_HEADERS, 1L);
  if (certificates) SET(CAINFO, certificates);
  curl.multi_add_handle(curl.transfers, r->handle);
  return 1;
}

static request *check_open(lua_State *lua) {
  request *r = luaL_checkudata(lua, 1, REQUEST);
  luaL_argcheck(lua, r->handle, 1, "is closed");
  return r;
}

// (request): the next bytes of the body, which may be none; whether it has ended; and the reason if it ended badly.
TIDE_NATIVE(read_request) {
  request *r = check_open(lua);
  int count = 0;
  curl.multi_poll(curl.transfers, NULL, 0, PATIENCE_MS, NULL), curl.multi_perform(curl.transfers, &count);
  const CURLMsg *end = curl.multi_info_read(curl.transfers, &count);
  lua_pushlstring(lua, r->body.length ? r->body.bytes : "", r->body.length), r->body.length = 0;
  lua_pushboolean(lua, end != NULL);
  if (!end || end->data.result == CURLE_OK) return 2;
  return lua_pushstring(lua, r->reason[0] ? r->reason : curl.easy_strerror(end->data.result)), 3;
}

// (request): the status, the text of the head, and once it has ended, where it redirects to, if anywhere.
TIDE_NATIVE(request_status) {
  const request *r = check_open(lua);
  long status = 0;
  char *location = NULL;
  curl.easy_getinfo(r->handle, CURLINFO_RESPONSE_CODE, &status);
  curl.easy_getinfo(r->handle, CURLINFO_REDIRECT_URL, &location);
  lua_pushinteger(lua, status), lua_pushlstring(lua, r->head.length ? r->head.bytes : "", r->head.length);
  return lua_pushstring(lua, location), 3;
}

TIDE_BINDING(http) { tide_set_metamethod(lua, REQUEST, "__gc", native_close_request); }
