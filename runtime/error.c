// Failures, and the scope that releases an op's storage whether it fails or not.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime/storage.h"

typedef struct scope {
  jmp_buf escape;
  const char *name;
  tide_storage *volatile owned;
  struct scope *outer;
} scope;

static scope *innermost;
static char message[8192];

const char *tide_protect(const char *name, void (*body)(void *), void *data) {
  tide_settle_loans();
  scope current;
  current.name = name;
  current.owned = NULL;
  current.outer = innermost;
  innermost = &current;
  const char *volatile failure = message;
  if (_setjmp(current.escape) == 0) {
    body(data);
    failure = NULL;
  }
  innermost = current.outer;
  for (tide_storage *storage = current.owned, *next = NULL; storage; storage = next) {
    next = storage->next_in_scope;
    tide_release(storage);
  }
  return failure;
}

void tide_scope_own(tide_storage *storage) {
  storage->next_in_scope = innermost->owned;
  innermost->owned = storage;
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
