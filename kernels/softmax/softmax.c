// Softmax and log-softmax along one dimension. A row of only -inf is fully masked: its probabilities are 0.
#include "kernels/elementwise/copy.h"
#include "kernels/softmax/params.h"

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
  for (int64_t i = 0; i < length; i++) sum += logarithm ? grad[i] : SOFTMAX_TIMES(grad[i], y[i]);
  for (int64_t i = 0; i < length; i++) {
    double probability = logarithm ? exp(y[i]) : y[i];
    y[i] = logarithm ? grad[i] - SOFTMAX_TIMES(probability, sum) : SOFTMAX_TIMES(probability, grad[i] - sum);
  }
}

static void softmax_cpu(const tide_tensor *x, const tide_tensor *grad, const tide_tensor *out, bool logarithm) {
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

static void softmax_gpu(const tide_tensor *x, const tide_tensor *grad, const tide_tensor *out, bool logarithm) {
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype);
  if (!tide_moves_in_vectors(x, width) || !tide_moves_in_vectors(grad, width)) width = 1;
  int64_t vectors = x->shape[1] / width;
  int64_t row_threads = vectors <= 8 ? 4 : vectors <= 256 ? TIDE_WARP : vectors <= 2048 ? 256 : 1024;
  int64_t threads = tide_max(row_threads, TIDE_THREADS);
  tide_kernel kernel = {"kernels/softmax/softmax.cu",
                        grad->storage ? "softmax_backward" : "softmax_forward",
                        {TIDE_TYPE("T", x->dtype), TIDE_TYPE("REAL", tide_accumulator(x->dtype)),
                         TIDE_INT("LOG", logarithm), TIDE_INT("WIDTH", width), TIDE_INT("ROW_THREADS", row_threads),
                         TIDE_INT("THREADS", threads)},
                        .blocks = tide_ceil_div(x->shape[0], threads / row_threads),
                        .threads = (int)threads};
  tide_launch(&kernel, &(softmax_params){tide_strided_of(x), tide_strided_of(grad), tide_strided_of(out), x->shape[0],
                                         x->shape[1]});
}

typedef struct {
  const tide_tensor *x, *grad;
  int64_t dim;
} softmax_args;

static tide_tensor along_dimension(const softmax_args *a, bool logarithm) {
  tide_check_floating(a->x, "x");
  int axis = tide_axis(a->x, "dim", a->dim), last = a->x->rank - 1;
  tide_tensor moved = tide_transpose(a->x, axis, last), x = tide_rows(&moved), grad = {0};
  if (a->grad) {
    tide_check_same_dtype(a->grad, "grad", a->x, "y");
    tide_check_sizes(a->grad, "grad", a->x->rank, a->x->shape);
    grad = tide_transpose(a->grad, axis, last);
    grad = tide_rows(&grad);
  }
  tide_tensor out = tide_empty_like(&moved, x.dtype), out_rows = tide_rows(&out);
  if (tide_count(&x) > 0) (x.device == TIDE_CUDA ? softmax_gpu : softmax_cpu)(&x, &grad, &out_rows, logarithm);
  return tide_transpose(&out, axis, last);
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
