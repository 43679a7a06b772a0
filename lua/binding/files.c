// What Lua's io library lacks: folders, links, locks and checksums. Failures return nil and a reason, as its own do.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for O_TMPFILE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <lualib.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "lua/binding/binding.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

static FILE *check_file(lua_State *lua) { return *(FILE **)luaL_checkudata(lua, 1, LUA_FILEHANDLE); }

static size_t bytes_of(const tide_tensor *x) { return (size_t)(tide_count(x) * tide_dtype_size(x->dtype)); }

// (file, x): fills a contiguous host tensor.
TIDE_NATIVE(read_tensor) {
  FILE *file = check_file(lua);
  const tide_tensor *x = tide_check_tensor(lua, 2, "read_tensor");
  luaL_argcheck(lua, x->device == TIDE_CPU && tide_is_contiguous(x), 2, "must be contiguous and on cpu");
  errno = ENODATA;
  bool whole = fread(x->data, 1, bytes_of(x), file) == bytes_of(x);
  for (size_t i = 0; x->dtype == TIDE_BOOL && i < bytes_of(x); i++) x->data[i] = (char)(x->data[i] != 0);
  return luaL_fileresult(lua, whole, NULL);
}

TIDE_NATIVE(write_tensor) {
  FILE *file = check_file(lua);
  const tide_tensor *x = tide_push_on_host(lua, tide_check_tensor(lua, 2, "save"), "save");
  return luaL_fileresult(lua, fwrite(x->data, 1, bytes_of(x), file) == bytes_of(x), NULL);
}

TIDE_NATIVE(sync_file) {
  FILE *file = check_file(lua);
  return luaL_fileresult(lua, fflush(file) == 0 && fsync(fileno(file)) == 0, NULL);
}

// Makes a rename in the folder outlast a power cut. Some folders cannot be read, and some file systems have no need.
TIDE_NATIVE(sync_folder) {
  int folder = open(luaL_checkstring(lua, 1), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  int results = luaL_fileresult(lua, folder < 0 || fsync(folder) == 0 || errno == EINVAL, NULL);
  if (folder >= 0) close(folder);
  return results;
}

TIDE_NATIVE(list_folder) {
  DIR *folder = opendir(luaL_checkstring(lua, 1));
  if (!folder) return luaL_fileresult(lua, false, NULL);
  lua_newtable(lua);
  for (const struct dirent *entry; (entry = readdir(folder));) {
    if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
    lua_pushboolean(lua, true);
    lua_setfield(lua, -2, entry->d_name);
  }
  closedir(folder);
  return 1;
}

static const char *path_in_proc(lua_State *lua, int descriptor) {
  return lua_pushfstring(lua, "/proc/self/fd/%d", descriptor);
}

// (file, folder): points the file at a new one with no name, which goes when the process does. NFS has none.
TIDE_NATIVE(reopen_unnamed) {
  int named = fileno(check_file(lua)), unnamed = open(luaL_checkstring(lua, 2), O_TMPFILE | O_WRONLY, 0666);
  bool done = unnamed >= 0 && access(path_in_proc(lua, unnamed), F_OK) == 0 && dup3(unnamed, named, O_CLOEXEC) >= 0;
  if (unnamed >= 0) close(unnamed);
  return lua_pushboolean(lua, done), 1;
}

// (file, path): names such a file.
TIDE_NATIVE(link_file) {
  const char *path = luaL_checkstring(lua, 2), *unnamed = path_in_proc(lua, fileno(check_file(lua)));
  return luaL_fileresult(lua, linkat(AT_FDCWD, unnamed, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0, NULL);
}

// The file that a path leads to through any links, if it is a regular one or does not exist yet.
TIDE_NATIVE(regular_file) {
  const char *path = luaL_checkstring(lua, 1);
  char resolved[PATH_MAX];
  struct stat status;
  if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
    return lua_pushnil(lua), lua_pushliteral(lua, "it is not a regular file"), 2;
  return lua_pushstring(lua, realpath(path, resolved) ? resolved : path), 1;
}

TIDE_NATIVE(read_link) {
  char target[PATH_MAX];
  ssize_t length = readlink(luaL_checkstring(lua, 1), target, sizeof target);
  return length < 0 ? luaL_fileresult(lua, false, NULL) : (lua_pushlstring(lua, target, (size_t)length), 1);
}

// (target, path)
TIDE_NATIVE(make_link) {
  return luaL_fileresult(lua, symlink(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2)) == 0, NULL);
}

// (file, path): gives the file the permissions of the one at the path, if there is one.
TIDE_NATIVE(copy_mode) {
  FILE *file = check_file(lua);
  struct stat status;
  bool absent = stat(luaL_checkstring(lua, 2), &status) != 0;
  return luaL_fileresult(lua, absent || fchmod(fileno(file), status.st_mode & 0777) == 0, NULL);
}

TIDE_NATIVE(make_folder) {
  return luaL_fileresult(lua, mkdir(luaL_checkstring(lua, 1), 0777) == 0 || errno == EEXIST, NULL);
}

TIDE_NATIVE(is_terminal) { return lua_pushboolean(lua, isatty(fileno(check_file(lua)))), 1; }

TIDE_NATIVE(process_id) { return lua_pushinteger(lua, getpid()), 1; }

TIDE_NATIVE(process_ended) {
  double id = luaL_checknumber(lua, 1);
  return lua_pushboolean(lua, id >= 1 && id <= INT_MAX && kill((pid_t)id, 0) != 0 && errno == ESRCH), 1;
}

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
TIDE_NATIVE(lock_file) {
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

TIDE_NATIVE(unlock_file) {
  file_lock *lock = luaL_checkudata(lua, 1, LOCK);
  if (lock->file < 0) return 0;
  if (still_named(lock)) unlink(lock->path);
  close(lock->file), lock->file = -1;
  return 0;
}

// (text or tensor): the XXH3 of its bytes, as 16 hexadecimal digits.
TIDE_NATIVE(checksum) {
  const tide_tensor *x = tide_to_tensor(lua, 1);
  if (x) x = tide_push_on_host(lua, x, "checksum");
  size_t bytes = x ? bytes_of(x) : 0;
  const char *data = x ? x->data : luaL_checklstring(lua, 1, &bytes);
  char digits[17];
  snprintf(digits, sizeof digits, "%016llx", (unsigned long long)XXH3_64bits(data, bytes));
  return lua_pushstring(lua, digits), 1;
}

TIDE_BINDING(files) { tide_set_metamethod(lua, LOCK, "__gc", native_unlock_file); }
