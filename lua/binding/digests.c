// SHA-1 and SHA-256, by which Hugging Face names its files.
#include <sha1.h>
#include <sha2.h>

#include "lua/binding/binding.h"

static const char DIGEST[] = "tide.digest";

typedef struct {
  bool is_sha1;
  SHA1_CTX sha1;
  SHA2_CTX sha256;
} digest;

// ("sha1" or "sha256")
TIDE_NATIVE(open_digest) {
  const bool is_sha1 = luaL_checkoption(lua, 1, NULL, (const char *const[]){"sha256", "sha1", NULL});
  digest *d = lua_newuserdata(lua, sizeof *d);
  d->is_sha1 = is_sha1, SHA1Init(&d->sha1), SHA256Init(&d->sha256);
  return luaL_newmetatable(lua, DIGEST), lua_setmetatable(lua, -2), 1;
}

// (digest, bytes)
TIDE_NATIVE(add_to_digest) {
  digest *d = luaL_checkudata(lua, 1, DIGEST);
  size_t length = 0;
  const uint8_t *bytes = (const uint8_t *)luaL_checklstring(lua, 2, &length);
  d->is_sha1 ? SHA1Update(&d->sha1, bytes, length) : SHA256Update(&d->sha256, bytes, length);
  return 0;
}

// (digest): that of the bytes so far, in hexadecimal.
TIDE_NATIVE(digest_text) {
  digest d = *(digest *)luaL_checkudata(lua, 1, DIGEST);
  char text[SHA256_DIGEST_STRING_LENGTH];
  return lua_pushstring(lua, d.is_sha1 ? SHA1End(&d.sha1, text) : SHA256End(&d.sha256, text)), 1;
}
