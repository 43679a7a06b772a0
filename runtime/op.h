// How an op declares itself. After `static void softmax_forward(const softmax_args *, tide_tensor *results)`:
//
//   TIDE_OP(softmax_forward, softmax_args, TIDE_ARG(x), TIDE_ARG(dim), TIDE_OPTION(log))
//
// Each parameter names a field of the struct, and takes its kind from that field's type. Before the op runs, its
// tensors are known to be on one device, and those it changes are known not to repeat elements.
#pragma once
#include "runtime/tide.h"

enum { TIDE_MAX_ARGS_BYTES = 512 };

// clang-format off
#define TIDE_KIND_OF(value)                                                                                            \
  _Generic((value), const tide_tensor *: TIDE_TENSOR, tide_tensor *: TIDE_TARGET, tide_tensors: TIDE_TENSORS,          \
           tide_operand: TIDE_OPERAND, double: TIDE_NUMBER, int64_t: TIDE_INTEGER, tide_integers: TIDE_INTEGERS,       \
           bool: TIDE_FLAG, int: TIDE_CHOICE, const char *: TIDE_STRING, const void *: TIDE_OPAQUE)

#define TIDE_PARAMETER(label, field, ...)                                                                              \
  {.name = (label), .kind = TIDE_KIND_OF(((op_args *)0)->field), .offset = offsetof(op_args, field), __VA_ARGS__}
// clang-format on
#define TIDE_ARG(field, ...) TIDE_PARAMETER(#field, field, __VA_ARGS__)
#define TIDE_OPTIONAL(field, ...) TIDE_PARAMETER(#field, field, .optional = true, __VA_ARGS__)
#define TIDE_OPTION(field, ...) TIDE_PARAMETER(#field, field, .optional = true, .named = true, __VA_ARGS__)

// For dtype and device parameters, which are -1 when left out.
#define TIDE_DTYPES .choices = tide_dtype_names, .fallback = -1
#define TIDE_DEVICES .choices = tide_device_names, .fallback = -1

#define TIDE_OP(function, args_type, ...) TIDE_OP_NAMED(#function, function, args_type, __VA_ARGS__)
#define TIDE_OP_NAMED(label, function, args_type, ...)                                                                 \
  static void run_##function(const void *args, tide_tensor *results) { function(args, results); }                      \
  __attribute__((constructor)) static void register_##function(void) {                                                 \
    typedef args_type op_args;                                                                                         \
    _Static_assert(sizeof(op_args) <= TIDE_MAX_ARGS_BYTES, "the arguments must fit a binding's buffer");               \
    static const tide_parameter parameters[] = {__VA_ARGS__, {0}};                                                     \
    static tide_op op = {.name = (label), .run = run_##function, .parameters = parameters};                            \
    tide_register(&op);                                                                                                \
  }

void tide_register(tide_op *op);
void tide_set_fallback(const tide_parameter *parameter, char *args); // for one that is left out
