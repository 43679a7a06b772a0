#include <float.h>

#include "kernels/add_norm/add_norm.h"
#include "kernels/add_norm/params.h"

enum { MAX_BLOCKS = 32 }; // fixed, so that the weight's gradient does not depend on the number of threads

static const double *column_values(const tide_tensor *values, int64_t columns, double otherwise) {
  double *row = tide_scratch((size_t)columns * sizeof *row);
  for (int64_t i = 0; i < columns; i++) row[i] = otherwise;
  if (values->storage) tide_load_row(row, values, 0);
  return row;
}

static void add_row(double *values, double *spare, const tide_tensor *x, int64_t row) {
  if (!x->storage) return;
  tide_load_row(spare, x, row);
  for (int64_t i = 0; i < x->shape[1]; i++) values[i] += spare[i];
}

typedef struct {
  const double *weight, *bias, *weight2, *bias2, *scale;
} column_terms;

static column_terms terms_of(const add_norm_job *job) {
  int64_t columns = job->columns;
  return (column_terms){column_values(&job->weight, columns, 1), column_values(&job->bias, columns, 0),
                        column_values(&job->weight2, columns, 1), column_values(&job->bias2, columns, 0),
                        column_values(&job->column_scale, columns, 1)};
}

static int64_t mapped(const tide_tensor *map, int64_t row) { return map->storage ? tide_read_integer(map, row) : row; }

static double scale_of_row(const add_norm_job *job, int64_t x_row) {
  return job->row_scales.storage ? tide_read(&job->row_scales, x_row) : job->row_scale;
}

static void make_sum(const add_norm_job *job, const column_terms *terms, int64_t row, double *sum, double *spare) {
  int64_t columns = job->columns, x_row = mapped(&job->input_rows, row);
  if (x_row >= 0) {
    double row_scale = scale_of_row(job, x_row);
    tide_load_row(sum, &job->x, x_row);
    for (int64_t i = 0; i < columns; i++) sum[i] *= row_scale * terms->scale[i];
    tide_drop(sum, columns, job->dropout, x_row * columns);
  } else {
    memset(sum, 0, (size_t)columns * sizeof *sum);
  }
  if (job->x2.storage) {
    tide_load_row(spare, &job->x2, row);
    tide_drop(spare, columns, job->dropout, (job->rows + row) * columns);
    for (int64_t i = 0; i < columns; i++) sum[i] += spare[i];
  }
  add_row(sum, spare, &job->residual, row);
  tide_store(spare, job->sum_dtype, 1, sum, columns); // the norm is of the sum as it is returned
  tide_load(sum, spare, job->sum_dtype, 1, columns);
}

// Finds the mean, and 1 over the standard deviation, of the row scaled by a power of two so that no sum leaves the
// range.
static void measure(const add_norm_job *job, const double *row, double *statistics) {
  double count = (double)job->columns, mean = 0, squares = 0, largest = DBL_MIN;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < job->columns; i++) largest = fabs(row[i]) > largest ? fabs(row[i]) : largest;
  double factor = ldexp(1, -ilogb(largest));
  for (int pass = 0; job->centred && pass < 2; pass++) { // the second finds the rounding error of the first
    double offset = 0;
#pragma omp simd reduction(+ : offset)
    for (int64_t i = 0; i < job->columns; i++) offset += row[i] * factor - mean;
    mean += offset / count;
  }
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < job->columns; i++) squares += (row[i] * factor - mean) * (row[i] * factor - mean);
  statistics[0] = mean / factor, statistics[1] = 1 / hypot(sqrt(squares / count) / factor, sqrt(job->eps));
}

// By halves, as the difference itself may overflow.
static double normalised(double x, const double *statistics) {
  return (x / 2 - statistics[0] / 2) * (2 * statistics[1]);
}

void tide_add_norm_forward_cpu(const add_norm_job *job) {
  int64_t columns = job->columns;
  column_terms terms = terms_of(job);
  double *buffers = tide_thread_buffers(2 * columns);
#pragma omp parallel for if (job->rows * columns >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < job->rows; row++) {
    double *sum = tide_my_buffer(buffers, 2 * columns), *y = sum + columns, statistics[2];
    make_sum(job, &terms, row, sum, y);
    if (job->sum.storage) tide_store_row(&job->sum, row, sum);

    measure(job, sum, statistics);
    tide_store_row(&job->statistics, row, statistics);

    int64_t y_row = mapped(&job->output_rows, row);
    if (y_row < 0) continue;
    for (int64_t i = 0; i < columns; i++) y[i] = normalised(sum[i], statistics) * terms.weight[i] + terms.bias[i];
    tide_store_row(&job->y, y_row, y);
    if (!job->y2.storage) continue;
    for (int64_t i = 0; i < columns; i++) y[i] = normalised(sum[i], statistics) * terms.weight2[i] + terms.bias2[i];
    tide_store_row(&job->y2, y_row, y);
  }
}

// What one block of rows works in. `total` is the gradient of a row of the sum.
typedef struct {
  double *total, *normed, *spare;
  double *sums[BIAS2_GRAD + 1];
} workspace;

// Takes one output's gradient, which is in `spare`, back through its weight and bias.
static void through_weight(const workspace *w, int64_t columns, const double *weight, int weight_grad, int bias_grad) {
  for (int64_t i = 0; i < columns; i++) {
    w->sums[weight_grad][i] += w->spare[i] * w->normed[i];
    w->sums[bias_grad][i] += w->spare[i];
    w->total[i] += w->spare[i] * weight[i];
  }
}

static void through_norm(const add_norm_job *job, const column_terms *terms, const workspace *w, int64_t row) {
  int64_t columns = job->columns, y_row = mapped(&job->output_rows, row);
  double *total = w->total, *normed = w->normed, statistics[2], mean_grad = 0, mean_product = 0;
  memset(total, 0, (size_t)columns * sizeof *total);
  if (y_row < 0) return;
  tide_load_row(normed, &job->sum, row);
  tide_load_row(statistics, &job->statistics, row);
  for (int64_t i = 0; i < columns; i++) normed[i] = normalised(normed[i], statistics);
  tide_load_row(w->spare, &job->y, y_row);
  through_weight(w, columns, terms->weight, WEIGHT_GRAD, BIAS_GRAD);
  if (job->y2.storage) {
    tide_load_row(w->spare, &job->y2, y_row);
    through_weight(w, columns, terms->weight2, WEIGHT2_GRAD, BIAS2_GRAD);
  }
  for (int64_t i = 0; i < columns; i++) mean_grad += total[i], mean_product += total[i] * normed[i];
  mean_grad = job->centred ? mean_grad / (double)columns : 0;
  mean_product /= (double)columns;
  for (int64_t i = 0; i < columns; i++) total[i] = (total[i] - mean_grad - normed[i] * mean_product) * statistics[1];
}

static void through_sum(const add_norm_job *job, const column_terms *terms, const workspace *w, int64_t row) {
  int64_t columns = job->columns, x_row = mapped(&job->input_rows, row);
  double *total = w->total, *spare = w->spare;
  add_row(total, spare, &job->grad_sum, row);
  if (job->residual.storage) tide_store_row(&job->residual, row, total);
  if (job->x2.storage) {
    memcpy(spare, total, (size_t)columns * sizeof *spare);
    tide_drop(spare, columns, job->dropout, (job->rows + row) * columns);
    tide_store_row(&job->x2, row, spare);
  }
  if (x_row < 0) return;
  double row_scale = scale_of_row(job, x_row);
  tide_drop(total, columns, job->dropout, x_row * columns);
  if (job->column_scale.storage) {
    tide_load_row(spare, &job->saved_x, x_row);
    for (int64_t i = 0; i < columns; i++) w->sums[COLUMN_SCALE_GRAD][i] += total[i] * row_scale * spare[i];
  }
  for (int64_t i = 0; i < columns; i++) total[i] *= row_scale * terms->scale[i];
  tide_store_row(&job->x, x_row, total);
}

void tide_add_norm_backward_cpu(add_norm_job *job) {
  int64_t columns = job->columns, blocks = tide_min(job->rows, MAX_BLOCKS), grads = add_norm_column_grads(job);
  job->partials = tide_zeros(TIDE_CPU, TIDE_F64, TIDE_SHAPE(grads, blocks, columns));
  column_terms terms = terms_of(job);
  double *buffers = tide_thread_buffers(3 * columns), *partials = (double *)job->partials.data;
#pragma omp parallel for if (job->rows * columns >= TIDE_PARALLEL_WORK)
  for (int64_t block = 0; block < blocks; block++) {
    double *buffer = tide_my_buffer(buffers, 3 * columns);
    workspace w = {buffer, buffer + columns, buffer + 2 * columns};
    for (int64_t grad = 0; grad < grads; grad++) w.sums[grad] = partials + (grad * blocks + block) * columns;
    for (int64_t row = block; row < job->rows; row += blocks) {
      through_norm(job, &terms, &w, row);
      through_sum(job, &terms, &w, row);
    }
  }
}
