// The scopes of tide_protect, beyond what runtime/tide.h says of them.
#pragma once
#include "runtime/tide.h"

typedef struct tide_cleanup {
  void (*run)(struct tide_cleanup *self); // must not fail
  struct tide_cleanup *next;
} tide_cleanup;

void tide_defer(tide_cleanup *cleanup); // until the innermost scope ends, whether it fails or not
const char *tide_scope_name(void);
void tide_blame(const char *name);    // the next failure in this scope starts with this name instead
_Noreturn void tide_fail_again(void); // passes on the failure that an inner tide_protect has just returned
void *tide_checked(void *allocation); // fails on NULL

// Finishes the releases that finalisers and other threads had to put off, and never fails. It is called as each scope
// starts, and before a pool shrinks. It does nothing until memory is shared with another library.
extern void (*tide_settle_loans)(void);
