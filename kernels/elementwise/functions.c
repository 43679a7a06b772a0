// Turns each line of functions.h into CPU loops and an op.
#include "kernels/elementwise/elementwise.h"

typedef double real;
static inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static inline double quotient(double x, double y) { return x / y; }
static inline double bounded(double x, double bound, bool below) { return (below ? x < bound : x > bound) ? bound : x; }
#include "kernels/elementwise/formulas.h"

typedef struct {
  tide_operand input[MAP_INPUTS];
  tide_tensor *target;
} map_args;

#define LOOP(name, type, inputs, expression)                                                                           \
  static void name(type out[], type in[][MAP_CHUNK], int64_t count, int64_t first) {                                   \
    for (int64_t i = 0; i < count; i++) {                                                                              \
      __attribute__((unused)) type x = in[0][i], y = in[1 % (inputs)][i], z = in[2 % (inputs)][i],                     \
                                   g = in[(inputs)-1][i], index = (type)(first + i);                                   \
      out[i] = (expression);                                                                                           \
    }                                                                                                                  \
  }

#define INPUTS_1 TIDE_PARAMETER("x", input[0])
#define INPUTS_2 INPUTS_1, TIDE_PARAMETER("y", input[1])
#define INPUTS_3 INPUTS_2, TIDE_PARAMETER("z", input[2])

#define FUNCTION(name, inputs, rule, real_expression, integer_expression, ...)                                         \
  LOOP(name##_on_reals, double, inputs, real_expression)                                                               \
  LOOP(name##_on_integers, int64_t, inputs, integer_expression)                                                        \
  const map_function map_##name = {#name, "" __VA_ARGS__, inputs, rule, name##_on_reals, name##_on_integers};          \
  static void apply_##name(const map_args *args, tide_tensor *results) {                                               \
    tide_tensor result = tide_map(&map_##name, args->input, args->target);                                             \
    if (!args->target) results[0] = result;                                                                            \
  }                                                                                                                    \
  TIDE_OP_NAMED(#name, apply_##name, map_args, INPUTS_##inputs, TIDE_OPTIONAL(target))

#include "kernels/elementwise/functions.h"

#undef FUNCTION
#define FUNCTION(name, ...) &map_##name,
const map_function *const map_functions[] = {
#include "kernels/elementwise/functions.h"
    NULL};
