// The ops matmul and linear.
#include "kernels/matmul/matmul.h"

typedef struct {
  const tide_tensor *a, *b, *bias;
  tide_tensor *into;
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
  c = b->rank == 2 ? as_one_matrix(&c) : as_batches(&c, batch);
  if (b->rank == 2)
    tide_multiply(as_one_matrix(a), as_one_matrix(b), NULL, &c, args->into && !args->overwrite);
  else
    tide_multiply(as_batches(a, batch), as_batches(b, batch), NULL, &c, args->into && !args->overwrite);
}
TIDE_OP(matmul, matmul_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(into), TIDE_OPTION(dtype, TIDE_DTYPES),
        TIDE_OPTION(overwrite))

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
