// Failures, and the scope that cleans up after an op whether it fails or not.
#include "runtime/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef struct scope {
  jmp_buf escape;
  const char *name;
  tide_cleanup *volatile cleanups;
  struct scope *outer;
} scope;

static scope *innermost;
static char message[8192];

static void no_loans(void) {}
void (*tide_settle_loans)(void) = no_loans;

const char *tide_protect(const char *name, void (*body)(void *), void *data) {
  tide_settle_loans();
  scope current;
  current.name = name;
  current.cleanups = NULL;
  current.outer = innermost;
  innermost = &current;
  const char *volatile failure = message;
  if (_setjmp(current.escape) == 0) {
    body(data);
    failure = NULL;
  }
  innermost = current.outer;
  for (tide_cleanup *cleanup = current.cleanups, *next = NULL; cleanup; cleanup = next) {
    next = cleanup->next;
    cleanup->run(cleanup);
  }
  return failure;
}

void tide_defer(tide_cleanup *cleanup) {
  cleanup->next = innermost->cleanups;
  innermost->cleanups = cleanup;
}

const char *tide_scope_name(void) { return innermost->name; }

void tide_blame(const char *name) { innermost->name = name; }

void tide_fail_again(void) { _longjmp(innermost->escape, 1); }

void tide_fail(const char *format, ...) {
  char draft[sizeof message]; // a value may be the last message
  int used = snprintf(draft, sizeof draft, "%.200s: ", innermost->name);
  va_list values;
  va_start(values, format);
  vsnprintf(draft + used, sizeof draft - (size_t)used, format, values);
  va_end(values);
  memcpy(message, draft, strlen(draft) + 1);
  tide_fail_again();
}

void *tide_checked(void *allocation) {
  if (!allocation) tide_fail("out of memory on cpu");
  return allocation;
}
