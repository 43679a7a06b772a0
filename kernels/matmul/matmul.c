// The ops matmul and linear, and the sum of two products.
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/product.h"
#include "kernels/reduce/reduce.h"

typedef struct {
  const tide_tensor *a, *b, *next_a, *next_b, *bias;
  tide_tensor *into, *a_sums;
  int dtype;
  bool overwrite;
} matmul_args;

static tide_tensor as_batches(const tide_tensor *x, tide_integers batch) {
  int64_t rows = x->shape[x->rank - 2], columns = x->shape[x->rank - 1], count = 1;
  for (int axis = 0; axis < batch.count; axis++) count *= batch.at[axis];
  batch.at[batch.count] = rows;
  batch.at[batch.count + 1] = columns;
  tide_tensor view;
  tide_try_expand(x, batch.count + 2, batch.at, &view);
  return tide_reshape(&view, TIDE_SHAPE(count, rows, columns));
}

static tide_tensor as_one_matrix(const tide_tensor *x) {
  tide_tensor around = tide_around(x, x->rank - 1);
  return tide_reshape(&around, TIDE_SHAPE(1, around.shape[0], around.shape[1]));
}

// Adds the sums of a's rows to `a_sums`, and says whether it has made the product too.
static bool sum_rows_of_a(const matmul_args *args, const tide_tensor *c, bool accumulate) {
  // With more columns, the library's better tiles gain more than a pass over a costs.
  enum { LEAST_ELEMENTS = 1 << 22, MOST_COLUMNS = 2048 };
  const tide_tensor *a = args->a, *b = args->b, *sums = args->a_sums;
  if (a->rank != 2 || b->rank != 2) tide_fail("with a_sums, a and b must be matrices");
  tide_check_buffer(sums, "a_sums", tide_accumulator(a->dtype), 1, a->shape);
  if (tide_may_overlap(sums, a) || tide_may_overlap(sums, b) || tide_may_overlap(sums, c))
    tide_fail("a_sums overlaps an input or the result");
  tide_product both = {*a, *b, .outputs = 1, .operands = c, .added = accumulate, .a_sums = sums};
  bool joins = tide_count(a) >= LEAST_ELEMENTS && b->shape[1] <= MOST_COLUMNS && !tide_product_obstacle(&both);
  if (joins) {
    tide_run_product(&both);
  } else {
    tide_tensor columns = tide_transpose(a, 0, 1), around = tide_around(&columns, 0);
    tide_sum_into(sums, &around, true);
  }
  return joins;
}

// [...,m,k] by [...,k,n], with the leading dimensions broadcast. Half-precision inputs may give an f32 result, and
// `into` is added to in place of a result, or with `overwrite` written.
static void matmul(const matmul_args *args, tide_tensor *results) {
  const tide_tensor *a = args->a, *b = args->b;
  tide_check_floating(a, "a");
  tide_check_same_dtype(a, "a", b, "b");
  tide_integers batch = {0};
  if (a->rank < 2 || b->rank < 2 || a->shape[a->rank - 1] != b->shape[b->rank - 2] ||
      !tide_broadcast(&batch, a->rank - 2, a->shape) || !tide_broadcast(&batch, b->rank - 2, b->shape))
    tide_fail("a %s and b %s must be [...,m,k] and [...,k,n]", TIDE_SHAPE_TEXT(a), TIDE_SHAPE_TEXT(b));
  tide_integers shape = batch;
  shape.at[shape.count++] = a->shape[a->rank - 2];
  shape.at[shape.count++] = b->shape[b->rank - 1];

  tide_dtype dtype = args->into ? args->into->dtype : args->dtype >= 0 ? (tide_dtype)args->dtype : a->dtype;
  if (dtype != a->dtype && dtype != tide_accumulator(a->dtype))
    tide_fail("inputs of %s cannot give a result of %s", tide_dtype_names[a->dtype], tide_dtype_names[dtype]);
  if (args->into) {
    tide_check_sizes(args->into, "into", shape.count, shape.at);
    tide_check_dense(args->into, "into");
    if (tide_may_overlap(args->into, a) || tide_may_overlap(args->into, b)) tide_fail("into overlaps an input");
  }
  tide_tensor c = args->into ? *args->into : tide_empty(a->device, dtype, shape.count, shape.at);
  if (!args->into) results[0] = c;
  bool accumulate = args->into && !args->overwrite;
  if (args->a_sums && sum_rows_of_a(args, &c, accumulate)) return;
  c = b->rank == 2 ? as_one_matrix(&c) : as_batches(&c, batch);
  if (b->rank == 2)
    tide_multiply(as_one_matrix(a), as_one_matrix(b), NULL, &c, accumulate);
  else
    tide_multiply(as_batches(a, batch), as_batches(b, batch), NULL, &c, accumulate);
}
TIDE_OP(matmul, matmul_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(into), TIDE_OPTION(dtype, TIDE_DTYPES),
        TIDE_OPTION(overwrite), TIDE_OPTION(a_sums))

void tide_check_linear(const tide_tensor *x, const tide_tensor *weight, const tide_tensor *bias) {
  tide_check_floating(x, "x");
  tide_check_same_dtype(x, "x", weight, "weight");
  if (weight->rank != 2 || x->rank < 1 || x->shape[x->rank - 1] != weight->shape[1])
    tide_fail("x %s and weight %s must be [...,in] and [out,in]", TIDE_SHAPE_TEXT(x), TIDE_SHAPE_TEXT(weight));
  if (bias) tide_check_floating(bias, "bias"), tide_check_sizes(bias, "bias", 1, weight->shape);
}

static void linear_forward(const matmul_args *args, tide_tensor *results) {
  const tide_tensor *x = args->a, *weight = args->b;
  tide_check_linear(x, weight, args->bias);
  tide_tensor sized = *x;
  sized.shape[x->rank - 1] = weight->shape[0];
  results[0] = tide_empty_like(&sized, x->dtype);
  tide_tensor c = as_one_matrix(&results[0]), matrix = as_one_matrix(weight);
  tide_multiply(as_one_matrix(x), tide_transpose(&matrix, 1, 2), args->bias, &c, false);
}
TIDE_OP(linear_forward, matmul_args, TIDE_PARAMETER("x", a), TIDE_PARAMETER("weight", b), TIDE_OPTIONAL(bias))

// For a plan: a b + next_a next_b + bias, all of them matrices but the bias.
static void matmul_pair(const matmul_args *args, tide_tensor *results) {
  // With fewer results or a longer sum, the library's better tiles gain more than a pass over the result costs.
  enum { LEAST_RESULTS = 1 << 22, MOST_DEPTH = 1 << 13 };
  const tide_tensor *terms[2][2] = {{args->a, args->b}, {args->next_a, args->next_b}};
  tide_check_floating(args->a, "a");
  for (int t = 0; t < 2; t++) {
    const tide_tensor *a = terms[t][0], *b = terms[t][1];
    tide_check_same_dtype(args->a, "a", a, "next_a"), tide_check_same_dtype(a, "a", b, "each b");
    if (a->rank != 2 || b->rank != 2 || a->shape[1] != b->shape[0] || a->shape[0] != args->a->shape[0] ||
        b->shape[1] != args->b->shape[1])
      tide_fail("each term must be [m,k] by [k,n] for one m and n, got %s by %s", TIDE_SHAPE_TEXT(a),
                TIDE_SHAPE_TEXT(b));
  }
  if (args->bias) tide_check_floating(args->bias, "bias"), tide_check_sizes(args->bias, "bias", 1, &args->b->shape[1]);
  results[0] = tide_empty(args->a->device, args->a->dtype, TIDE_SHAPE(args->a->shape[0], args->b->shape[1]));
  int biased = args->bias != NULL;
  tide_tensor operands[2] = {results[0], results[0]}, c = as_one_matrix(&results[0]);
  if (biased) operands[0] = tide_aligned_bias(args->bias, c.dtype);
  tide_product both = {*args->a,
                       *args->b,
                       .next_a = args->next_a,
                       .next_b = args->next_b,
                       .body = biased ? "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32))" : NULL,
                       .inputs = biased,
                       .outputs = 1,
                       .operands = operands};
  if (tide_count(&c) >= LEAST_RESULTS && args->a->shape[1] + args->next_a->shape[1] <= MOST_DEPTH &&
      !tide_product_obstacle(&both)) {
    tide_run_product(&both);
    return;
  }
  for (int t = 0; t < 2; t++)
    tide_multiply(as_one_matrix(terms[t][0]), as_one_matrix(terms[t][1]), t == 0 && biased ? operands : NULL, &c,
                  t > 0);
}
TIDE_OP(matmul_pair, matmul_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_ARG(next_a), TIDE_ARG(next_b), TIDE_OPTIONAL(bias))
