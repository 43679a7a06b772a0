// Calls ops by name, for C programs, which do not see the structs that ops take.
#include <math.h>
#include <string.h>

#include "runtime/op.h"
#include "runtime/storage.h"

const tide_op *tide_find_op(const char *name) {
  const tide_op *op = tide_first_op();
  while (op && strcmp(op->name, name) != 0) op = op->next;
  return op;
}

static void require(bool ok, const tide_parameter *parameter, const char *expected) {
  if (!ok) tide_fail("%s must be %s", parameter->name, expected);
}

static int choice_of(const tide_parameter *parameter, const char *text) {
  for (int i = 0; parameter->choices[i]; i++)
    if (strcmp(parameter->choices[i], text) == 0) return i;
  tide_fail("%s must be a choice such as '%s', got '%s'", parameter->name, parameter->choices[0], text);
}

static void set_argument(const tide_parameter *parameter, const tide_argument *given, void *field) {
  bool is_tensor = given->tensor && given->tensor->storage;
  bool is_number = !given->tensor && !given->text && !given->integers.count && !given->tensors.count;
  double number = given->number;
  switch (parameter->kind) {
  case TIDE_TENSOR:
  case TIDE_TARGET:
    require(is_tensor, parameter, "a tensor");
    *(const tide_tensor **)field = given->tensor;
    break;
  case TIDE_OPERAND:
    require(is_tensor || is_number, parameter, "a tensor or a .number");
    *(tide_operand *)field = (tide_operand){given->tensor, number};
    break;
  case TIDE_NUMBER:
    require(is_number, parameter, "a .number");
    *(double *)field = number;
    break;
  case TIDE_INTEGER:
    require(is_number && number == floor(number) && fabs(number) <= 0x1p53, parameter, "a whole .number");
    *(int64_t *)field = (int64_t)number;
    break;
  case TIDE_FLAG:
    require(is_number, parameter, "a .number, true or false");
    *(bool *)field = number != 0;
    break;
  case TIDE_CHOICE:
  case TIDE_STRING:
    require(given->text, parameter, "a .text");
    if (parameter->kind == TIDE_STRING) *(const char **)field = given->text;
    if (parameter->kind == TIDE_CHOICE) *(int *)field = choice_of(parameter, given->text);
    break;
  case TIDE_INTEGERS:
    require(given->integers.count ? (unsigned)given->integers.count <= TIDE_MAX_RANK : is_number && number == 0,
            parameter, "at most 8 .integers");
    *(tide_integers *)field = given->integers;
    break;
  case TIDE_TENSORS:
    require(given->tensors.count > 0 || (is_number && number == 0), parameter, "a list of .tensors");
    for (int64_t i = 0; i < given->tensors.count; i++)
      require(given->tensors.at[i] && given->tensors.at[i]->storage, parameter, "a list of .tensors");
    *(tide_tensors *)field = given->tensors;
    break;
  case TIDE_OPAQUE: tide_fail("%s is only for Lua", parameter->name);
  }
}

typedef struct {
  const tide_op *op;
  const tide_argument *arguments;
  _Alignas(max_align_t) char args[TIDE_MAX_ARGS_BYTES];
} call;

static void pack(void *data) {
  call *c = data;
  if (!c->op) tide_fail("there is no such op");
  for (const tide_argument *given = c->arguments; given->name; given++) {
    const tide_parameter *parameter = c->op->parameters;
    while (parameter->name && strcmp(parameter->name, given->name) != 0) parameter++;
    if (!parameter->name) tide_fail("unknown argument '%s'", given->name);
    set_argument(parameter, given, c->args + parameter->offset);
  }
  for (const tide_parameter *parameter = c->op->parameters; parameter->name; parameter++) {
    const tide_argument *given = c->arguments;
    while (given->name && strcmp(parameter->name, given->name) != 0) given++;
    if (!given->name && !parameter->optional) tide_fail("%s is missing", parameter->name);
    if (!given->name) tide_set_fallback(parameter, c->args);
  }
}

const char *tide_call_named(const char *op, const tide_argument *arguments, tide_tensor results[TIDE_MAX_RESULTS]) {
  call c = {tide_find_op(op), arguments};
  for (int i = 0; i < TIDE_MAX_RESULTS; i++) results[i] = (tide_tensor){0};
  const char *failure = tide_protect(op, pack, &c);
  return failure ? failure : tide_call(c.op, c.args, results);
}

static void release(void *storage) { tide_release(storage); }

tide_tensor tide_apply(const char *op, const tide_argument *arguments) {
  // A view's storage may be in a scope already, and can be in only one, so the scope owns a stand-in.
  tide_storage *stand_in = tide_storage_borrow(NULL, 0);
  tide_tensor results[TIDE_MAX_RESULTS];
  if (tide_call_named(op, arguments, results)) tide_fail_again();
  for (int i = 1; i < TIDE_MAX_RESULTS; i++)
    if (results[i].storage) tide_release(results[i].storage);
  if (results[0].storage) stand_in->give_back = release, stand_in->lender = results[0].storage;
  return results[0];
}
