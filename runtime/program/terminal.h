#ifndef TIDE_TERMINAL_H
#define TIDE_TERMINAL_H

#include <lua.h>

// The module tide.terminal, which only the program has: the prompt, and Ctrl-C.
int luaopen_tide_terminal(lua_State *lua);

#endif
