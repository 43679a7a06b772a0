#pragma once

#include <lua.h>
#include <stdbool.h>

// The module tide.terminal, which only the program has: Ctrl-C, and the line editor.
int luaopen_tide_terminal(lua_State *lua);

// Adds the line editor's functions to the table on top of the stack.
void tide_register_editor(lua_State *lua);

// (program, argument...): runs mpirun, and gives its exit status.
int tide_run_launcher(lua_State *lua);

// Whether Ctrl-C has been pressed, and not yet dealt with.
bool tide_interrupted(void);
void tide_forget_interrupt(void);
