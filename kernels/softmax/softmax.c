// Softmax and log-softmax along one dimension. A row of only -inf is fully masked: its probabilities are 0.
#include "kernels/elementwise/copy.h"
#include "kernels/rows/rows.h"

// In backward, a 0 on either side silences an infinity or NaN on the other, such as the gradient of the logarithm of a
// probability of 0, or the outputs of a row that was masked afterwards.
static double masked_product(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

static void forward_row(double *x, int64_t length, bool logarithm) {
  double largest = -INFINITY, sum = 0;
  for (int64_t i = 0; i < length; i++) largest = fmax(largest, x[i]);
  if (largest == -INFINITY) largest = 0;
  for (int64_t i = 0; i < length; i++) sum += exp(x[i] - largest);
  if (sum == 0) sum = 1;
  for (int64_t i = 0; i < length; i++) x[i] = logarithm ? x[i] - largest - log(sum) : exp(x[i] - largest) / sum;
}

static void backward_row(double *y, const double *grad, int64_t length, bool logarithm) {
  double sum = 0;
  for (int64_t i = 0; i < length; i++) sum += logarithm ? grad[i] : masked_product(grad[i], y[i]);
  for (int64_t i = 0; i < length; i++) {
    double probability = logarithm ? exp(y[i]) : y[i];
    y[i] = logarithm ? grad[i] - masked_product(probability, sum) : masked_product(probability, grad[i] - sum);
  }
}

static void rows_cpu(const tide_tensor *x, const tide_tensor *grad, const tide_tensor *out, bool logarithm) {
  int64_t length = x->shape[1];
  double *buffers = tide_thread_buffers(2 * length);
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < x->shape[0]; row++) {
    double *values = tide_my_buffer(buffers, 2 * length);
    tide_load_row(values, x, row);
    if (grad->storage) {
      tide_load_row(values + length, grad, row);
      backward_row(values, values + length, length, logarithm);
    } else {
      forward_row(values, length, logarithm);
    }
    tide_store_row(out, row, values);
  }
}

static tide_tensor rows_along(const tide_tensor *x, int axis) {
  tide_tensor moved = tide_transpose(x, axis, x->rank - 1);
  return tide_rows(&moved);
}

static void softmax_cpu(const tide_tensor *x, const tide_tensor *grad, const tide_tensor *out, int axis,
                        bool logarithm) {
  tide_tensor moved = tide_transpose(out, axis, x->rank - 1);
  tide_tensor dense = tide_is_contiguous(&moved) ? moved : tide_empty_like(&moved, x->dtype);
  tide_tensor rows[] = {rows_along(x, axis), grad ? rows_along(grad, axis) : (tide_tensor){0}, tide_rows(&dense)};
  rows_cpu(&rows[0], &rows[1], &rows[2], logarithm);
  if (dense.storage != out->storage) tide_copy(&moved, &dense);
}

// Bodies for kernels/rows/rows.cu. The inputs are x, or the output y and its gradient.
static const char FORWARD[] =
    "Reduction<0, Exponentials<REAL>> r; if (!row.pass<0>(EACH { r.next[i] = INPUT(0, REAL); }, r)) return; "
    "row.pass<1>(EACH { REAL x = INPUT(0, REAL) - r[i].shift(); "
    "OUTPUT(0, LOG ? x - log(r[i].divisor()) : exp_for<T>(x) * (1 / r[i].divisor())) }); row.finish(EACH {});";
static const char BACKWARD[] =
    "auto times = [](REAL a, REAL b) { return Math<REAL, false>().map_masked_product(a, b); }; Reduction<0, Sum<REAL>> "
    "r; "
    "if (!row.pass<0>(EACH { r.next[i] = LOG ? INPUT(1, REAL) : times(INPUT(0, REAL), INPUT(1, REAL)); }, r)) return; "
    "row.pass<1>(EACH { REAL y = INPUT(0, REAL), grad = INPUT(1, REAL), sum = r[i].over(1); "
    "OUTPUT(0, LOG ? grad - times(exp_for<T>(y), sum) : times(y, grad - sum)) }); row.finish(EACH {});";

static void softmax_gpu(const tide_tensor *x, const tide_tensor *grad, const tide_tensor *out, int axis,
                        bool logarithm) {
  row_map map = {
      grad ? "softmax_backward" : "softmax_forward",
      grad ? BACKWARD : FORWARD,
      (const tide_define[]){
          TIDE_TYPE("T", x->dtype), TIDE_TYPE("REAL", tide_accumulator(x->dtype)), TIDE_INT("LOG", logarithm), {0}},
      .reductions = 1,
      .rounds = 1,
      .last_pass = 1,
      .light_along = true,
      .row_axes = 1U << axis,
      .inputs = grad ? 2 : 1,
      .outputs = 1,
      .operands = (tide_tensor[]){*x, grad ? *grad : *out, *out}};
  tide_map_broadcast(&map.shape, x);
  tide_map_rows(&map);
}

typedef struct {
  const tide_tensor *x, *grad;
  int64_t dim;
} softmax_args;

static tide_tensor along_dimension(const softmax_args *a, bool logarithm) {
  tide_check_floating(a->x, "x");
  int axis = tide_axis(a->x, "dim", a->dim);
  if (a->grad) {
    tide_check_same_dtype(a->grad, "grad", a->x, "y");
    tide_check_sizes(a->grad, "grad", a->x->rank, a->x->shape);
  }
  tide_tensor out = tide_empty_like(a->x, a->x->dtype);
  if (tide_count(&out) > 0) (out.device == TIDE_CUDA ? softmax_gpu : softmax_cpu)(a->x, a->grad, &out, axis, logarithm);
  return out;
}

static void softmax_forward(const softmax_args *a, tide_tensor *results) { results[0] = along_dimension(a, false); }
static void softmax_backward(const softmax_args *a, tide_tensor *results) { softmax_forward(a, results); }
static void log_softmax_forward(const softmax_args *a, tide_tensor *results) { results[0] = along_dimension(a, true); }
static void log_softmax_backward(const softmax_args *a, tide_tensor *results) { log_softmax_forward(a, results); }

#define DIM TIDE_OPTIONAL(dim, .fallback = -1)
TIDE_OP(softmax_forward, softmax_args, TIDE_ARG(x), DIM)
TIDE_OP(softmax_backward, softmax_args, TIDE_ARG(grad), TIDE_PARAMETER("y", x), DIM)
TIDE_OP(log_softmax_forward, softmax_args, TIDE_ARG(x), DIM)
TIDE_OP(log_softmax_backward, softmax_args, TIDE_ARG(grad), TIDE_PARAMETER("y", x), DIM)
