// Elementwise functions on the CPU: chunks of the innermost axis are converted, computed and converted back.
#include "kernels/elementwise/elementwise.h"

typedef union {
  double reals[MAP_OPERANDS][MAP_CHUNK];
  int64_t integers[MAP_OPERANDS][MAP_CHUNK];
} chunks;

static void map_chunk(const map_plan *plan, char *const data[MAP_OPERANDS], int64_t count, int64_t first) {
  const map_params *p = &plan->params;
  const int64_t *stride = p->axis[0].stride;
  const tide_dtype *dtype = plan->dtype;
  if (plan->function == &map_copy && data[0] && dtype[0] == dtype[MAP_OUTPUT] && stride[0] == 1 &&
      stride[MAP_OUTPUT] == 1) {
    memmove(data[MAP_OUTPUT], data[0], (size_t)(count * tide_dtype_size(dtype[0])));
    return;
  }
  chunks c;
  bool integers = plan->compute == TIDE_I64;
  for (int k = 0; k < plan->function->inputs; k++) {
    const void *from = data[k] ? data[k] : (const void *)&p->number[k];
    if (integers)
      tide_load_integers(c.integers[k], from, data[k] ? dtype[k] : TIDE_I64, stride[k], count);
    else
      tide_load(c.reals[k], from, data[k] ? dtype[k] : TIDE_F64, stride[k], count);
  }
  if (integers) {
    plan->function->on_integers(c.integers[MAP_OUTPUT], c.integers, count, first);
    tide_store_integers(data[MAP_OUTPUT], dtype[MAP_OUTPUT], stride[MAP_OUTPUT], c.integers[MAP_OUTPUT], count);
  } else {
    plan->function->on_reals(c.reals[MAP_OUTPUT], c.reals, count, first);
    tide_store(data[MAP_OUTPUT], dtype[MAP_OUTPUT], stride[MAP_OUTPUT], c.reals[MAP_OUTPUT], count);
  }
}

static void map_piece(const map_plan *plan, int64_t row, int64_t start) {
  const map_params *p = &plan->params;
  char *data[MAP_OPERANDS] = {0};
  for (int k = 0; k < MAP_OPERANDS; k++) {
    int64_t offset = start * p->axis[0].stride[k], rest = row;
    for (int axis = 1; axis < plan->axes; rest /= p->axis[axis++].size)
      offset += rest % p->axis[axis].size * p->axis[axis].stride[k];
    if (p->data[k]) data[k] = (char *)p->data[k] + offset * tide_dtype_size(plan->dtype[k]);
  }
  map_chunk(plan, data, tide_min(MAP_CHUNK, p->axis[0].size - start), row * p->axis[0].size + start);
}

void tide_map_cpu(const map_plan *plan) {
  int64_t count = plan->params.count, length = plan->params.axis[0].size, pieces = tide_ceil_div(length, MAP_CHUNK);
  if (count == length && pieces == 1) { // even an OpenMP region of one thread would double a tiny op's cost
    map_piece(plan, 0, 0);
    return;
  }
#pragma omp parallel for if (count >= TIDE_PARALLEL_WORK)
  for (int64_t piece = 0; piece < count / length * pieces; piece++)
    map_piece(plan, piece / pieces, piece % pieces * MAP_CHUNK);
}
