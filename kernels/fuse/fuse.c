// Runs a body that lua/tide/fuse/source.lua wrote: in the elementwise kernel, or, given `row_dims`, in that of rows.
#include "kernels/elementwise/copy.h"
#include "kernels/reduce/reduce.h"
#include "kernels/rows/rows.h"

typedef struct {
  const char *body;
  tide_tensors inputs, outputs;
  const char *numbers; // as tide_read_numbers takes them
  tide_integers shape;
  int64_t row_dims, reductions, rounds, last_pass, operations, summed;
} fuse_args;

static void map_elements(const fuse_args *a, tide_tensor *operands) {
  map_plan plan;
  plan.inputs = (int)a->inputs.count, plan.outputs = (int)a->outputs.count;
  plan.numbers = tide_read_numbers(plan.number, a->numbers);
  for (int k = 0; k < plan.inputs + plan.outputs; k++) {
    tide_tensor given = operands[k];
    tide_try_expand(&given, a->shape.count, a->shape.at, &operands[k]);
  }
  if (tide_count(&operands[0]) == 0) return;
  tide_map_plan(&plan, operands);
  tide_map_gpu(&plan, "fused", tide_intern(a->body), NULL);
}

static void map_rows(const fuse_args *a, tide_tensor *operands) {
  if (a->row_dims > a->shape.count) tide_fail("the row has more dimensions than the shape");
  map_number numbers[MAP_MAX_NUMBERS];
  tide_map_rows(&(row_map){"fused_rows", tide_intern(a->body), .reductions = (int)a->reductions,
                           .rounds = (int)a->rounds, .last_pass = (int)a->last_pass, .operations = (int)a->operations,
                           .shape = a->shape, .row_axes = ~0U << (a->shape.count - a->row_dims),
                           .inputs = (int)a->inputs.count, .outputs = (int)a->outputs.count,
                           .numbers = tide_read_numbers(numbers, a->numbers), .operands = operands, .number = numbers,
                           .summed = (unsigned)a->summed});
  for (int k = 0; k < a->outputs.count; k++) {
    if (!(a->summed >> k & 1)) continue;
    const tide_tensor *out = a->outputs.at[k];
    tide_tensor sums = tide_is_contiguous(out) ? *out : tide_empty_like(out, out->dtype);
    tide_sum_into(&sums, &operands[a->inputs.count + k], false);
    if (!tide_is_contiguous(out)) tide_copy(out, &sums);
  }
}

static void fuse(const fuse_args *a, tide_tensor *results) {
  (void)results;
  int64_t count = a->inputs.count + a->outputs.count;
  if (a->outputs.count < 1 || count > ROWS_MAX_OPERANDS)
    tide_fail("it takes an output, and at most %d tensors in all", ROWS_MAX_OPERANDS);
  if (a->outputs.at[0]->device != TIDE_CUDA) tide_fail("the tensors must be on cuda");
  tide_tensor operands[ROWS_MAX_OPERANDS], expanded;
  for (int k = 0; k < count; k++) {
    operands[k] = *(k < a->inputs.count ? a->inputs.at[k] : a->outputs.at[k - a->inputs.count]);
    if (!tide_try_expand(&operands[k], a->shape.count, a->shape.at, &expanded))
      tide_fail("%s does not broadcast to %s", TIDE_SHAPE_TEXT(&operands[k]),
                tide_sizes_text(a->shape.count, a->shape.at).chars);
  }
  (a->row_dims < 0 ? map_elements : map_rows)(a, operands);
}

TIDE_OP(fuse, fuse_args, TIDE_ARG(body), TIDE_ARG(inputs), TIDE_ARG(outputs, .written = true), TIDE_ARG(numbers),
        TIDE_ARG(shape), TIDE_OPTIONAL(row_dims, .fallback = -1), TIDE_OPTION(reductions), TIDE_OPTION(rounds),
        TIDE_OPTION(last_pass), TIDE_OPTION(operations), TIDE_OPTION(summed))
