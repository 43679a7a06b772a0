// Ctrl-C, as an error in the running Lua code.
#include "lua/program/terminal.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lua/binding/preload.h"
#include "lua/binding/signals.h"

static lua_State *interruptible;
static volatile sig_atomic_t unanswered;
static enum { IN_SCRIPT, IN_INPUT, BETWEEN_INPUTS } stage;

static void on_interrupt(int signal);

// The handler resets itself, so a second Ctrl-C ends a process that the first could not reach.
static void arm(void) {
  unanswered = false;
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = (int)SA_RESETHAND}, NULL);
}

bool tide_interrupted(void) { return unanswered; }

void tide_forget_interrupt(void) {
  lua_sethook(interruptible, NULL, 0, 0);
  arm();
}

static bool is_users(lua_State *lua, lua_Debug *frame) {
  return lua_getinfo(lua, "Sl", frame) && frame->currentline > 0 && !tide_is_library(frame->source);
}

// A script gets one error, which it may catch to clean up, and is ended by the next. At the prompt the error repeats,
// so that pcall cannot keep a loop alive, but only in the user's code: the library must be able to clean up.
static void stop(lua_State *lua, lua_Debug *frame) {
  if (stage == IN_SCRIPT && tide_told_signal) {
    fflush(stdout);
    fputs("tide: interrupted\n", stderr);
    exit(128 + SIGINT);
  }
  if (stage != IN_INPUT)
    tide_forget_interrupt();
  else if (unanswered)
    arm();
  else if (!is_users(lua, frame))
    return;
  if (stage == BETWEEN_INPUTS) return;
  if (stage == IN_SCRIPT) tide_told_signal = SIGINT;
  lua_pushliteral(lua, "interrupted");
  lua_error(lua);
}

static void on_interrupt(int signal) {
  (void)signal;
  unanswered = true;
  lua_sethook(interruptible, stop, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1); // made for use in handlers
}

static int catch_interrupts(lua_State *lua) {
  interruptible = lua, tide_remembers_interrupts = true;
  arm();
  return 0;
}

// (fn, handler)
static int run_input(lua_State *lua) {
  if (tide_told_signal == SIGINT) tide_told_signal = 0; // it was meant for the last input alone
  if (tide_told_signal) fflush(NULL), raise(tide_told_signal);
  lua_settop(lua, 2);
  lua_pushvalue(lua, 1);
  stage = IN_INPUT;
  bool failed = lua_pcall(lua, 0, 0, 2) != 0;
  stage = BETWEEN_INPUTS;
  tide_forget_interrupt();
  return failed;
}

int luaopen_tide_terminal(lua_State *lua) {
  static const luaL_Reg functions[] = {
      {"catch_interrupts", catch_interrupts}, {"run_input", run_input}, {"run_launcher", tide_run_launcher}, {0}};
  lua_newtable(lua);
  luaL_register(lua, NULL, functions);
  tide_register_editor(lua);
  return 1;
}
