// Cross-entropy of logits against class ids. The logits are read once each way, and never widened in memory.
#include "kernels/cross_entropy/odds.h"
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/matmul/matmul.h"
#include "kernels/reduce/reduce.h"

enum { MEAN, SUM, NONE };
enum { CHUNK_BYTES = 1 << 30, CHUNK_ROWS_UNIT = 256 }; // of the logits that linear_cross_entropy holds at once
static const char *const reductions[] = {"mean", "sum", "none", NULL};

typedef struct {
  const tide_tensor *logits, *targets, *grad, *statistics, *x, *weight;
  tide_tensor *into;
  const char *curve, *numbers;
  int64_t ignore, chunk, classes;
  double label_smoothing, softcap;
  int reduction;
  bool overwrite, wants_x_grad, wants_weight_grad;
} cross_entropy_args;

typedef struct {
  tide_tensor logits, targets, statistics, grad, out; // out gets the gradient; with no grad, as the loss is found
  cross_entropy_params params;
} job;

static void forward_row(const job *j, const double *logits, int64_t target, double *statistics) {
  const cross_entropy_params *p = &j->params;
  double largest = -INFINITY, sum = 0, chosen = p->smoothing < 1 ? (1 - p->smoothing) * logits[target] : 0;
  for (int64_t i = 0; p->smoothing > 0 && i < p->classes; i++) chosen += p->spread * logits[i];
  for (int64_t i = 0; i < p->classes; i++) largest = fmax(largest, logits[i]);
  if (largest == -INFINITY) largest = 0; // a fully masked row: as in softmax, its probabilities are 0
  for (int64_t i = 0; i < p->classes; i++) sum += exp(logits[i] - largest);
  if (sum == 0) sum = 1;
  statistics[ROW_LOSS] = largest - chosen + log(sum);
  statistics[ROW_COUNTED] = 1;
  statistics[ROW_MAX] = largest;
  statistics[ROW_LOG_SUM] = log(sum);
}

static void cross_entropy_cpu(const job *j) {
  const cross_entropy_params *p = &j->params;
  tide_tensor by_row = tide_transpose(&j->statistics, 0, 1);
  double *buffers = tide_thread_buffers(p->classes);
#pragma omp parallel for if (p->rows * p->classes >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < p->rows; row++) {
    double *values = tide_my_buffer(buffers, p->classes), statistics[ROW_STATISTICS] = {0};
    int64_t target = counted_target(p, tide_read_integer(&j->targets, row * j->targets.stride[0]));
    bool counted = target >= 0;
    tide_load_row(values, &j->logits, row);
    for (int64_t i = 0; p->softcap > 0 && i < p->classes; i++) values[i] = p->softcap * tanh(values[i] / p->softcap);
    if (j->grad.storage) {
      tide_load_row(statistics, &by_row, row);
    } else {
      if (counted) forward_row(j, values, target, statistics);
      tide_store_row(&by_row, row, statistics);
    }
    if (!j->out.storage) continue;
    double grad = j->grad.storage ? tide_read(&j->grad, row * j->grad.stride[0]) : 1;
    counted &= grad != 0; // a loss that was masked afterwards may be NaN
    for (int64_t i = 0; i < p->classes; i++) {
      double ratio = p->softcap > 0 ? values[i] / p->softcap : 0,
             wanted = (i == target) * (1 - p->smoothing) + p->spread;
      double probability = exp(values[i] - statistics[ROW_MAX] - statistics[ROW_LOG_SUM]);
      values[i] = counted ? grad * (1 - ratio * ratio) * (probability - wanted) : 0;
    }
    tide_store_row(&j->out, row, values);
  }
}

static void check_options(const cross_entropy_args *a) {
  if (!(a->label_smoothing >= 0 && a->label_smoothing <= 1))
    tide_fail("label_smoothing must be from 0 to 1, got %g", a->label_smoothing);
  if (a->softcap != 0 && !(a->softcap >= 1e-30 && a->softcap <= 1e30))
    tide_fail("softcap must be from 1e-30 to 1e30, or 0 for none, got %g", a->softcap);
}

static tide_fault_site fault_site(tide_device device) {
  return tide_fault_site_for(device, "targets holds %lld, out of range for %lld classes (ids count from 0)");
}

static void describe(job *j, const cross_entropy_args *a) {
  int64_t rows = j->logits.shape[0], classes = j->logits.shape[1];
  j->params = (cross_entropy_params){tide_strided_of(&j->logits),
                                     tide_strided_of(&j->out),
                                     tide_strided_of(&j->targets),
                                     tide_strided_of(&j->grad),
                                     tide_strided_of(&j->statistics),
                                     rows,
                                     classes,
                                     a->ignore,
                                     fault_site(j->logits.device),
                                     a->label_smoothing,
                                     a->label_smoothing / (double)classes,
                                     a->softcap,
                                     a->softcap > 0 ? 1 / a->softcap : 0};
}

static void run(job *j, const cross_entropy_args *a) {
  int64_t rows = j->logits.shape[0], classes = j->logits.shape[1];
  describe(j, a);
  if (j->logits.device == TIDE_CPU) {
    cross_entropy_cpu(j);
    return;
  }
  // To read a row twice, few may be in flight, so that they stay in the L2 cache.
  bool forward = !j->grad.storage, backward = j->out.storage;
  int64_t row_threads = classes <= 2048                          ? TIDE_WARP
                        : forward && backward && classes > 16384 ? 2 * TIDE_THREADS
                                                                 : TIDE_THREADS;
  int64_t threads = tide_max(row_threads, TIDE_THREADS);
  tide_kernel kernel = {"kernels/cross_entropy/cross_entropy.cu",
                        "cross_entropy",
                        {TIDE_TYPE("T", j->logits.dtype), TIDE_TYPE("REAL", j->statistics.dtype),
                         TIDE_TYPE("TARGET", j->targets.dtype), TIDE_INT("ROW_THREADS", row_threads),
                         TIDE_INT("THREADS", threads), TIDE_INT("FORWARD", forward), TIDE_INT("BACKWARD", backward),
                         TIDE_INT("SMOOTHED", a->label_smoothing > 0), TIDE_INT("CAPPED", a->softcap > 0)},
                        .blocks = tide_ceil_div(rows, threads / row_threads),
                        .threads = (int)threads,
                        .tuned = true};
  tide_launch(&kernel, &j->params);
}

static job start_job(const cross_entropy_args *a) {
  const tide_tensor *logits = a->logits;
  check_options(a);
  tide_check_floating(logits, "logits");
  tide_check_ids(a->targets, "targets");
  if (logits->rank == 0 || logits->shape[logits->rank - 1] == 0)
    tide_fail("logits must be [...,classes] with a class or more, got %s", TIDE_SHAPE_TEXT(logits));
  tide_check_sizes(a->targets, "targets", logits->rank - 1, logits->shape);
  return (job){.logits = tide_rows(logits), .targets = tide_reshape(a->targets, TIDE_SHAPE(tide_count(a->targets)))};
}

// value / max(the number of rows that count, 1): with every target ignored, the mean is 0 and not NaN.
static tide_tensor per_counted_row(const tide_tensor *value, const tide_tensor *statistics) {
  tide_tensor flags = tide_narrow(statistics, 0, ROW_COUNTED, 1),
              count = tide_empty(flags.device, flags.dtype, 0, NULL);
  flags = tide_around(&flags, 1);
  tide_sum_into(&count, &flags, false);
  tide_map(&map_maximum, (tide_operand[]){{&count, 0}, {NULL, 1}}, &count);
  return tide_map(&map_div, (tide_operand[]){{value, 0}, {&count, 0}}, &count);
}

static tide_tensor reduced_loss(const cross_entropy_args *a, const tide_tensor *statistics) {
  tide_tensor losses = tide_select(statistics, 0, ROW_LOSS);
  if (a->reduction == NONE) {
    losses = tide_clone(&losses, losses.dtype);
    return tide_reshape(&losses, a->targets->rank, a->targets->shape);
  }
  // In f64, as the sum may not fit where the mean does.
  tide_tensor total = tide_empty(losses.device, a->reduction == MEAN ? TIDE_F64 : losses.dtype, 0, NULL);
  losses = tide_around(&losses, 0);
  tide_sum_into(&total, &losses, false);
  return a->reduction == MEAN ? per_counted_row(&total, statistics) : total;
}

// Gives the loss, and the statistics for backward.
static void cross_entropy_forward(const cross_entropy_args *a, tide_tensor *results) {
  job j = start_job(a);
  tide_dtype real = tide_accumulator(j.logits.dtype);
  results[1] = j.statistics = tide_empty(j.logits.device, real, TIDE_SHAPE(ROW_STATISTICS, j.logits.shape[0]));
  run(&j, a);
  results[0] = reduced_loss(a, &j.statistics);
}

#define OPTIONS                                                                                                        \
  TIDE_OPTION(ignore, .fallback = -100), TIDE_OPTION(reduction, .choices = reductions), TIDE_OPTION(label_smoothing),  \
      TIDE_OPTION(softcap)
TIDE_OP(cross_entropy_forward, cross_entropy_args, TIDE_ARG(logits), TIDE_ARG(targets), OPTIONS, TIDE_OPTION(overwrite))

// Gives a job the forward pass's statistics, and the gradient of each row's loss.
static void start_backward(job *j, const cross_entropy_args *a, tide_dtype dtype) {
  int64_t rows = tide_count(a->targets);
  tide_check_dtype(a->statistics, "statistics", tide_accumulator(dtype));
  tide_check_sizes(a->statistics, "statistics", TIDE_SHAPE(ROW_STATISTICS, rows));
  tide_check_same_dtype(a->grad, "grad", a->statistics, "the loss");
  tide_check_sizes(a->grad, "grad", a->reduction == NONE ? a->targets->rank : 0, a->targets->shape);
  j->statistics = tide_contiguous(a->statistics);
  j->grad = a->reduction == MEAN ? per_counted_row(a->grad, &j->statistics) : *a->grad;
  tide_try_expand(&j->grad, a->targets->rank, a->targets->shape, &j->grad);
  j->grad = tide_reshape(&j->grad, 1, &rows);
}

// Gives the logits' gradient, in `into` if that is given: a tensor like the logits, or the logits themselves.
static void cross_entropy_backward(const cross_entropy_args *a, tide_tensor *results) {
  job j = start_job(a);
  start_backward(&j, a, j.logits.dtype);
  if (a->into) {
    tide_check_same_dtype(a->into, "into", a->logits, "logits");
    tide_check_sizes(a->into, "into", a->logits->rank, a->logits->shape);
  }
  j.out = a->into ? tide_rows(a->into) : tide_empty_like(&j.logits, j.logits.dtype);
  run(&j, a);
  results[0] = tide_reshape(&j.out, a->logits->rank, a->logits->shape);
}
TIDE_OP(cross_entropy_backward, cross_entropy_args, TIDE_ARG(grad), TIDE_ARG(logits), TIDE_ARG(targets),
        TIDE_ARG(statistics), OPTIONS, TIDE_OPTION(into))

// For a plan that fuses cross-entropy with what makes its logits: the targets as i32, with -1 for rows that do not
// count.
static void cross_entropy_forward_ids(const cross_entropy_args *a, tide_tensor *results) {
  tide_check_ids(a->targets, "targets");
  tide_tensor targets = tide_contiguous(a->targets);
  results[0] = tide_empty_like(&targets, TIDE_I32);
  target_params p = {{.targets = {targets.data},
                      .rows = tide_count(&targets),
                      .classes = a->classes,
                      .ignore = a->ignore,
                      .fault = fault_site(targets.device)},
                     (int32_t *)results[0].data};
  if (targets.device == TIDE_CUDA)
    tide_launch(&(tide_kernel){"kernels/cross_entropy/targets.cu",
                               "check_targets",
                               {TIDE_TYPE("TARGET", targets.dtype)},
                               .blocks = tide_ceil_div(p.loss.rows, TARGET_THREADS),
                               .threads = TARGET_THREADS},
                &p);
  else
    for (int64_t i = 0; i < p.loss.rows; i++)
      p.ids[i] = (int32_t)counted_target(&p.loss, tide_read_integer(&targets, i));
}
TIDE_OP(cross_entropy_forward_ids, cross_entropy_args, TIDE_ARG(targets), TIDE_ARG(classes),
        TIDE_OPTIONAL(ignore, .fallback = -100))

static int64_t rows_per_chunk(const cross_entropy_args *a, int64_t rows) {
  if (a->chunk < 0) tide_fail("chunk must be at least 1, or 0 to have it chosen, got %" PRId64, a->chunk);
  if (a->chunk > 0) return tide_min(a->chunk, rows);
  int64_t most = tide_max(1, CHUNK_BYTES / tide_dtype_size(a->x->dtype) / a->weight->shape[0]);
  int64_t even = tide_ceil_div(rows, tide_max(1, tide_ceil_div(rows, most)));
  return tide_min(rows, even < CHUNK_ROWS_UNIT ? even : tide_ceil_div(even, CHUNK_ROWS_UNIT) * CHUNK_ROWS_UNIT);
}

// The loss of the logits x weight^T, which exist only a chunk of rows at a time, so the gradients that are wanted are
// made at once. Gives the loss; the factor from the summed loss to it; and the summed loss's gradients, unrounded.
// With no reduction the statistics take the factor's place, for a second call that has them and each row's `grad`.
static void linear_cross_entropy_forward(const cross_entropy_args *a, tide_tensor *results) {
  check_options(a);
  tide_check_linear(a->x, a->weight, NULL);
  tide_check_ids(a->targets, "targets");
  tide_check_sizes(a->targets, "targets", a->x->rank - 1, a->x->shape);
  int64_t rows = tide_count(a->targets), classes = a->weight->shape[0], width = a->weight->shape[1];
  if (classes == 0) tide_fail("weight must have a row or more, got %s", TIDE_SHAPE_TEXT(a->weight));
  bool differentiated = a->wants_x_grad || a->wants_weight_grad;
  tide_device device = a->x->device;
  tide_dtype real = tide_accumulator(a->x->dtype);
  int64_t chunk = rows_per_chunk(a, rows);
  tide_tensor x = tide_reshape(a->x, TIDE_SHAPE(1, rows, width)), targets = tide_reshape(a->targets, 1, &rows);
  tide_tensor weight = tide_reshape(a->weight, TIDE_SHAPE(1, classes, width)), x_grad = {0}, weight_grad = {0};
  job all = {.statistics = tide_empty(device, real, TIDE_SHAPE(ROW_STATISTICS, rows))};
  if (!a->grad != !a->statistics) tide_fail("grad and statistics must be given together");
  if (a->grad) start_backward(&all, a, x.dtype);
  // The logits of the padding are 0, and stay so as their own gradient.
  int64_t padded = rows < CHUNK_ROWS_UNIT ? classes : tide_padded_side(&weight, classes);
  weight = tide_zero_padded(&weight, padded, width);
  tide_tensor buffer = tide_empty(device, x.dtype, TIDE_SHAPE(1, chunk, padded));
  if (a->wants_x_grad) x_grad = tide_empty_like(&x, real), results[2] = tide_reshape(&x_grad, a->x->rank, a->x->shape);
  if (a->wants_weight_grad) {
    weight_grad = rows ? tide_empty_like(&weight, real) : tide_zeros(device, real, 3, weight.shape);
    results[3] = tide_select(&weight_grad, 0, 0), results[3].shape[0] = classes;
  }
  bool is_plain = differentiated && a->reduction != NONE && !a->grad && a->label_smoothing == 0;
  tide_odds odds = is_plain ? tide_start_odds(&x, &weight, chunk, a->curve, a->numbers) : (tide_odds){0};
  if (a->curve && !odds.scales.storage) tide_fail("a curve needs a gradient, and many dense logits of bf16 on Hopper");
  if (a->curve) results[4] = odds.scales;
  for (int64_t first = 0; first < rows; first += chunk) {
    int64_t count = tide_min(chunk, rows - first);
    tide_tensor inputs = tide_narrow(&x, 1, first, count), logits = tide_narrow(&buffer, 1, 0, count);
    job j = {tide_select(&logits, 0, 0), tide_narrow(&targets, 0, first, count),
             tide_narrow(&all.statistics, 1, first, count)};
    if (a->grad) j.grad = tide_narrow(&all.grad, 0, first, count);
    j.logits.shape[1] = classes;
    if (differentiated) j.out = j.logits;
    if (odds.scales.storage) {
      describe(&j, a);
      tide_find_odds(&odds, first, &inputs, &weight, &logits, targets.dtype, &j.params);
      inputs = tide_narrow(&odds.scaled_x, 1, 0, count);
    } else {
      tide_multiply(inputs, tide_transpose(&weight, 1, 2), NULL, &logits, false);
      run(&j, a);
    }
    if (a->wants_weight_grad) tide_multiply(tide_transpose(&logits, 1, 2), inputs, NULL, &weight_grad, first > 0);
    if (!a->wants_x_grad) continue;
    tide_tensor part = tide_narrow(&x_grad, 1, first, count);
    tide_multiply(logits, weight, NULL, &part, false);
    if (!odds.scales.storage || a->curve) continue;
    tide_tensor scales = tide_narrow(&odds.scales, 0, first, count);
    tide_map(&map_mul, (tide_operand[]){{&part, 0}, {&scales, 0}}, &part);
  }
  results[0] = reduced_loss(a, &all.statistics);
  results[1] = a->reduction == NONE ? all.statistics : tide_empty(device, real, 0, NULL);
  if (a->reduction == NONE) return;
  tide_fill(&results[1], 1);
  if (a->reduction == MEAN) results[1] = per_counted_row(&results[1], &all.statistics);
}
TIDE_OP(linear_cross_entropy_forward, cross_entropy_args, TIDE_ARG(x), TIDE_ARG(weight), TIDE_ARG(targets),
        TIDE_OPTIONAL(wants_x_grad), TIDE_OPTIONAL(wants_weight_grad), TIDE_OPTIONAL(grad), TIDE_OPTIONAL(statistics),
        OPTIONS, TIDE_OPTION(chunk))

// For a plan: the same loss of a `curve` of the logits, as odds.cu describes. Each row of x's gradient has yet to be
// multiplied by that of a fifth result, [rows,1].
static void linear_cross_entropy_fused(const cross_entropy_args *a, tide_tensor *results) {
  linear_cross_entropy_forward(a, results);
}
TIDE_OP(linear_cross_entropy_fused, cross_entropy_args, TIDE_ARG(curve), TIDE_ARG(numbers), TIDE_ARG(x),
        TIDE_ARG(weight), TIDE_ARG(targets), TIDE_OPTIONAL(wants_x_grad), TIDE_OPTIONAL(wants_weight_grad), OPTIONS)
