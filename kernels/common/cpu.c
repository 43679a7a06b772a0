// Access to elements for CPU kernels, which compute in double.
#include "kernels/common/host.h"

void tide_load_row(double *to, const tide_tensor *x, int64_t row) {
  tide_load(to, tide_element(x, row * x->stride[0]), x->dtype, x->stride[1], x->shape[1]);
}

void tide_store_row(const tide_tensor *x, int64_t row, const double *from) {
  tide_store(tide_element(x, row * x->stride[0]), x->dtype, x->stride[1], from, x->shape[1]);
}

double *tide_thread_buffers(int64_t count) {
  return (double *)tide_empty(TIDE_CPU, TIDE_F64, TIDE_SHAPE(omp_get_max_threads(), count)).data;
}

double tide_read(const tide_tensor *x, int64_t offset) {
  double value = 0;
  tide_load(&value, tide_element(x, offset), x->dtype, 1, 1);
  return value;
}

int64_t tide_read_integer(const tide_tensor *x, int64_t offset) {
  int64_t value = 0;
  tide_load_integers(&value, tide_element(x, offset), x->dtype, 1, 1);
  return value;
}

void tide_write(const tide_tensor *x, int64_t offset, double value) {
  tide_store(tide_element(x, offset), x->dtype, 1, &value, 1);
}

void tide_drop(double *values, int64_t count, tide_dropout dropout, int64_t first) {
  tide_bits bits = {0};
  for (int64_t i = 0; dropout.key && i < count; i++) {
    int member = (int)((first + i) % TIDE_DROPOUT_GROUP);
    if (i == 0 || member == 0) bits = tide_dropout_bits(*dropout.key, (first + i) / TIDE_DROPOUT_GROUP);
    values[i] = tide_kept(bits, member, dropout.threshold) ? values[i] * dropout.scale : 0;
  }
}
