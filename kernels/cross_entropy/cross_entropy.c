// Cross-entropy of logits against class ids. The logits are read once each way, and never widened in memory.
#include "kernels/cross_entropy/params.h"
#include "kernels/elementwise/elementwise.h"

enum { MEAN, SUM, NONE };
static const char *const reductions[] = {"mean", "sum", "none", NULL};

typedef struct {
  const tide_tensor *logits, *targets, *grad, *statistics;
  tide_tensor *into;
  int64_t ignore;
  int reduction;
  bool overwrite;
} cross_entropy_args;

typedef struct {
  tide_tensor logits, targets, statistics, grad, out; // the last two only in backward
  cross_entropy_params params;
} job;

static void forward_row(const job *j, const double *logits, int64_t target, double *statistics) {
  double most = -INFINITY, sum = 0;
  for (int64_t i = 0; i < j->params.classes; i++) most = fmax(most, logits[i]);
  for (int64_t i = 0; i < j->params.classes; i++) sum += exp(logits[i] - most);
  statistics[ROW_LOSS] = most - logits[target] + log(sum);
  statistics[ROW_COUNTED] = 1;
  statistics[ROW_MOST] = most;
  statistics[ROW_LOG_SUM] = log(sum);
}

static void cross_entropy_cpu(const job *j) {
  const cross_entropy_params *p = &j->params;
  tide_tensor by_row = tide_transpose(&j->statistics, 0, 1);
  double *buffers = tide_thread_buffers(p->classes);
#pragma omp parallel for if (p->rows * p->classes >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < p->rows; row++) {
    double *values = tide_my_buffer(buffers, p->classes), statistics[ROW_STATISTICS] = {0};
    int64_t target = tide_read_integer(&j->targets, row * j->targets.stride[0]);
    bool counted = target != p->ignore && target >= 0 && target < p->classes;
    if (!counted && target != p->ignore) tide_report(p->fault, target, p->classes);
    tide_load_row(values, &j->logits, row);
    if (!j->out.storage) {
      if (counted) forward_row(j, values, target, statistics);
      tide_store_row(&by_row, row, statistics);
      continue;
    }
    tide_load_row(statistics, &by_row, row);
    double grad = tide_read(&j->grad, row * j->grad.stride[0]);
    for (int64_t i = 0; i < p->classes; i++)
      values[i] =
          counted ? grad * (exp(values[i] - statistics[ROW_MOST] - statistics[ROW_LOG_SUM]) - (i == target)) : 0;
    tide_store_row(&j->out, row, values);
  }
}

static void run(job *j, int64_t ignore) {
  int64_t rows = j->logits.shape[0], classes = j->logits.shape[1];
  j->params = (cross_entropy_params){
      tide_strided_of(&j->logits),
      tide_strided_of(&j->out),
      tide_strided_of(&j->targets),
      tide_strided_of(&j->grad),
      j->statistics.data,
      rows,
      classes,
      ignore,
      tide_fault_site_for(j->logits.device, "targets holds %lld, out of range for %lld classes (ids count from 0)")};
  if (j->logits.device == TIDE_CPU) {
    cross_entropy_cpu(j);
    return;
  }
  int64_t team = classes <= 2048 ? TIDE_WARP : TIDE_THREADS;
  tide_kernel kernel = {"kernels/cross_entropy/cross_entropy.cu",
                        j->out.storage ? "cross_entropy_backward" : "cross_entropy_forward",
                        {TIDE_TYPE("T", j->logits.dtype), TIDE_TYPE("REAL", j->statistics.dtype),
                         TIDE_TYPE("TARGET", j->targets.dtype), TIDE_INT("TEAM", team)},
                        .blocks = tide_ceil_div(rows, TIDE_THREADS / team),
                        .threads = TIDE_THREADS,
                        .tuned = true};
  tide_launch(&kernel, &j->params);
}

static job start_job(const cross_entropy_args *a) {
  const tide_tensor *logits = a->logits;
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
  return tide_map(&map_div, (tide_operand[]){{value, 0}, {&count, 0}}, NULL);
}

// Gives the loss, and the statistics for backward.
static void cross_entropy_forward(const cross_entropy_args *a, tide_tensor *results) {
  job j = start_job(a);
  tide_dtype real = tide_accumulator(j.logits.dtype);
  results[1] = j.statistics = tide_empty(j.logits.device, real, TIDE_SHAPE(ROW_STATISTICS, j.logits.shape[0]));
  run(&j, a->ignore);
  tide_tensor losses = tide_select(&j.statistics, 0, ROW_LOSS);
  if (a->reduction == NONE) {
    losses = tide_clone(&losses, real);
    results[0] = tide_reshape(&losses, a->targets->rank, a->targets->shape);
    return;
  }
  tide_tensor total = tide_empty(j.logits.device, real, 0, NULL);
  losses = tide_around(&losses, 0);
  tide_sum_into(&total, &losses, false);
  results[0] = a->reduction == MEAN ? per_counted_row(&total, &j.statistics) : total;
}

#define OPTIONS TIDE_OPTION(ignore, .fallback = -100), TIDE_OPTION(reduction, .choices = reductions)
TIDE_OP(cross_entropy_forward, cross_entropy_args, TIDE_ARG(logits), TIDE_ARG(targets), OPTIONS, TIDE_OPTION(overwrite))

// Gives the logits' gradient, in `into` if that is given: a tensor like the logits, or the logits themselves.
static void cross_entropy_backward(const cross_entropy_args *a, tide_tensor *results) {
  job j = start_job(a);
  int64_t rows = j.logits.shape[0];
  tide_check_dtype(a->statistics, "statistics", tide_accumulator(j.logits.dtype));
  tide_check_sizes(a->statistics, "statistics", TIDE_SHAPE(ROW_STATISTICS, rows));
  tide_check_same_dtype(a->grad, "grad", a->statistics, "the loss");
  tide_check_sizes(a->grad, "grad", a->reduction == NONE ? a->targets->rank : 0, a->targets->shape);
  j.statistics = tide_contiguous(a->statistics);
  j.grad = a->reduction == MEAN ? per_counted_row(a->grad, &j.statistics) : *a->grad;
  tide_try_expand(&j.grad, a->targets->rank, a->targets->shape, &j.grad);
  j.grad = tide_reshape(&j.grad, 1, &rows);
  if (a->into) {
    tide_check_same_dtype(a->into, "into", a->logits, "logits");
    tide_check_sizes(a->into, "into", a->logits->rank, a->logits->shape);
  }
  j.out = a->into ? tide_rows(a->into) : tide_empty_like(&j.logits, j.logits.dtype);
  run(&j, a->ignore);
  results[0] = tide_reshape(&j.out, a->logits->rank, a->logits->shape);
}
TIDE_OP(cross_entropy_backward, cross_entropy_args, TIDE_ARG(grad), TIDE_ARG(logits), TIDE_ARG(targets),
        TIDE_ARG(statistics), OPTIONS, TIDE_OPTION(into))
