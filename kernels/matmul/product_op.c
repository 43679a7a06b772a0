// The op `product`: kernels/matmul/product.h for Lua, with a body and numbers as `fuse` takes them.
#include "kernels/elementwise/elementwise.h"
#include "kernels/matmul/product.h"

typedef struct {
  const tide_tensor *a, *b, *b2, *offsets, *a_rows, *b_rows, *a_scale, *b_scale;
  tide_tensors inputs, outputs;
  const char *body, *numbers;
  int64_t added, row_max, row_logsumexp, columns, cluster, splits;
} product_args;

static void product(const product_args *a, tide_tensor *results) {
  (void)results;
  int inputs = (int)tide_max(a->inputs.count, 0), outputs = (int)a->outputs.count;
  if (inputs + outputs > PRODUCT_MAX_OPERANDS)
    tide_fail("it takes at most %d inputs and outputs", PRODUCT_MAX_OPERANDS);
  tide_tensor operands[PRODUCT_MAX_OPERANDS];
  for (int k = 0; k < inputs + outputs; k++) operands[k] = *(k < inputs ? a->inputs.at[k] : a->outputs.at[k - inputs]);
  map_number numbers[MAP_MAX_NUMBERS];
  tide_run_product(&(tide_product){*a->a,
                                   *a->b,
                                   a->b2,
                                   .body = a->body ? tide_intern(a->body) : NULL,
                                   .inputs = inputs,
                                   .outputs = outputs,
                                   .numbers = a->numbers ? tide_read_numbers(numbers, a->numbers) : 0,
                                   .operands = operands,
                                   .number = numbers,
                                   .added = (unsigned)a->added,
                                   .row_max = (unsigned)a->row_max,
                                   .row_logsumexp = (unsigned)a->row_logsumexp,
                                   .offsets = a->offsets,
                                   .a_rows = a->a_rows,
                                   .b_rows = a->b_rows,
                                   .a_scale = a->a_scale,
                                   .b_scale = a->b_scale,
                                   .columns = (int)a->columns,
                                   .cluster = (int)a->cluster,
                                   .splits = (int)a->splits});
}
TIDE_OP(product, product_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_ARG(outputs, .written = true), TIDE_OPTION(body),
        TIDE_OPTION(inputs), TIDE_OPTION(numbers), TIDE_OPTION(b2), TIDE_OPTION(added), TIDE_OPTION(row_max),
        TIDE_OPTION(row_logsumexp), TIDE_OPTION(offsets), TIDE_OPTION(a_rows), TIDE_OPTION(b_rows),
        TIDE_OPTION(a_scale), TIDE_OPTION(b_scale), TIDE_OPTION(columns), TIDE_OPTION(cluster), TIDE_OPTION(splits))
