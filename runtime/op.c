// The list of ops, and what every call of one does first and last.
#include "runtime/op.h"

#include <string.h>

#include "runtime/device.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

static tide_op *first_op;

void tide_register(tide_op *op) {
  // Users call `attention`, and meet the errors of `attention_forward`.
  const char *suffix = strstr(op->name, "_forward");
  op->title = suffix ? strndup(op->name, (size_t)(suffix - op->name)) : op->name;
  op->next = first_op;
  first_op = op;
}

const tide_op *tide_first_op(void) { return first_op; }

void tide_set_fallback(const tide_parameter *parameter, char *args) {
  void *field = args + parameter->offset;
  if (parameter->kind == TIDE_NUMBER) *(double *)field = parameter->fallback;
  if (parameter->kind == TIDE_OPERAND) ((tide_operand *)field)->number = parameter->fallback;
  if (parameter->kind == TIDE_INTEGER) *(int64_t *)field = (int64_t)parameter->fallback;
  if (parameter->kind == TIDE_CHOICE) *(int *)field = (int)parameter->fallback;
  if (parameter->kind == TIDE_INTEGERS) ((tide_integers *)field)->count = -1;
}

typedef struct {
  const tide_op *op;
  const char *args;
  tide_tensor *results;
} call;

static tide_tensors tensors_of(const tide_parameter *parameter, const char *args) {
  const void *field = args + parameter->offset;
  if (parameter->kind == TIDE_TENSORS) return *(const tide_tensors *)field;
  bool is_tensor = parameter->kind == TIDE_TENSOR || parameter->kind == TIDE_TARGET || parameter->kind == TIDE_OPERAND;
  const tide_tensor **tensor = (const tide_tensor **)field;
  return (tide_tensors){is_tensor && *tensor ? 1 : 0, tensor};
}

static bool is_written(const tide_parameter *parameter) { return parameter->kind == TIDE_TARGET || parameter->written; }

static void admit_tensors(const call *c) {
  const tide_tensor *first = NULL;
  const char *first_name = NULL;
  for (const tide_parameter *parameter = c->op->parameters; parameter->name; parameter++) {
    tide_tensors tensors = tensors_of(parameter, c->args);
    for (int64_t i = 0; i < tensors.count; i++) {
      const tide_tensor *x = tensors.at[i];
      if (is_written(parameter) && tide_repeats_elements(x))
        tide_fail("cannot write to %s, an expanded view whose elements share memory; clone it first", parameter->name);
      tide_note_use(x, parameter->name, is_written(parameter));
      if (parameter->any_device) continue;
      if (!first) first = x, first_name = parameter->name;
      if (x->device != first->device)
        tide_fail("%s is on %s, but %s is on %s; move one with :to(device)", first_name,
                  tide_device_names[first->device], parameter->name, tide_device_names[x->device]);
    }
  }
}

static void run(void *data) {
  const call *c = data;
  tide_fault_site_for(TIDE_CPU, NULL).record->raised = 0; // an earlier op may have failed before raising its own
  admit_tensors(c);
  c->op->run(c->args, c->results);
  for (const tide_parameter *parameter = c->op->parameters; parameter->name; parameter++) {
    if (!is_written(parameter)) continue;
    tide_tensors tensors = tensors_of(parameter, c->args);
    for (int64_t i = 0; i < tensors.count; i++) tensors.at[i]->storage->version++;
  }
  tide_raise_fault(TIDE_CPU);
  if (c->results[0].storage) tide_note_use(&c->results[0], "the result", false);
  for (int i = 0; i < TIDE_MAX_RESULTS; i++)
    if (c->results[i].storage) tide_retain(c->results[i].storage);
}

const char *tide_call(const tide_op *op, const void *args, tide_tensor results[TIDE_MAX_RESULTS]) {
  return tide_protect(op->title, run, &(call){op, args, results});
}
