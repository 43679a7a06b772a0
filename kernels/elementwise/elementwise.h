// One mechanism for every elementwise function: broadcasting, promotion, and a loop over any strides.
#ifndef TIDE_ELEMENTWISE_H
#define TIDE_ELEMENTWISE_H

#include "kernels/common/host.h"
#include "kernels/elementwise/params.h"

typedef enum {
  MAP_PROMOTE, // the result has the inputs' promoted dtype
  MAP_REAL,    // likewise, but integers become f32
  MAP_TEST,    // the result is bool
  MAP_SELECT,  // the first input is a bool condition, and takes no part in promotion
  MAP_CONVERT, // the target may have any dtype
} map_rule;

enum { MAP_CHUNK = 512 };

typedef struct {
  const char *name;
  int inputs;
  map_rule rule;
  // Its expressions over a chunk, whose first element is number `first` of the output.
  void (*on_reals)(double *out, double in[][MAP_CHUNK], int64_t count, int64_t first);
  void (*on_integers)(int64_t *out, int64_t in[][MAP_CHUNK], int64_t count, int64_t first);
} map_function;

typedef struct {
  const map_function *function;
  tide_dtype compute, dtype[MAP_OPERANDS];
  int axes;
  map_params params;
} map_plan;

extern const map_function map_copy, map_mul, map_div, map_maximum, map_neg, map_ramp, map_sub;
extern const map_function *const map_functions[]; // all of them, then NULL

// Writes to `target`, or to a new tensor if that is NULL.
tide_tensor tide_map(const map_function *function, const tide_operand *inputs, const tide_tensor *target);
void tide_map_cpu(const map_plan *plan);

#endif
