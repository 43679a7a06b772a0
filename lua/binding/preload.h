// The Lua modules that are built in, for the program and for the module that a stock LuaJIT loads.
#pragma once

#include "lua/binding/binding.h"

// Fills package.preload from the files whose paths start with `prefix`, and adds tide.native and the files' texts.
void tide_preload(lua_State *lua, const char *prefix, lua_CFunction open_terminal);
