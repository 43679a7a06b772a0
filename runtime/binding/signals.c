// Holds SIGINT and SIGTERM as a flag, so that a loop can stop where it chooses.
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "runtime/binding/binding.h"

enum { SAME_REQUEST_MS = 1000 }; // launchers signal a process and then its group, and fingers bounce

static atomic_llong requested_at; // in milliseconds, or 0
static struct sigaction old_interrupt, old_terminate;
static int holders;

static void on_signal(int number) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  long long now = time.tv_sec * 1000LL + time.tv_nsec / 1000000, first = 0;
  if (atomic_compare_exchange_strong(&requested_at, &first, now)) return;
  if (number == SIGINT && now - first > SAME_REQUEST_MS) { // the way out of a loop that is stuck
    sigaction(SIGINT, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    kill(getpid(), SIGINT);
  }
}

static int hold_signals(lua_State *lua) {
  (void)lua;
  if (holders++ > 0) return 0;
  struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
  requested_at = 0;
  sigaction(SIGINT, &action, &old_interrupt);
  sigaction(SIGTERM, &action, &old_terminate);
  return 0;
}

static int release_signals(lua_State *lua) {
  (void)lua;
  if (holders == 0 || --holders > 0) return 0;
  sigaction(SIGINT, &old_interrupt, NULL);
  sigaction(SIGTERM, &old_terminate, NULL);
  return 0;
}

static int was_signalled(lua_State *lua) { return lua_pushboolean(lua, requested_at != 0), 1; }

TIDE_BINDING(signals) {
  static const luaL_Reg functions[] = {
      {"hold_signals", hold_signals}, {"release_signals", release_signals}, {"was_signalled", was_signalled}, {0}};
  luaL_register(lua, NULL, functions);
}
