// One mechanism for every elementwise function: broadcasting, promotion, and a loop over any strides.
#pragma once
#include "kernels/common/host.h"
#include "kernels/elementwise/params.h"

typedef enum {
  MAP_PROMOTE, // the result has the inputs' promoted dtype
  MAP_REAL,    // likewise, but integers become f32
  MAP_TEST,    // the result is bool
  MAP_SELECT,  // the first input is a bool condition, and takes no part in promotion
  MAP_CONVERT, // the target may have any dtype
} map_rule;

enum { MAP_INPUTS = 3, MAP_CHUNK = 512 }; // of a function in the table
enum { MAP_MAX_INPUTS = 21, MAP_MAX_OPERANDS = MAP_MAX_INPUTS + TIDE_MAX_RESULTS, MAP_MAX_NUMBERS = 128 };

typedef struct {
  const char *name, *help; // the help is empty unless it is public
  int inputs;
  map_rule rule;
  // Its expressions over a chunk, whose first element is number `first` of the output.
  void (*on_reals)(double *out, double in[][MAP_CHUNK], int64_t count, int64_t first);
  void (*on_integers)(int64_t *out, int64_t in[][MAP_CHUNK], int64_t count, int64_t first);
} map_function;

typedef struct {
  char *data; // NULL for an input that is the number of the same position
  tide_dtype dtype;
  int64_t stride[TIDE_MAX_RANK];
} map_operand;

// Axes run from the innermost out, in the first output's memory order, and are merged where every operand allows.
// Only the parts in use are ever written, since clearing it all would slow a small op.
typedef struct {
  int inputs, outputs, numbers, axes;
  int64_t count, size[TIDE_MAX_RANK];
  map_operand operand[MAP_MAX_OPERANDS];
  map_number number[MAP_MAX_NUMBERS];
} map_plan;

extern const map_function map_add, map_copy, map_mul, map_div, map_maximum, map_neg, map_ramp, map_sub;
extern const map_function *const map_functions[]; // all of them, then NULL

typedef struct {
  tide_dtype result;
  tide_dtype common;  // what the inputs are promoted to
  tide_dtype compute; // what the formula runs in: f32, f64 or i64
} map_dtypes;

// Reads only the dtype and rank of each input tensor, so the tracer can give stand-ins. One of MAP_NUMBER_RANK is
// promoted as a number is. `target` may be NULL.
enum { MAP_NUMBER_RANK = -1 };
map_dtypes tide_map_dtypes(const map_function *function, const tide_operand *inputs, const tide_tensor *target);

// Writes to `target`, or to a new tensor if that is NULL.
tide_tensor tide_map(const map_function *function, const tide_operand *inputs, const tide_tensor *target);

void tide_map_broadcast(tide_integers *shape, const tide_tensor *x); // widens the shape to cover x, or fails
// Completes a plan that has its counts, from the inputs and then the outputs, all of one shape and not empty.
void tide_map_plan(map_plan *plan, const tide_tensor *operands);
void tide_map_cpu(const map_plan *plan, const map_function *function, tide_dtype compute);
// `body` is as elementwise.cu describes, and `more` is NULL or further constants for it.
void tide_map_gpu(const map_plan *plan, const char *entry, const char *body, const tide_define *more);

// In the text, each is the digit of the dtype that a body reads it as, then its value and a space. Gives their count.
int tide_read_numbers(map_number numbers[MAP_MAX_NUMBERS], const char *text);

static inline map_number map_number_as(tide_dtype dtype, double value) {
  if (dtype == TIDE_F32) return (map_number){.as_f32 = (float)value};
  return dtype == TIDE_I64 ? (map_number){.as_i64 = (int64_t)value} : (map_number){.as_f64 = value};
}
