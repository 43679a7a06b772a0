// Runs statements that lua/tide/trace/cuda.lua wrote, over tensors that broadcast together.
#include <stdlib.h>

#include "kernels/elementwise/elementwise.h"

typedef struct {
  const char *body;
  tide_tensors inputs;
  const char *numbers;  // each is the digit of the dtype that the body reads it as, then its value and a space
  tide_integers dtypes; // of the results
} fused_args;

static void read_numbers(map_plan *plan, const char *text) {
  plan->numbers = 0;
  for (char *end = NULL; *text; text = end + 1) {
    int dtype = *text - '0';
    double value = strtod(text + 1, &end);
    if (*end != ' ' || plan->numbers == MAP_MAX_NUMBERS) tide_fail("the numbers are malformed, or too many");
    plan->number[plan->numbers++] = map_number_as((tide_dtype)dtype, value);
  }
}

static void fused(const fused_args *args, tide_tensor *results) {
  if (args->inputs.count < 1 || args->inputs.count > MAP_MAX_INPUTS || args->dtypes.count < 1 ||
      args->dtypes.count > TIDE_MAX_RESULTS)
    tide_fail("it takes 1 to %d inputs, and gives 1 to %d results", MAP_MAX_INPUTS, TIDE_MAX_RESULTS);
  if (args->inputs.at[0]->device != TIDE_CUDA) tide_fail("the inputs must be on cuda");
  map_plan plan;
  plan.inputs = (int)args->inputs.count, plan.outputs = args->dtypes.count;
  read_numbers(&plan, args->numbers);

  tide_integers shape = {0};
  tide_tensor operands[MAP_MAX_OPERANDS];
  for (int k = 0; k < plan.inputs; k++) tide_map_broadcast(&shape, args->inputs.at[k]);
  for (int k = 0; k < plan.inputs; k++) tide_try_expand(args->inputs.at[k], shape.count, shape.at, &operands[k]);
  for (int k = 0; k < plan.outputs; k++) {
    int64_t dtype = args->dtypes.at[k];
    if (dtype < 0 || dtype >= TIDE_DTYPE_COUNT) tide_fail("%" PRId64 " is not the number of a dtype", dtype);
    results[k] = operands[plan.inputs + k] = tide_empty(TIDE_CUDA, (tide_dtype)dtype, shape.count, shape.at);
  }
  if (tide_count(&results[0]) == 0) return;
  tide_map_plan(&plan, operands);
  tide_map_gpu(&plan, "fused", tide_intern(args->body), NULL);
}

TIDE_OP_NAMED("fuse", fused, fused_args, TIDE_ARG(body), TIDE_ARG(inputs), TIDE_ARG(numbers), TIDE_ARG(dtypes))
