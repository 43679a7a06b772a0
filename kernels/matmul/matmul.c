// The ops matmul and linear.
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/params.h"

enum { LEAST_ROWS_TO_FUSE = 128 };

typedef struct {
  const tide_tensor *a, *b, *bias;
  tide_tensor *into;
  int dtype;
  bool keeps_input;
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
// `into` is added to in place of a result.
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
    tide_multiply(as_one_matrix(a), as_one_matrix(b), NULL, &c, args->into);
  else
    tide_multiply(as_batches(a, batch), as_batches(b, batch), NULL, &c, args->into);
}
TIDE_OP(matmul, matmul_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(into), TIDE_OPTION(dtype, TIDE_DTYPES))

void tide_check_linear(const tide_tensor *x, const tide_tensor *weight) {
  tide_check_floating(x, "x");
  tide_check_same_dtype(x, "x", weight, "weight");
  if (weight->rank != 2 || x->rank < 1 || x->shape[x->rank - 1] != weight->shape[1])
    tide_fail("x %s and weight %s must be [...,in] and [out,in]", TIDE_SHAPE_TEXT(x), TIDE_SHAPE_TEXT(weight));
}

static void check_linear_args(const matmul_args *args) {
  tide_check_linear(args->a, args->b);
  if (!args->bias) return;
  tide_check_floating(args->bias, "bias");
  tide_check_sizes(args->bias, "bias", 1, args->b->shape);
}

static tide_tensor new_output(const matmul_args *args) {
  tide_tensor sized = *args->a;
  sized.shape[sized.rank - 1] = args->b->shape[0];
  return tide_empty_like(&sized, sized.dtype);
}

#define LINEAR_PARAMETERS TIDE_PARAMETER("x", a), TIDE_PARAMETER("weight", b), TIDE_OPTIONAL(bias)

static void linear_forward(const matmul_args *args, tide_tensor *results) {
  check_linear_args(args);
  results[0] = new_output(args);
  tide_tensor c = as_one_matrix(&results[0]), matrix = as_one_matrix(args->b);
  tide_multiply(as_one_matrix(args->a), tide_transpose(&matrix, 1, 2), args->bias, &c, false);
}
TIDE_OP(linear_forward, matmul_args, LINEAR_PARAMETERS)

// The tanh GELU of a linear layer in one kernel, and with `keeps_input` what the GELU was given. It gives nothing but
// where that has been timed as faster than two kernels: on Hopper, for many aligned rows of half precision.
static void linear_gelu_forward(const matmul_args *args, tide_tensor *results) {
  check_linear_args(args);
  int64_t width = TIDE_VECTOR_BYTES / 2, inputs = args->b->shape[1], outputs = args->b->shape[0];
  int64_t rows = inputs ? tide_count(args->a) / inputs : 0;
  if (args->a->device != TIDE_CUDA || tide_gpu()->architecture != 90 || !tide_is_half(args->a->dtype) ||
      rows < LEAST_ROWS_TO_FUSE || tide_max(rows, tide_max(inputs, outputs)) > INT32_MAX || outputs == 0 ||
      outputs % width != 0 || !tide_moves_in_vectors(args->a, width) || !tide_moves_in_vectors(args->b, width))
    return;
  results[0] = new_output(args);
  if (args->keeps_input) results[1] = new_output(args);
  tide_tensor c = as_one_matrix(&results[0]), matrix = as_one_matrix(args->b);
  tide_gemm gemm = tide_gemm_of(as_one_matrix(args->a), tide_transpose(&matrix, 1, 2), args->bias, &c);
  gemm.problem.gelu = true, gemm.before_gelu = args->keeps_input ? results[1].data : NULL;
  tide_gpu_gemm(&gemm);
}
TIDE_OP(linear_gelu_forward, matmul_args, LINEAR_PARAMETERS, TIDE_OPTIONAL(keeps_input))

// Gives the gradient of the GELU's input, and adds the bias's to `into`.
static void linear_gelu_backward(const matmul_args *args, tide_tensor *results) {
  const tide_tensor *grad = args->a, *input = args->b;
  int64_t width = TIDE_VECTOR_BYTES / 2;
  if (input->device != TIDE_CUDA || !tide_is_half(input->dtype) || input->rank == 0 || tide_count(input) == 0 ||
      !tide_is_contiguous(input) || !tide_moves_in_vectors(input, width))
    tide_fail("input must be the second result of linear_gelu_forward, got %s", TIDE_SHAPE_TEXT(input));
  tide_check_same_dtype(grad, "grad", input, "input");
  tide_check_sizes(grad, "grad", input->rank, input->shape);
  int64_t columns = input->shape[input->rank - 1], rows = tide_count(input) / columns;
  if (args->into) tide_check_dtype(args->into, "bias_grad", TIDE_F32);
  tide_check_gradient_sums(args->into, "bias_grad", 1, &columns);
  int64_t resident = (int64_t)GELU_BACKWARD_RESIDENT * GELU_BACKWARD_THREADS * tide_gpu()->multiprocessors;
  int64_t parts = tide_min(rows, tide_max(1, resident * width / columns));
  bool ready = tide_is_contiguous(grad) && tide_moves_in_vectors(grad, width);
  tide_tensor partials = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(1, parts, columns));
  results[0] = tide_empty_like(input, input->dtype);
  gelu_backward_params p = {ready ? grad->data : tide_clone(grad, grad->dtype).data, input->data, results[0].data, partials.data, rows, columns, parts};
  tide_kernel kernel = {"kernels/matmul/gelu_backward.cu",
                        "gelu_backward",
                        {TIDE_TYPE("T", input->dtype)},
                        .blocks = tide_ceil_div(parts * columns / width, GELU_BACKWARD_THREADS),
                        .threads = GELU_BACKWARD_THREADS,
                        .tuned = true};
  tide_launch(&kernel, &p);
  if (args->into) tide_sum_into(args->into, &partials, true);
}
TIDE_OP(linear_gelu_backward, matmul_args, TIDE_PARAMETER("grad", a), TIDE_PARAMETER("input", b),
        TIDE_PARAMETER("bias_grad", into, .optional = true))
