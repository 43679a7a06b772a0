// Tensors' bytes to and from Lua's files. Failures return nil and a reason, as those of Lua's io library do.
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

#include "runtime/binding/binding.h"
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

// (folder, name): removes each NAME.PID.partial whose process has ended.
static int remove_stale_drafts(lua_State *lua) {
  size_t length;
  const char *name = luaL_checklstring(lua, 2, &length);
  DIR *folder = opendir(luaL_checkstring(lua, 1));
  if (!folder) return 0;
  for (const struct dirent *entry; (entry = readdir(folder));) {
    if (strncmp(entry->d_name, name, length) != 0 || entry->d_name[length] != '.') continue;
    char *rest;
    long writer = strtol(entry->d_name + length + 1, &rest, 10);
    if (writer > 0 && writer <= INT_MAX && strcmp(rest, ".partial") == 0 && kill((pid_t)writer, 0) != 0 &&
        errno == ESRCH)
      unlinkat(dirfd(folder), entry->d_name, 0);
  }
  closedir(folder);
  return 0;
}

// The file that a path leads to through any links, if it is a regular one or does not exist yet.
static int regular_file(lua_State *lua) {
  const char *path = luaL_checkstring(lua, 1);
  char resolved[PATH_MAX];
  struct stat status;
  if (!realpath(path, resolved)) return lua_pushvalue(lua, 1), 1;
  if (stat(resolved, &status) == 0 && S_ISREG(status.st_mode)) return lua_pushstring(lua, resolved), 1;
  return lua_pushnil(lua), lua_pushliteral(lua, "it is not a regular file"), 2;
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

TIDE_BINDING(files) {
  static const luaL_Reg functions[] = {{"read_tensor", read_tensor},
                                       {"write_tensor", write_tensor},
                                       {"sync_file", sync_file},
                                       {"copy_mode", copy_mode},
                                       {"is_terminal", is_terminal},
                                       {"process_id", process_id},
                                       {"regular_file", regular_file},
                                       {"make_folder", make_folder},
                                       {"sync_folder", sync_folder},
                                       {"remove_stale_drafts", remove_stale_drafts},
                                       {0}};
  luaL_register(lua, NULL, functions);
}
