// What guards a training run's files: a lock against a second run, and checksums.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "lua/binding/binding.h"
#include "runtime/dtype.h"
#include "runtime/tensor.h"

static const char LOCK[] = "tide.lock";

typedef struct {
  int file; // -1 once unlocked
  char path[];
} file_lock;

// A holder removes the file before it unlocks, so a lock counts only while the path still leads to its file.
static bool still_named(const file_lock *lock) {
  struct stat opened, named;
  return fstat(lock->file, &opened) == 0 && stat(lock->path, &named) == 0 && opened.st_ino == named.st_ino;
}

// (path): a lock that ends with the process at the latest, or false if another holds it, or nil and a reason.
static int lock_file(lua_State *lua) {
  size_t length;
  const char *path = luaL_checklstring(lua, 1, &length);
  file_lock *lock = lua_newuserdata(lua, sizeof *lock + length + 1);
  memcpy(lock->path, path, length + 1);
  lock->file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock->file < 0) return luaL_fileresult(lua, 0, NULL);
  // Any other failure is that of a file system with no locks, as some clusters have, where a run must still work.
  bool busy = flock(lock->file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (busy || !still_named(lock)) return close(lock->file), lua_pushboolean(lua, false), 1;
  return luaL_setmetatable(lua, LOCK), 1;
}

static int unlock_file(lua_State *lua) {
  file_lock *lock = luaL_checkudata(lua, 1, LOCK);
  if (lock->file < 0) return 0;
  if (still_named(lock)) unlink(lock->path);
  close(lock->file), lock->file = -1;
  return 0;
}

// (text or tensor): the XXH3 of its bytes, as 16 hexadecimal digits.
static int checksum(lua_State *lua) {
  const tide_tensor *x = tide_to_tensor(lua, 1);
  if (x) x = tide_push_on_host(lua, x, "checksum");
  size_t bytes = x ? (size_t)(tide_count(x) * tide_dtype_size(x->dtype)) : 0;
  const char *data = x ? x->data : luaL_checklstring(lua, 1, &bytes);
  char digits[16];
  XXH64_hash_t hash = XXH3_64bits(data, bytes);
  for (int i = 15; i >= 0; i--, hash >>= 4) digits[i] = "0123456789abcdef"[hash & 15];
  return lua_pushlstring(lua, digits, sizeof digits), 1;
}

TIDE_BINDING(runs) {
  static const luaL_Reg functions[] = {
      {"lock_file", lock_file}, {"unlock_file", unlock_file}, {"checksum", checksum}, {0}};
  luaL_register(lua, NULL, functions);
  tide_set_metamethod(lua, LOCK, "__gc", unlock_file);
}
