#include "runtime/program/terminal.h"

#include <histedit.h>
#include <lauxlib.h>
#include <locale.h>
#include <signal.h>
#include <stdbool.h>

enum { HISTORY_LINES = 1000 };

static lua_State *interruptible;
static char *prompt_text;

static void on_interrupt(int signal);

// The handler resets itself, so a second Ctrl-C ends a process that the first could not reach.
static void arm(void) {
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = (int)SA_RESETHAND}, NULL);
}

static void disarm_hook(lua_State *lua) {
  lua_sethook(lua, NULL, 0, 0);
  arm();
}

static void stop(lua_State *lua, lua_Debug *frame) {
  (void)frame;
  disarm_hook(lua);
  lua_pushliteral(lua, "interrupted");
  lua_error(lua);
}

static void on_interrupt(int signal) {
  (void)signal;
  lua_sethook(interruptible, stop, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1); // made for use in handlers
}

// From now on Ctrl-C raises "interrupted" in the running Lua code.
static int catch_interrupts(lua_State *lua) {
  interruptible = lua;
  arm();
  return 0;
}

static char *prompt(EditLine *editor) { return (void)editor, prompt_text; }

// Gives an edited line, nil at the end of input, or false after Ctrl-C.
static int read_line(lua_State *lua) {
  static EditLine *editor;
  static History *lines;
  HistEvent event;
  prompt_text = (char *)luaL_checkstring(lua, 1);
  if (!editor) {
    setlocale(LC_CTYPE, "");
    lines = history_init();
    editor = el_init("tide", stdin, stdout, stderr);
    if (!lines || !editor) return luaL_error(lua, "cannot start the line editor");
    history(lines, &event, H_SETSIZE, HISTORY_LINES);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_HIST, history, lines);
    el_set(editor, EL_PROMPT, prompt);
  }
  int length = 0;
  const char *line = el_gets(editor, &length);
  if (lua_gethook(lua) == stop) return disarm_hook(lua), lua_pushboolean(lua, false), 1;
  if (!line) return 0;
  if (length > 1) history(lines, &event, H_ENTER, line);
  return lua_pushstring(lua, line), 1;
}

int luaopen_tide_terminal(lua_State *lua) {
  static const luaL_Reg functions[] = {{"catch_interrupts", catch_interrupts}, {"read_line", read_line}, {0}};
  lua_newtable(lua);
  luaL_register(lua, NULL, functions);
  return 1;
}
