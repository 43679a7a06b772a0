// Runs mpirun out of reach of Ctrl-C and SIGTERM, at which it would kill the ranks before they have saved. It gets
// SIGUSR1 instead, which it only passes on.
#include <errno.h>
#include <lauxlib.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lua/binding/signals.h"
#include "lua/program/terminal.h"

enum { NOT_FOUND = 127, SIGNALLED = 128 }; // exit statuses, as a shell's

static pid_t launcher;
static _Atomic long long asked_at;

static void pass_on(int number) {
  bool first = asked_at == 0;
  if (tide_is_repeated(&asked_at) && number == SIGINT) kill(launcher, SIGTERM);
  if (first) kill(launcher, SIGUSR1);
}

int tide_run_launcher(lua_State *lua) {
  int count = lua_gettop(lua), status = 0;
  const char **words = lua_newuserdata(lua, (size_t)(count + 1) * sizeof *words);
  for (int i = 0; i < count; i++) words[i] = luaL_checkstring(lua, i + 1);
  words[count] = NULL;
  launcher = fork();
  if (launcher < 0) return luaL_error(lua, "cannot start %s: %s", words[0], strerror(errno));
  if (launcher == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM); // the job must not outlive this process
    execvp(words[0], (char **)words);
    fprintf(stderr, "tide: cannot start %s: %s\n", words[0], strerror(errno));
    _exit(NOT_FOUND);
  }
  struct sigaction action = {.sa_handler = pass_on, .sa_flags = SA_RESTART};
  sigaction(SIGINT, &action, NULL), sigaction(SIGTERM, &action, NULL), sigaction(SIGUSR1, &action, NULL);
  if (waitpid(launcher, &status, 0) < 0) return luaL_error(lua, "cannot wait for %s: %s", words[0], strerror(errno));
  return lua_pushinteger(lua, WIFEXITED(status) ? WEXITSTATUS(status) : SIGNALLED + WTERMSIG(status)), 1;
}
