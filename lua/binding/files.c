// What Lua's io library lacks. Failures return nil and a reason, as its own do.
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
#include <sys/stat.h>
#include <unistd.h>

#include "lua/binding/binding.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

static FILE *check_file(lua_State *lua) { return *(FILE **)luaL_checkudata(lua, 1, LUA_FILEHANDLE); }

static size_t bytes_of(const tide_tensor *x) { return (size_t)(tide_count(x) * tide_dtype_size(x->dtype)); }

// (file, x): fills a contiguous host tensor.
static int read_tensor(lua_State *lua) {
  FILE *file = check_file(lua);
  const tide_tensor *x = tide_check_tensor(lua, 2, "read_tensor");
  luaL_argcheck(lua, x->device == TIDE_CPU && tide_is_contiguous(x), 2, "must be contiguous and on cpu");
  errno = ENODATA;
  bool whole = fread(x->data, 1, bytes_of(x), file) == bytes_of(x);
  for (size_t i = 0; x->dtype == TIDE_BOOL && i < bytes_of(x); i++) x->data[i] = (char)(x->data[i] != 0);
  return luaL_fileresult(lua, whole, NULL);
}

static int write_tensor(lua_State *lua) {
  FILE *file = check_file(lua);
  const tide_tensor *x = tide_push_on_host(lua, tide_check_tensor(lua, 2, "save"), "save");
  return luaL_fileresult(lua, fwrite(x->data, 1, bytes_of(x), file) == bytes_of(x), NULL);
}

static int sync_file(lua_State *lua) {
  FILE *file = check_file(lua);
  return luaL_fileresult(lua, fflush(file) == 0 && fsync(fileno(file)) == 0, NULL);
}

// Makes a rename in the folder outlast a power cut. Some folders cannot be read, and some file systems have no need.
static int sync_folder(lua_State *lua) {
  int folder = open(luaL_checkstring(lua, 1), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  int results = luaL_fileresult(lua, folder < 0 || fsync(folder) == 0 || errno == EINVAL, NULL);
  if (folder >= 0) close(folder);
  return results;
}

static int list_folder(lua_State *lua) {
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
static int reopen_unnamed(lua_State *lua) {
  int named = fileno(check_file(lua)), unnamed = open(luaL_checkstring(lua, 2), O_TMPFILE | O_WRONLY, 0666);
  bool done = unnamed >= 0 && access(path_in_proc(lua, unnamed), F_OK) == 0 && dup3(unnamed, named, O_CLOEXEC) >= 0;
  if (unnamed >= 0) close(unnamed);
  return lua_pushboolean(lua, done), 1;
}

// (file, path): names such a file.
static int link_file(lua_State *lua) {
  const char *path = luaL_checkstring(lua, 2), *unnamed = path_in_proc(lua, fileno(check_file(lua)));
  return luaL_fileresult(lua, linkat(AT_FDCWD, unnamed, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0, NULL);
}

// The file that a path leads to through any links, if it is a regular one or does not exist yet.
static int regular_file(lua_State *lua) {
  const char *path = luaL_checkstring(lua, 1);
  char resolved[PATH_MAX];
  struct stat status;
  if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
    return lua_pushnil(lua), lua_pushliteral(lua, "it is not a regular file"), 2;
  return lua_pushstring(lua, realpath(path, resolved) ? resolved : path), 1;
}

static int read_link(lua_State *lua) {
  char target[PATH_MAX];
  ssize_t length = readlink(luaL_checkstring(lua, 1), target, sizeof target);
  return length < 0 ? luaL_fileresult(lua, false, NULL) : (lua_pushlstring(lua, target, (size_t)length), 1);
}

// (file, path): gives the file the permissions of the one at the path, if there is one.
static int copy_mode(lua_State *lua) {
  FILE *file = check_file(lua);
  struct stat status;
  bool absent = stat(luaL_checkstring(lua, 2), &status) != 0;
  return luaL_fileresult(lua, absent || fchmod(fileno(file), status.st_mode & 0777) == 0, NULL);
}

static int make_folder(lua_State *lua) {
  return luaL_fileresult(lua, mkdir(luaL_checkstring(lua, 1), 0777) == 0 || errno == EEXIST, NULL);
}

static int is_terminal(lua_State *lua) { return lua_pushboolean(lua, isatty(fileno(check_file(lua)))), 1; }

static int process_id(lua_State *lua) { return lua_pushinteger(lua, getpid()), 1; }

static int process_ended(lua_State *lua) {
  double id = luaL_checknumber(lua, 1);
  return lua_pushboolean(lua, id >= 1 && id <= INT_MAX && kill((pid_t)id, 0) != 0 && errno == ESRCH), 1;
}

TIDE_BINDING(files) {
  static const luaL_Reg functions[] = {
      {"read_tensor", read_tensor}, {"write_tensor", write_tensor},   {"sync_file", sync_file},
      {"sync_folder", sync_folder}, {"list_folder", list_folder},     {"reopen_unnamed", reopen_unnamed},
      {"link_file", link_file},     {"regular_file", regular_file},   {"read_link", read_link},
      {"copy_mode", copy_mode},     {"make_folder", make_folder},     {"is_terminal", is_terminal},
      {"process_id", process_id},   {"process_ended", process_ended}, {0}};
  luaL_register(lua, NULL, functions);
}
