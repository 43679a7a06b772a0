// sum = dropout(x * row_scale * column_scale) + residual, and y = norm(sum) * weight + bias, in one pass over memory
// each way. The parallel form adds dropout(x2) to the sum, and gives y2 too, from a second weight and bias.
#include "kernels/add_norm/add_norm.h"

#include "kernels/add_norm/params.h"
#include "kernels/reduce/reduce.h"

enum { LAYER, RMS };
static const char *const kinds[] = {"layer", "rms", NULL};

typedef struct {
  const tide_tensor *x, *weight, *bias, *residual, *key, *grad, *sum, *statistics, *grad_sum;
  const tide_tensor *x2, *weight2, *bias2, *grad2, *column_scale, *input_rows, *output_rows;
  tide_tensor *weight_grad, *bias_grad, *weight2_grad, *bias2_grad, *column_scale_grad, *x_grad_sums;
  tide_operand row_scale;
  tide_integers output_count, x_shape;
  int kind, residual_dtype;
  double eps, dropout;
  bool return_sum, return_mask, keep_sum, has_x2;
  const void *generator;
} add_norm_args;

typedef enum { SINGLE, PARALLEL } add_norm_form;

// An optional floating-point tensor of the given shape, as dense rows.
static tide_tensor rows_of(const tide_tensor *x, const char *name, int rank, const int64_t *shape) {
  if (!x) return (tide_tensor){0};
  tide_check_floating(x, name);
  tide_check_sizes(x, name, rank, shape);
  return tide_rows(x);
}

// A row's worth of memory is cheap to copy, and would otherwise keep the whole op from moving vectors.
static tide_tensor column_values(const tide_tensor *values, const char *name, int64_t columns) {
  tide_tensor row = rows_of(values, name, 1, &columns);
  return (uintptr_t)row.data % TIDE_VECTOR_BYTES ? tide_clone(&row, row.dtype) : row;
}

static add_norm_job start_job(const add_norm_args *a, add_norm_form form, const tide_tensor *x, const char *name) {
  tide_check_floating(x, name);
  if (x->rank == 0) tide_fail("%s must have a last dimension to normalise, got shape []", name);
  if (!(a->eps >= 0 && a->eps < INFINITY)) tide_fail("eps must be finite and at least 0, got %g", a->eps);
  if (!isfinite(a->row_scale.number)) tide_fail("row_scale must be finite, got %g", a->row_scale.number);
  if (a->bias2 && !a->weight2) tide_fail("bias2 needs weight2; without that, both outputs use weight1 and bias1");
  int64_t columns = x->shape[x->rank - 1];
  return (add_norm_job){.weight = column_values(a->weight, form == PARALLEL ? "weight1" : "weight", columns),
                        .bias = column_values(a->bias, form == PARALLEL ? "bias1" : "bias", columns),
                        .weight2 = column_values(a->weight2, "weight2", columns),
                        .bias2 = column_values(a->bias2, "bias2", columns),
                        .column_scale = column_values(a->column_scale, "column_scale", columns),
                        .columns = columns,
                        .centred = a->kind == LAYER,
                        .eps = a->eps,
                        .row_scale = form == PARALLEL || a->row_scale.tensor ? 1 : a->row_scale.number,
                        .dropout = tide_dropout_of(a->dropout, a->key)};
}

// One value for each row of x, dense.
static tide_tensor row_values(const tide_tensor *scales, const tide_tensor *x, tide_dtype real) {
  if (!scales) return (tide_tensor){0};
  tide_check_floating(scales, "row_scale");
  tide_tensor all;
  if (!tide_try_expand(scales, x->rank - 1, x->shape, &all))
    tide_fail("row_scale must broadcast to %s, one value for each row of x, got %s",
              tide_sizes_text(x->rank - 1, x->shape).chars, TIDE_SHAPE_TEXT(scales));
  return all.dtype == real ? tide_contiguous(&all) : tide_clone(&all, real);
}

// A map has one entry for each row of the sum, whose shape is given, and names rows of `target`.
static tide_tensor row_map(add_norm_map which, const tide_tensor *map, int rank, const int64_t *shape,
                           const tide_tensor *target, bool written) {
  if (!map) return (tide_tensor){0};
  const char *name = which == ADD_NORM_INPUT_MAP ? "input_rows" : "output_rows";
  tide_check_ids(map, name);
  tide_check_sizes(map, name, rank - 1, shape);
  return tide_add_norm_row_map(which, map, target, written);
}

// Whether x goes into the sum just as it is.
static bool passes_unchanged(const add_norm_job *job) {
  return !job->dropout.key && !add_norm_scales_rows(job) && !job->column_scale.storage && !job->input_rows.storage;
}

static tide_integers shape_of_sum(const add_norm_args *a, int64_t columns) {
  const tide_tensor *rows = a->input_rows ? a->input_rows : a->x;
  tide_integers shape = {.count = a->input_rows ? rows->rank + 1 : rows->rank};
  if (shape.count > TIDE_MAX_RANK)
    tide_fail("input_rows must have under %d dimensions, got %s", TIDE_MAX_RANK, TIDE_SHAPE_TEXT(rows));
  memcpy(shape.at, rows->shape, (size_t)rows->rank * sizeof(int64_t));
  shape.at[shape.count - 1] = columns;
  return shape;
}

static tide_tensor empty_y(const add_norm_args *a, add_norm_form form, const tide_integers *sum) {
  bool counted = form == SINGLE && a->output_count.count >= 0;
  if (counted && !a->output_rows) tide_fail("output_count needs output_rows");
  if (!a->output_rows) return tide_empty(a->x->device, a->x->dtype, sum->count, sum->at);
  if (!counted) tide_fail("output_rows needs output_count, the number of rows of y");
  if (a->output_count.count != 1 || a->output_count.at[0] < 0)
    tide_fail("output_count must be one integer, at least 0, got %s",
              tide_sizes_text(a->output_count.count, a->output_count.at).chars);
  return tide_empty(a->x->device, a->x->dtype, TIDE_SHAPE(a->output_count.at[0], sum->at[sum->count - 1]));
}

// Gives y, the statistics for backward, the sum if it is asked for, and y2. A sum that is only kept may be x itself.
static void forward(const add_norm_args *a, add_norm_form form, tide_tensor *results) {
  const tide_tensor *x = a->x;
  add_norm_job job = start_job(a, form, x, form == PARALLEL ? "x1" : "x");
  tide_integers shape = shape_of_sum(a, job.columns);
  job.x = tide_rows(x);
  job.rows = a->input_rows ? tide_count(a->input_rows) : job.x.shape[0];
  if (a->x2) tide_check_same_dtype(x, "x1", a->x2, "x2");
  job.x2 = rows_of(a->x2, "x2", x->rank, x->shape);
  job.residual = rows_of(a->residual, "residual", shape.count, shape.at);
  job.sum_dtype = a->residual_dtype >= 0 ? (tide_dtype)a->residual_dtype : a->residual ? a->residual->dtype : x->dtype;
  if (!tide_is_floating(job.sum_dtype))
    tide_fail("residual_dtype must be floating point, got %s", tide_dtype_names[job.sum_dtype]);
  tide_dtype real = tide_accumulator(tide_promote(x->dtype, job.sum_dtype));
  job.row_scales = row_values(a->row_scale.tensor, x, real);

  results[0] = empty_y(a, form, &shape);
  job.y = tide_rows(&results[0]);
  results[1] = job.statistics = tide_empty(x->device, real, TIDE_SHAPE(job.rows, 2));
  if (a->weight2) {
    results[3] = tide_empty_like(x, x->dtype);
    job.y2 = tide_rows(&results[3]);
  }
  job.input_rows = row_map(ADD_NORM_INPUT_MAP, a->input_rows, shape.count, shape.at, &job.x, false);
  job.output_rows = row_map(ADD_NORM_OUTPUT_MAP, a->output_rows, shape.count, shape.at, &job.y, true);
  bool sum_is_x = !a->residual && !a->x2 && passes_unchanged(&job) && job.sum_dtype == x->dtype;
  if (a->return_sum || a->keep_sum) {
    results[2] = sum_is_x && !a->return_sum ? *x : tide_empty(x->device, job.sum_dtype, shape.count, shape.at);
    if (results[2].storage != x->storage) job.sum = tide_rows(&results[2]);
  }
  if (job.rows == 0 || job.columns == 0) return;
  if (x->device == TIDE_CUDA)
    tide_add_norm_gpu(&job, false);
  else
    tide_add_norm_forward_cpu(&job);
}

static void add_partials(const tide_tensor *target, const add_norm_job *job, int which) {
  if (!target) return;
  tide_tensor partials = tide_narrow(&job->partials, 0, which, 1);
  tide_sum_into(target, &partials, true);
}

static void check_column_gradients(const add_norm_args *a, int64_t columns) {
  tide_check_gradient_sums(a->weight_grad, "weight_grad", 1, &columns);
  tide_check_gradient_sums(a->bias_grad, "bias_grad", 1, &columns);
  tide_check_gradient_sums(a->weight2_grad, "weight2_grad", 1, &columns);
  tide_check_gradient_sums(a->bias2_grad, "bias2_grad", 1, &columns);
  tide_check_gradient_sums(a->column_scale_grad, "column_scale_grad", 1, &columns);
  tide_check_gradient_sums(a->x_grad_sums, "x_grad_sums", 1, &columns);
  if (a->column_scale_grad && !a->column_scale) tide_fail("column_scale_grad needs column_scale");
  if ((a->weight2_grad || a->bias2_grad) && !a->weight2) tide_fail("weight2_grad and bias2_grad need weight2");
}

static tide_tensor empty_x_gradient(const add_norm_args *a, int64_t columns) {
  if (!a->input_rows) return tide_empty_like(a->sum, a->grad->dtype);
  if (a->x_shape.count < 1 || a->x_shape.at[a->x_shape.count - 1] != columns)
    tide_fail("input_rows needs x_shape, whose last size must be %" PRId64, columns);
  return tide_empty(a->grad->device, a->grad->dtype, a->x_shape.count, a->x_shape.at);
}

static add_norm_job start_backward(const add_norm_args *a, add_norm_form form) {
  const tide_tensor *grad = a->grad, *sum = a->sum;
  add_norm_job job = start_job(a, form, sum, "sum");
  job.sum = tide_rows(sum);
  job.rows = job.sum.shape[0];
  job.sum_dtype = sum->dtype;
  job.y = a->output_rows ? rows_of(grad, "grad", TIDE_SHAPE(grad->rank ? grad->shape[0] : 0, job.columns))
                         : rows_of(grad, "grad", sum->rank, sum->shape);
  if (!a->grad2 != !a->weight2) tide_fail("grad2 and weight2 must be given together");
  if (a->grad2) tide_check_same_dtype(grad, "grad", a->grad2, "grad2");
  job.y2 = rows_of(a->grad2, "grad2", sum->rank, sum->shape);
  job.grad_sum = rows_of(a->grad_sum, "grad_sum", sum->rank, sum->shape);
  job.statistics = rows_of(a->statistics, "statistics", TIDE_SHAPE(job.rows, 2));
  tide_check_dense(a->statistics, "statistics");
  tide_check_dtype(a->statistics, "statistics", tide_accumulator(tide_promote(grad->dtype, job.sum_dtype)));
  check_column_gradients(a, job.columns);
  return job;
}

// Gives the gradients of x, of the residual if its dtype is given, and of x2. Adds to those that are [columns],
// and to `x_grad_sums` the rows of x's, which make the gradient of a bias in x.
static void backward(const add_norm_args *a, add_norm_form form, tide_tensor *results) {
  const tide_tensor *sum = a->sum, *x_grad = &results[0];
  add_norm_job job = start_backward(a, form);
  results[0] = empty_x_gradient(a, job.columns);
  job.x = tide_rows(x_grad);
  job.row_scales = row_values(a->row_scale.tensor, x_grad, job.statistics.dtype);
  if (a->column_scale) {
    if (!a->x) tide_fail("column_scale needs x");
    tide_check_same_dtype(a->grad, "grad", a->x, "x");
    job.saved_x = rows_of(a->x, "x", x_grad->rank, x_grad->shape);
  }
  job.input_rows = row_map(ADD_NORM_INPUT_MAP, a->input_rows, sum->rank, sum->shape, &job.x, true);
  job.output_rows = row_map(ADD_NORM_OUTPUT_MAP, a->output_rows, sum->rank, sum->shape, &job.y, false);
  if (a->residual_dtype == (int)x_grad->dtype && passes_unchanged(&job)) {
    results[1] = *x_grad;
  } else if (a->residual_dtype >= 0) {
    results[1] = tide_empty_like(sum, a->residual_dtype);
    job.residual = rows_of(&results[1], "the residual's gradient", sum->rank, sum->shape);
  }
  if (a->has_x2) {
    results[2] = job.dropout.key ? tide_empty_like(sum, x_grad->dtype) : *x_grad;
    if (job.dropout.key) job.x2 = tide_rows(&results[2]);
  }
  if (tide_count(sum) == 0) return;
  job.sums_x = a->x_grad_sums && sum->device == TIDE_CUDA && !a->column_scale;
  if (sum->device == TIDE_CUDA)
    tide_add_norm_gpu(&job, true);
  else
    tide_add_norm_backward_cpu(&job);
  add_partials(a->weight_grad, &job, WEIGHT_GRAD);
  add_partials(a->bias_grad, &job, BIAS_GRAD);
  add_partials(a->weight2_grad, &job, WEIGHT2_GRAD);
  add_partials(a->bias2_grad, &job, BIAS2_GRAD);
  add_partials(a->column_scale_grad, &job, COLUMN_SCALE_GRAD);
  if (job.sums_x) {
    add_partials(a->x_grad_sums, &job, X_GRAD_SUMS);
  } else if (a->x_grad_sums) {
    tide_tensor rows = tide_around(&job.x, 0);
    tide_sum_into(a->x_grad_sums, &rows, true);
  }
}

#define COMMON_OPTIONS                                                                                                 \
  TIDE_OPTION(kind, .choices = kinds), TIDE_OPTION(dropout), TIDE_OPTION(residual_dtype, TIDE_DTYPES)
#define FORWARD_OPTIONS                                                                                                \
  COMMON_OPTIONS, TIDE_OPTION(eps, .fallback = 1e-5), TIDE_OPTION(residual), TIDE_OPTION(return_sum),                  \
      TIDE_OPTION(return_mask), TIDE_OPTION(generator)
#define BACKWARD_OPTIONS COMMON_OPTIONS, TIDE_OPTION(grad_sum), TIDE_OPTION(weight_grad), TIDE_OPTION(bias_grad)
#define SCALES_AND_MAPS                                                                                                \
  TIDE_OPTION(row_scale, .fallback = 1), TIDE_OPTION(column_scale), TIDE_OPTION(input_rows), TIDE_OPTION(output_rows)

static void add_norm_forward(const add_norm_args *a, tide_tensor *results) { forward(a, SINGLE, results); }
TIDE_OP(add_norm_forward, add_norm_args, TIDE_ARG(x), TIDE_OPTIONAL(weight), TIDE_OPTIONAL(key),
        TIDE_OPTIONAL(keep_sum), FORWARD_OPTIONS, SCALES_AND_MAPS, TIDE_OPTION(bias), TIDE_OPTION(output_count))

static void add_norm_backward(const add_norm_args *a, tide_tensor *results) { backward(a, SINGLE, results); }
TIDE_OP(add_norm_backward, add_norm_args, TIDE_ARG(grad), TIDE_ARG(sum), TIDE_ARG(statistics), TIDE_OPTIONAL(weight),
        TIDE_OPTIONAL(key), BACKWARD_OPTIONS, SCALES_AND_MAPS, TIDE_OPTION(x), TIDE_OPTION(x_shape),
        TIDE_OPTION(column_scale_grad), TIDE_OPTION(x_grad_sums))

static void parallel_add_norm_forward(const add_norm_args *a, tide_tensor *results) { forward(a, PARALLEL, results); }
TIDE_OP(parallel_add_norm_forward, add_norm_args, TIDE_PARAMETER("x1", x, .optional = false), TIDE_OPTIONAL(x2),
        TIDE_PARAMETER("weight1", weight, .optional = true), TIDE_OPTIONAL(weight2), TIDE_OPTIONAL(key),
        TIDE_OPTIONAL(keep_sum), FORWARD_OPTIONS, TIDE_PARAMETER("bias1", bias, .optional = true, .named = true),
        TIDE_OPTION(bias2))

static void parallel_add_norm_backward(const add_norm_args *a, tide_tensor *results) { backward(a, PARALLEL, results); }
TIDE_OP(parallel_add_norm_backward, add_norm_args, TIDE_ARG(grad), TIDE_ARG(sum), TIDE_ARG(statistics),
        TIDE_OPTIONAL(weight), TIDE_OPTIONAL(key), BACKWARD_OPTIONS, TIDE_OPTION(has_x2), TIDE_OPTION(grad2),
        TIDE_OPTION(weight2), TIDE_OPTION(weight2_grad), TIDE_OPTION(bias2_grad))
