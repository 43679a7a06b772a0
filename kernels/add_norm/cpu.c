#include "kernels/add_norm/add_norm.h"

enum { MAX_SHARES = 32 }; // fixed, so that the weight's gradient does not depend on the number of threads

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

void tide_add_norm_forward_cpu(const add_norm_job *job) {
  int64_t columns = job->y.shape[1];
  const double *weight = column_values(&job->weight, columns, 1), *bias = column_values(&job->bias, columns, 0);
  double *buffers = tide_thread_buffers(2 * columns);
#pragma omp parallel for if (tide_count(&job->y) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < job->y.shape[0]; row++) {
    double *sum = tide_my_buffer(buffers, 2 * columns), *spare = sum + columns, mean = 0, variance = 0;
    tide_load_row(sum, &job->x, row);
    tide_drop(sum, columns, job->dropout, row * columns);
    add_row(sum, spare, &job->residual, row);
    tide_store(spare, job->sum_dtype, 1, sum, columns); // the norm is of the sum as it is returned
    tide_load(sum, spare, job->sum_dtype, 1, columns);
    if (job->sum.storage) tide_store_row(&job->sum, row, sum);

    for (int64_t i = 0; job->centred && i < columns; i++) mean += sum[i];
    mean /= (double)columns;
    for (int64_t i = 0; i < columns; i++) variance += (sum[i] - mean) * (sum[i] - mean);
    double scale = 1 / sqrt(variance / (double)columns + job->eps);
    for (int64_t i = 0; i < columns; i++) sum[i] = (sum[i] - mean) * scale * weight[i] + bias[i];
    tide_store_row(&job->y, row, sum);
    tide_store_row(&job->statistics, row, (double[]){mean, scale});
  }
}

static void backward_row(const add_norm_job *job, int64_t row, const double *weight, double *buffer,
                         double *weight_grad, double *bias_grad) {
  int64_t columns = job->y.shape[1];
  double *grad = buffer, *normed = buffer + columns, statistics[2], mean_grad = 0, mean_product = 0;
  tide_load_row(grad, &job->y, row);
  tide_load_row(normed, &job->sum, row);
  tide_load_row(statistics, &job->statistics, row);
  for (int64_t i = 0; i < columns; i++) {
    normed[i] = (normed[i] - statistics[0]) * statistics[1];
    weight_grad[i] += grad[i] * normed[i];
    bias_grad[i] += grad[i];
    grad[i] *= weight[i];
    mean_grad += grad[i];
    mean_product += grad[i] * normed[i];
  }
  mean_grad = job->centred ? mean_grad / (double)columns : 0;
  mean_product /= (double)columns;
  for (int64_t i = 0; i < columns; i++) grad[i] = (grad[i] - mean_grad - normed[i] * mean_product) * statistics[1];
  add_row(grad, normed, &job->grad_sum, row);
  if (job->residual.storage) tide_store_row(&job->residual, row, grad);
  tide_drop(grad, columns, job->dropout, row * columns);
  tide_store_row(&job->x, row, grad);
}

void tide_add_norm_backward_cpu(add_norm_job *job) {
  int64_t rows = job->y.shape[0], columns = job->y.shape[1], shares = tide_min(rows, MAX_SHARES);
  job->partials = tide_zeros(TIDE_CPU, TIDE_F64, TIDE_SHAPE(2, shares, columns));
  const double *weight = column_values(&job->weight, columns, 1);
  double *buffers = tide_thread_buffers(2 * columns), *partials = (double *)job->partials.data;
#pragma omp parallel for if (tide_count(&job->y) >= TIDE_PARALLEL_WORK)
  for (int64_t share = 0; share < shares; share++)
    for (int64_t row = share; row < rows; row += shares)
      backward_row(job, row, weight, tide_my_buffer(buffers, 2 * columns), partials + share * columns,
                   partials + (shares + share) * columns);
}
