// sum = dropout(x) + residual, and y = norm(sum) * weight + bias, in one pass over memory each way.
#include "kernels/add_norm/add_norm.h"

#include "kernels/add_norm/params.h"

enum { LAYER, RMS };
static const char *const kinds[] = {"layer", "rms", NULL};

enum { WIDTH = TIDE_DROPOUT_GROUP, MAX_TEAM = 512, MAX_FORWARD_TURNS = 4, MAX_BACKWARD_TURNS = 2 };
enum { FORWARD_BLOCK = 128, BACKWARD_BLOCK = 384 }; // threads, unless one team has more

// How a row is dealt out: each of `team` threads takes `turns` vectors, or with 0 turns loops and reads again.
typedef struct {
  int64_t width, team, turns, threads;
} row_plan;

static int64_t team_for(int64_t vectors) {
  return vectors < TIDE_WARP ? tide_power_of_two_above(vectors) : tide_ceil_div(vectors, TIDE_WARP) * TIDE_WARP;
}

static row_plan plan_rows(const add_norm_job *job, bool backward) {
  row_plan plan = {WIDTH, MAX_TEAM, 0, 0};
  const tide_tensor *tensors[] = {&job->x,        &job->residual, &job->sum, &job->y,
                                  &job->grad_sum, &job->weight,   &job->bias};
  for (size_t i = 0; i < sizeof tensors / sizeof(tide_tensor *); i++)
    if (!tide_moves_in_vectors(tensors[i], WIDTH)) plan.width = 1;
  int64_t vectors = job->y.shape[1] / plan.width, least_slots = INT64_MAX;
  int64_t most_turns = plan.width == 1 ? 8 : backward ? MAX_BACKWARD_TURNS : MAX_FORWARD_TURNS;
  if (job->statistics.dtype == TIDE_F64) most_turns /= 2;
  // The fewest idle threads. On a tie, forward takes the smaller team, and backward, short of registers, the larger.
  for (int64_t turns = 1; turns <= most_turns; turns++) {
    int64_t team = team_for(tide_ceil_div(vectors, turns)), slots = team * turns;
    if (team > MAX_TEAM || slots > least_slots - backward || (turns > 1 && team < TIDE_WARP / 2)) continue;
    least_slots = slots, plan.team = team, plan.turns = turns;
  }
  int64_t block = backward && job->statistics.dtype == TIDE_F32 ? BACKWARD_BLOCK : FORWARD_BLOCK;
  plan.threads = plan.team * tide_max(1, block / plan.team);
  return plan;
}

static void add_norm_gpu(add_norm_job *job, bool backward) {
  row_plan plan = plan_rows(job, backward);
  int64_t rows = job->y.shape[0], columns = job->y.shape[1], blocks = tide_ceil_div(rows, plan.threads / plan.team);
  int64_t resident = plan.turns * plan.width <= WIDTH && job->statistics.dtype == TIDE_F32 ? 2 : 1;
  if (backward) {
    blocks = tide_min(blocks, tide_gpu()->multiprocessors * resident);
    job->partials = tide_empty(TIDE_CUDA, job->statistics.dtype, TIDE_SHAPE(2, blocks, columns));
  }
  add_norm_params params = {tide_strided_of(&job->x),
                            tide_strided_of(&job->residual),
                            tide_strided_of(&job->sum),
                            tide_strided_of(&job->y),
                            tide_strided_of(&job->grad_sum),
                            job->weight.data,
                            job->bias.data,
                            job->statistics.data,
                            job->partials.data,
                            rows,
                            columns,
                            job->eps,
                            job->dropout};
#define TYPE_OR_NONE(label, tensor) TIDE_TEXT(label, (tensor).storage ? tide_dtype_names[(tensor).dtype] : "None")
  tide_kernel kernel = {
      backward ? "kernels/add_norm/backward.cu" : "kernels/add_norm/forward.cu",
      backward ? "add_norm_backward" : "add_norm_forward",
      {TIDE_TYPE("X", job->y.dtype), TYPE_OR_NONE("RESIDUAL", job->residual), TIDE_TYPE("SUM", job->sum_dtype),
       TYPE_OR_NONE("GRAD_SUM", job->grad_sum), TYPE_OR_NONE("WEIGHT", job->weight), TYPE_OR_NONE("BIAS", job->bias),
       TIDE_TYPE("REAL", job->statistics.dtype), TIDE_INT("CENTRED", job->centred),
       TIDE_INT("DROPOUT", job->dropout.key != NULL), TIDE_INT("WIDTH", plan.width), TIDE_INT("TEAM", plan.team),
       TIDE_INT("TURNS", plan.turns), TIDE_INT("THREADS", plan.threads), TIDE_INT("RESIDENT", resident)},
      .blocks = blocks,
      .threads = (int)plan.threads,
      .tuned = plan.width > 1};
  tide_launch(&kernel, &params);
}

typedef struct {
  const tide_tensor *x, *weight, *bias, *residual, *key, *grad, *sum, *statistics, *grad_sum;
  tide_tensor *weight_grad, *bias_grad;
  int kind, residual_dtype;
  double eps, dropout;
  bool return_sum, return_mask, keep_sum;
  const void *generator;
} add_norm_args;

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

static add_norm_job start_job(const add_norm_args *a, const tide_tensor *x, const char *name) {
  tide_check_floating(x, name);
  if (x->rank == 0) tide_fail("%s must have a last dimension to normalise, got shape []", name);
  if (!(a->eps >= 0 && a->eps < INFINITY)) tide_fail("eps must be finite and at least 0, got %g", a->eps);
  int64_t columns = x->shape[x->rank - 1];
  return (add_norm_job){.weight = column_values(a->weight, "weight", columns),
                        .bias = column_values(a->bias, "bias", columns),
                        .centred = a->kind == LAYER,
                        .eps = a->eps,
                        .dropout = tide_dropout_of(a->dropout, a->key)};
}

// Gives y, the statistics for backward, and the sum if it is asked for: x itself where nothing is added or dropped.
static void add_norm_forward(const add_norm_args *a, tide_tensor *results) {
  const tide_tensor *x = a->x;
  add_norm_job job = start_job(a, x, "x");
  job.x = tide_rows(x);
  job.residual = rows_of(a->residual, "residual", x->rank, x->shape);
  job.sum_dtype = a->residual_dtype >= 0 ? (tide_dtype)a->residual_dtype : a->residual ? a->residual->dtype : x->dtype;
  if (!tide_is_floating(job.sum_dtype))
    tide_fail("residual_dtype must be floating point, got %s", tide_dtype_names[job.sum_dtype]);

  results[0] = tide_empty_like(x, x->dtype);
  job.y = tide_rows(&results[0]);
  tide_dtype real = tide_accumulator(tide_promote(x->dtype, job.sum_dtype));
  results[1] = job.statistics = tide_empty(x->device, real, TIDE_SHAPE(job.y.shape[0], 2));
  bool sum_is_x = !a->residual && !job.dropout.key && job.sum_dtype == x->dtype;
  if (a->return_sum || a->keep_sum) {
    results[2] = sum_is_x && !a->return_sum ? *x : tide_empty_like(x, job.sum_dtype);
    if (results[2].storage != x->storage) job.sum = tide_rows(&results[2]);
  }
  if (tide_count(x) == 0) return;
  if (x->device == TIDE_CUDA)
    add_norm_gpu(&job, false);
  else
    tide_add_norm_forward_cpu(&job);
}

#define KIND TIDE_OPTION(kind, .choices = kinds)
TIDE_OP(add_norm_forward, add_norm_args, TIDE_ARG(x), TIDE_OPTIONAL(weight), TIDE_OPTIONAL(key),
        TIDE_OPTIONAL(keep_sum), KIND, TIDE_OPTION(eps, .fallback = 1e-5), TIDE_OPTION(bias), TIDE_OPTION(dropout),
        TIDE_OPTION(residual), TIDE_OPTION(residual_dtype, TIDE_DTYPES), TIDE_OPTION(return_sum),
        TIDE_OPTION(return_mask), TIDE_OPTION(generator))

static void add_partials(const tide_tensor *target, const add_norm_job *job, int which) {
  if (!target) return;
  tide_tensor partials = tide_narrow(&job->partials, 0, which, 1);
  tide_sum_into(target, &partials, true);
}

static void check_column_gradient(const tide_tensor *target, const char *name, int64_t columns) {
  rows_of(target, name, 1, &columns);
  if (target) tide_check_dense(target, name);
}

// Gives the gradient of x and, if its dtype is given, of the residual. Adds to those of the weight and bias.
static void add_norm_backward(const add_norm_args *a, tide_tensor *results) {
  const tide_tensor *grad = a->grad;
  add_norm_job job = start_job(a, grad, "grad");
  job.y = tide_rows(grad);
  job.sum = rows_of(a->sum, "sum", grad->rank, grad->shape);
  job.sum_dtype = a->sum->dtype;
  job.grad_sum = rows_of(a->grad_sum, "grad_sum", grad->rank, grad->shape);
  job.statistics = rows_of(a->statistics, "statistics", TIDE_SHAPE(job.y.shape[0], 2));
  tide_check_dense(a->statistics, "statistics");
  tide_check_dtype(a->statistics, "statistics", tide_accumulator(tide_promote(grad->dtype, job.sum_dtype)));
  check_column_gradient(a->weight_grad, "weight_grad", job.y.shape[1]);
  check_column_gradient(a->bias_grad, "bias_grad", job.y.shape[1]);

  results[0] = tide_empty_like(grad, grad->dtype);
  job.x = tide_rows(&results[0]);
  if (a->residual_dtype == (int)grad->dtype && !job.dropout.key) {
    results[1] = results[0];
  } else if (a->residual_dtype >= 0) {
    results[1] = tide_empty_like(grad, a->residual_dtype);
    job.residual = rows_of(&results[1], "the residual's gradient", grad->rank, grad->shape);
  }
  if (tide_count(grad) == 0) return;
  if (grad->device == TIDE_CUDA)
    add_norm_gpu(&job, true);
  else
    tide_add_norm_backward_cpu(&job);
  add_partials(a->weight_grad, &job, 0);
  add_partials(a->bias_grad, &job, 1);
}
TIDE_OP(add_norm_backward, add_norm_args, TIDE_ARG(grad), TIDE_ARG(sum), TIDE_ARG(statistics), TIDE_OPTIONAL(weight),
        TIDE_OPTIONAL(key), KIND, TIDE_OPTION(dropout), TIDE_OPTION(grad_sum), TIDE_OPTION(residual_dtype, TIDE_DTYPES),
        TIDE_OPTION(weight_grad), TIDE_OPTION(bias_grad))
