// The parts of an MLP that Hopper does in one kernel each. The caller does the other products.
#include "kernels/elementwise/copy.h"
#include "kernels/gelu_mlp/params.h"
#include "kernels/matmul/matmul.h"
#include "kernels/reduce/reduce.h"

enum { WIDTH = 8, ELEMENT_BYTES = 2, MOST_ROWS = 1 << 30, MOST_HIDDEN = 1 << 16 };
// With fewer rows or more inputs, cuBLASLt and a separate GELU were timed as faster.
enum { LEAST_ROWS = 2048, MOST_INPUTS = 2048 };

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

static void describe(tile_map *map, const tide_tensor *x, int box_rows) {
  tide_tensor matrix = tide_rows(x);
  if (!tide_is_contiguous(&matrix) || !tide_moves_in_vectors(&matrix, WIDTH)) matrix = tide_clone(&matrix, x->dtype);
  int64_t bytes = matrix.shape[1] * ELEMENT_BYTES;
  tide_map_tiles(map, matrix.data, 0, (int64_t[]){matrix.shape[1], matrix.shape[0], 1, 1, 1},
                 (int64_t[]){bytes, bytes, bytes, bytes}, box_rows);
}

static void launch(gelu_product_params *p, const tide_tensor *a, const tide_tensor *b, bool backward) {
  p->columns = (int)b->shape[backward], p->depth = (int)b->shape[!backward], p->rows = (int)(tide_count(a) / p->depth);
  describe(&p->a, a, MLP_ROWS), describe(&p->b, b, (backward ? MLP_DEPTH : MLP_COLUMNS) / 2);
  int64_t pairs = tide_ceil_div(p->rows, 2L * MLP_ROWS) * tide_ceil_div(p->columns, MLP_COLUMNS);
  tide_kernel kernel = {"kernels/gelu_mlp/product.cu",
                        "gelu_product",
                        {TIDE_TYPE("T", a->dtype), TIDE_INT("BACKWARD", backward)},
                        .blocks = 2 * tide_min(pairs, tide_gpu()->multiprocessors / 2),
                        .threads = MLP_THREADS,
                        .shared_bytes = MLP_SHARED_BYTES,
                        .tuned = true};
  tide_launch(&kernel, p);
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
  for (int i = 0; i <= a->wants_slope; i++) results[i] = tide_empty_like(&sized, sized.dtype);
  gelu_product_params p = {.out = results[0].data, .slope = a->wants_slope ? results[1].data : NULL};
  p.bias = tide_aligned_bias(a->up_bias, sized.dtype);
  launch(&p, a->x, a->up, false);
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
  tide_tensor sized = *slope, partials = {0};
  sized.shape[sized.rank - 1] = a->down->shape[0];
  tide_check_same_dtype(a->grad, "grad", slope, "slope");
  tide_check_sizes(a->grad, "grad", sized.rank, sized.shape);
  tide_check_gradient_sums(a->up_bias_grad, "up_bias_grad", 1, &columns);
  int64_t parts = tide_ceil_div(tide_count(slope) / columns, MLP_ROWS / 2);
  if (a->up_bias_grad) partials = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(1, parts, columns));
  results[0] = tide_empty_like(slope, slope->dtype);
  gelu_product_params p = {.out = results[0].data, .slope = slope->data, .partials = (float *)partials.data};
  launch(&p, a->grad, a->down, true);
  if (a->up_bias_grad) tide_sum_into(a->up_bias_grad, &partials, true);
}
TIDE_OP(gelu_mlp_backward, mlp_args, TIDE_ARG(grad), TIDE_ARG(down), TIDE_ARG(slope), TIDE_OPTIONAL(up_bias_grad))
