// The op `product`: kernels/matmul/product.h for Lua, with a body and numbers as `fuse` takes them.
#include "kernels/elementwise/elementwise.h"
#include "kernels/matmul/product.h"

typedef struct {
  const tide_tensor *a, *b, *b2, *next_a, *next_b, *next_b2, *offsets, *a_rows, *b_rows, *a_scale, *b_scale;
  const tide_tensor *a_squares;
  tide_tensor *squares;
  double eps;
  tide_tensors inputs, outputs;
  const char *body, *numbers;
  int64_t added, row_max, row_logsumexp, swap, swapped, columns, cluster, splits;
  bool costly, few_rows;
} product_args;

static tide_product product_of(const product_args *args, const tide_tensor *a) {
  int inputs = (int)tide_max(args->inputs.count, 0), outputs = (int)tide_max(args->outputs.count, 0);
  tide_tensor *operands = tide_scratch((size_t)(inputs + outputs + 1) * sizeof *operands);
  for (int k = 0; k < inputs + outputs; k++)
    operands[k] = *(k < inputs ? args->inputs.at[k] : args->outputs.at[k - inputs]);
  map_number *numbers = tide_scratch(MAP_MAX_NUMBERS * sizeof *numbers);
  return (tide_product){*a,
                        *args->b,
                        args->b2,
                        args->next_a,
                        args->next_b,
                        args->next_b2,
                        .body = args->body ? tide_intern(args->body) : NULL,
                        .inputs = inputs,
                        .outputs = outputs,
                        .numbers = args->numbers ? tide_read_numbers(numbers, args->numbers) : 0,
                        .operands = operands,
                        .number = numbers,
                        .added = (unsigned)args->added,
                        .row_max = (unsigned)args->row_max,
                        .row_logsumexp = (unsigned)args->row_logsumexp,
                        .swap = args->swap,
                        .swapped = args->swapped,
                        .offsets = args->offsets,
                        .a_rows = args->a_rows,
                        .b_rows = args->b_rows,
                        .a_scale = args->a_scale,
                        .b_scale = args->b_scale,
                        .squares = args->squares,
                        .a_squares = args->a_squares,
                        .eps = args->eps,
                        .costly = args->costly,
                        .columns = (int)args->columns,
                        .cluster = (int)args->cluster,
                        .splits = (int)args->splits};
}

static void product(const product_args *args, tide_tensor *results) {
  (void)results;
  tide_product p = product_of(args, args->a);
  tide_run_product(&p);
}
#define OPTIONS                                                                                                        \
  TIDE_OPTION(body), TIDE_OPTION(inputs), TIDE_OPTION(numbers), TIDE_OPTION(b2), TIDE_OPTION(next_a),                  \
      TIDE_OPTION(next_b), TIDE_OPTION(next_b2), TIDE_OPTION(added), TIDE_OPTION(row_max), TIDE_OPTION(row_logsumexp), \
      TIDE_OPTION(offsets), TIDE_OPTION(a_rows), TIDE_OPTION(b_rows), TIDE_OPTION(a_scale), TIDE_OPTION(b_scale),      \
      TIDE_OPTION(swap), TIDE_OPTION(swapped), TIDE_OPTION(costly), TIDE_OPTION(columns), TIDE_OPTION(cluster),        \
      TIDE_OPTION(splits), TIDE_OPTION(squares), TIDE_OPTION(a_squares), TIDE_OPTION(eps)
TIDE_OP(product, product_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_ARG(outputs, .written = true), OPTIONS)

// Raises the error that `product` would, and does nothing. An `a` or outputs that are left out are taken to be
// suitable.
static void check_product(const product_args *args, tide_tensor *results) {
  (void)results;
  const tide_tensor *b = args->b;
  tide_tensor row = {.device = b->device, .dtype = b->dtype, .rank = 2, .stride = {0, 1}};
  row.shape[0] = 1, row.shape[1] = b->rank >= 2 ? b->shape[b->rank - 2] : 0;
  tide_product p = product_of(args, args->a ? args->a : &row);
  if (p.inputs + p.outputs == 0) p.operands = NULL;
  const char *obstacle = tide_product_obstacle(&p);
  if (obstacle) tide_fail("%s", obstacle);
  if (args->few_rows && !tide_has_few_rows(&p)) tide_fail("it is not one for the kernel for few rows");
}
TIDE_OP(check_product, product_args, TIDE_OPTIONAL(a), TIDE_ARG(b), TIDE_OPTIONAL(outputs), OPTIONS,
        TIDE_OPTION(few_rows))
