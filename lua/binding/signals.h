// What signals.c shares with the tide program, which has its own handler for Ctrl-C.
#pragma once

#include <stdbool.h>

// A request to stop that Lua has been told of, or 0. It may clean up, but not go on to another loop.
extern int tide_told_signal;
// Whether Ctrl-C counts as such a request. In another host it is not known when that has been dealt with.
extern bool tide_remembers_interrupts;

// Notes a signal's time in `first` if that is 0, and tells whether it is a new request. Safe in a handler.
bool tide_is_repeated(_Atomic long long *first);
