// The public C interface of tide: tensors, and the ops that work on them.
//
// Errors   A function that fails does not return: control goes back to the innermost tide_protect, which gives the
//          message. Call everything below from inside one, and from one thread. The functions that return a message
//          protect themselves.
// Memory   A tensor is a plain value that points into reference-counted storage. New storage lives until the innermost
//          tide_protect ends; tide_retain keeps it for longer.
#ifndef TIDE_H
#define TIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TIDE_MAX_RANK = 8, TIDE_MAX_RESULTS = 6 };

typedef enum {
  TIDE_BOOL,
  TIDE_U8,
  TIDE_I32,
  TIDE_I64,
  TIDE_F16,
  TIDE_BF16,
  TIDE_F32,
  TIDE_F64,
  TIDE_F8E4M3,
  TIDE_F8E5M2
} tide_dtype;
typedef enum { TIDE_CPU, TIDE_CUDA } tide_device;
extern const char *const tide_dtype_names[], *const tide_device_names[]; // each ends with NULL

typedef struct tide_storage tide_storage;

typedef struct {
  tide_storage *storage; // NULL stands for no tensor
  char *data;            // the first element
  tide_dtype dtype;
  tide_device device;
  int rank;
  int64_t shape[TIDE_MAX_RANK];
  int64_t stride[TIDE_MAX_RANK]; // in elements, never negative
} tide_tensor;

// Runs body(data). Returns NULL, or the message of a failure, which starts with `name` and lasts until the next one.
const char *tide_protect(const char *name, void (*body)(void *), void *data);
void tide_fail(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

// A rank and a shape from sizes: tide_empty(TIDE_CPU, TIDE_F32, TIDE_SHAPE(2, 3)).
#define TIDE_SHAPE(...) (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), ((const int64_t[]){__VA_ARGS__})
tide_tensor tide_empty(tide_device device, tide_dtype dtype, int rank, const int64_t *shape);
void tide_retain(tide_storage *storage);
void tide_release(tide_storage *storage); // never fails and never calls CUDA, so finalisers may use it

tide_device tide_default_device(void); // the GPU where there is one, unless set
void tide_set_default_device(tide_device device);
void tide_synchronize(void); // waits for the GPU, and raises what its kernels reported
extern bool tide_deterministic;

// Called when memory runs short, to drop tensors that a garbage collector still holds.
extern void (*tide_collector)(bool last_resort);

typedef struct {
  size_t live, reserved, peak_live, peak_reserved, collections;
} tide_memory;
tide_memory tide_memory_use(tide_device device);
void tide_reset_peak_memory(tide_device device);
void tide_release_cache(tide_device device);

// An op takes one struct of arguments, which its parameters describe; a binding needs nothing else to call it.
typedef enum {
  TIDE_TENSOR,   // const tide_tensor *
  TIDE_TARGET,   // tide_tensor *, changed in place
  TIDE_TENSORS,  // tide_tensors
  TIDE_OPERAND,  // tide_operand
  TIDE_NUMBER,   // double
  TIDE_INTEGER,  // int64_t
  TIDE_INTEGERS, // tide_integers
  TIDE_FLAG,     // bool
  TIDE_CHOICE,   // int, a position in `choices`
  TIDE_STRING,   // const char *, which lasts until the op returns
  TIDE_OPAQUE,   // const void *, an option that only the binding's own language reads
} tide_kind;

typedef struct {
  int64_t count;
  const tide_tensor **at;
} tide_tensors;

typedef struct {
  const tide_tensor *tensor; // or NULL, for the number
  double number;
} tide_operand;

typedef struct {
  int count; // -1 when left out
  int64_t at[TIDE_MAX_RANK];
} tide_integers;

typedef struct {
  const char *name;
  tide_kind kind;
  size_t offset;
  bool optional;
  bool named;      // an option, not a positional argument
  bool written;    // for a list of tensors: they are changed in place
  bool any_device; // need not be where the other tensors are
  double fallback; // for a number, integer or choice that is left out
  const char *const *choices;
} tide_parameter;

typedef struct tide_op {
  const char *name;
  const char *title; // starts its error messages
  void (*run)(const void *args, tide_tensor *results);
  const tide_parameter *parameters; // ends with a NULL name
  struct tide_op *next;
} tide_op;

const tide_op *tide_first_op(void);
// Protects itself. The results, whose storage must start NULL, come back retained. Returns NULL or a failure's message.
const char *tide_call(const tide_op *op, const void *args, tide_tensor results[TIDE_MAX_RESULTS]);

// An argument by name, with the one field that suits its parameter: {"x", &x}, {"dim", .number = 2}.
typedef struct {
  const char *name; // NULL ends a list
  const tide_tensor *tensor;
  double number;          // also for an integer or a flag
  const char *text;       // for a choice or a string
  tide_integers integers; // such as {2, {3, 4}}
  tide_tensors tensors;
} tide_argument;

const tide_op *tide_find_op(const char *name); // NULL if there is none
// As tide_call, with defaults for the arguments that are left out.
const char *tide_call_named(const char *op, const tide_argument *arguments, tide_tensor results[TIDE_MAX_RESULTS]);
// Gives an op's first result, which lives as new storage does, and fails if the op does.
tide_tensor tide_apply(const char *op, const tide_argument *arguments);
#define TIDE_APPLY(op, ...) tide_apply(op, (const tide_argument[]){__VA_ARGS__, {NULL}})

// DLPack shares memory with other libraries. Each returns NULL or a failure's message, and for a GPU tensor first
// waits until the GPU is idle.
struct DLManagedTensor;
// The receiver calls the deleter once, from any thread.
const char *tide_to_dlpack(const tide_tensor *x, struct DLManagedTensor **managed);
// x comes back retained. Once its storage is released, the next tide_protect calls the deleter. A refused tensor stays
// the caller's.
const char *tide_from_dlpack(struct DLManagedTensor *managed, tide_tensor *x);

#ifdef __cplusplus
}
#endif
#endif
