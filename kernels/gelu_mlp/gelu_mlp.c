// The parts of an MLP that Hopper does in one kernel each. The caller does the other products.
#include "kernels/elementwise/copy.h"
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/product.h"

enum { WIDTH = 8, MOST_ROWS = 1 << 28, MOST_HIDDEN = 1 << 16 };
// With fewer rows or more inputs, cuBLASLt and a separate GELU were timed as faster.
enum { LEAST_ROWS = 2048, MOST_INPUTS = 2048 };

// GELU is x (1 + t) / 2, where t = tanh(x (A + B x^2)). Bounding the square where t is 1 keeps the slope finite.
#define GELU(input, more)                                                                                              \
  "constexpr float A = 0.7978845608028654F, B = 0.044715F * A; float x = " input ", square = fmin(x * x, 100.F);"      \
  "float t = (Math<f32, true>().tanh(x * (A + B * square))), share = 0.5F + 0.5F * t; OUTPUT(0, x * share)" more
#define SLOPE "OUTPUT(1, share + (1 - t * t) * x * (A / 2 + 3 * B / 2 * square))"
#define BIASED "INPUT(0, f32) + INPUT(1, f32)"
#define TIMES_SLOPE "float grad = INPUT(0, f32) * INPUT(1, f32); OUTPUT(0, grad)"

// By whether there is a bias, and then a slope.
static const char *const FORWARD[2][2] = {{GELU("INPUT(0, f32)", ""), GELU("INPUT(0, f32)", SLOPE)},
                                          {GELU(BIASED, ""), GELU(BIASED, SLOPE)}};

typedef struct {
  const tide_tensor *x, *up, *up_bias, *down, *down_bias, *grad, *slope;
  tide_tensor *up_bias_grad;
  bool wants_slope;
} mlp_args;

static bool suits_kernel(const tide_tensor *weight) {
  int64_t rows = weight->shape[0], columns = weight->shape[1];
  return weight->device == TIDE_CUDA && tide_gpu()->architecture == 90 && tide_is_half(weight->dtype) && rows > 0 &&
         columns > 0 && rows % WIDTH == 0 && columns % WIDTH == 0 && tide_max(rows, columns) <= MOST_HIDDEN;
}

static tide_tensor as_matrix(const tide_tensor *x) {
  tide_tensor matrix = tide_rows(x);
  return tide_is_contiguous(&matrix) && tide_moves_in_vectors(&matrix, WIDTH) ? matrix : tide_clone(&matrix, x->dtype);
}

static void check_layer(const tide_tensor *weight, const char *name, const tide_tensor *bias, const char *bias_name,
                        const tide_tensor *x, int64_t inputs) {
  tide_check_same_dtype(x, "x", weight, name);
  if (weight->rank != 2 || weight->shape[1] != inputs)
    tide_fail("%s must be [out,%" PRId64 "], got %s", name, inputs, TIDE_SHAPE_TEXT(weight));
  if (bias) tide_check_floating(bias, bias_name), tide_check_sizes(bias, bias_name, 1, weight->shape);
}

// Checks the whole MLP. Where the kernel applies, gives the hidden layer and, if it is wanted, the GELU's slope.
static void gelu_mlp_forward(const mlp_args *a, tide_tensor *results) {
  tide_check_floating(a->x, "x");
  if (a->x->rank == 0) tide_fail("x must be [...,in], got []");
  tide_tensor sized = *a->x;
  int64_t *last = &sized.shape[sized.rank - 1];
  check_layer(a->up, "up", a->up_bias, "up_bias", a->x, *last);
  check_layer(a->down, "down", a->down_bias, "down_bias", a->x, a->up->shape[0]);
  if (!suits_kernel(a->up) || !suits_kernel(a->down)) return;
  int64_t rows = tide_count(a->x) / *last;
  if (rows < LEAST_ROWS || rows > MOST_ROWS || *last > MOST_INPUTS) return;
  *last = a->up->shape[0];
  int inputs = a->up_bias != NULL, outputs = 1 + a->wants_slope;
  tide_tensor operands[3], up = as_matrix(a->up);
  if (a->up_bias) operands[0] = tide_aligned_bias(a->up_bias, sized.dtype);
  for (int i = 0; i < outputs; i++) {
    results[i] = tide_empty_like(&sized, sized.dtype);
    operands[inputs + i] = tide_rows(&results[i]);
  }
  tide_run_product(&(tide_product){as_matrix(a->x), tide_transpose(&up, 0, 1), .entry = "gelu_product",
                                   .body = FORWARD[inputs][a->wants_slope], .inputs = inputs, .outputs = outputs,
                                   .operands = operands, .costly = true});
}
TIDE_OP(gelu_mlp_forward, mlp_args, TIDE_ARG(x), TIDE_ARG(up), TIDE_OPTIONAL(up_bias), TIDE_ARG(down),
        TIDE_OPTIONAL(down_bias), TIDE_OPTIONAL(wants_slope))

// From the gradient of the MLP's result, gives that of the GELU's input, and adds to that of its bias.
static void gelu_mlp_backward(const mlp_args *a, tide_tensor *results) {
  const tide_tensor *slope = a->slope;
  int64_t columns = slope->rank > 0 ? slope->shape[slope->rank - 1] : 0;
  check_layer(a->down, "down", NULL, NULL, slope, columns);
  if (!suits_kernel(a->down) || !tide_is_contiguous(slope) || !tide_moves_in_vectors(slope, WIDTH) ||
      tide_count(slope) / columns < LEAST_ROWS || tide_count(slope) / columns > MOST_ROWS)
    tide_fail("slope must be the second result of gelu_mlp_forward, got %s", TIDE_SHAPE_TEXT(slope));
  tide_tensor sized = *slope;
  sized.shape[sized.rank - 1] = a->down->shape[0];
  tide_check_same_dtype(a->grad, "grad", slope, "slope");
  tide_check_sizes(a->grad, "grad", sized.rank, sized.shape);
  tide_check_gradient_sums(a->up_bias_grad, "up_bias_grad", 1, &columns);
  results[0] = tide_empty_like(slope, slope->dtype);
  tide_tensor operands[3] = {tide_rows(slope), tide_rows(&results[0])};
  if (a->up_bias_grad) operands[2] = *a->up_bias_grad;
  tide_run_product(&(tide_product){as_matrix(a->grad), as_matrix(a->down), .entry = "gelu_product",
                                   .body = a->up_bias_grad ? TIMES_SLOPE "OUTPUT(1, grad)" : TIMES_SLOPE, .inputs = 1,
                                   .outputs = a->up_bias_grad ? 2 : 1, .operands = operands, .added = 1U << 1});
}
TIDE_OP(gelu_mlp_backward, mlp_args, TIDE_ARG(grad), TIDE_ARG(down), TIDE_ARG(slope), TIDE_OPTIONAL(up_bias_grad))
