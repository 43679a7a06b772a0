// Lets a Lua function stand between ops and their callers, for tide.profile and tide.anomaly.
#ifndef TIDE_BINDING_MEASURE_H
#define TIDE_BINDING_MEASURE_H

#include "runtime/binding/binding.h"

extern bool tide_observed;
// Hands the running C function and its arguments to the observer, and returns as that function should.
int tide_call_observer(lua_State *lua, const char *name);

#endif
