// Elementwise functions on the CPU: chunks of the innermost axis are converted, computed and converted back.
#include "kernels/elementwise/elementwise.h"

enum { OUT = MAP_INPUTS };

typedef union {
  double reals[MAP_INPUTS + 1][MAP_CHUNK];
  int64_t integers[MAP_INPUTS + 1][MAP_CHUNK];
} chunks;

static char *element_of(const map_plan *plan, const map_operand *x, int64_t row, int64_t start) {
  int64_t offset = start * x->stride[0];
  for (int axis = 1; axis < plan->axes; row /= plan->size[axis++]) offset += row % plan->size[axis] * x->stride[axis];
  return x->data + offset * tide_dtype_size(x->dtype);
}

static void map_chunk(const map_plan *plan, const map_function *function, bool integers, int64_t row, int64_t start) {
  const map_operand *in = plan->operand, *out = &plan->operand[plan->inputs];
  int64_t count = tide_min(MAP_CHUNK, plan->size[0] - start), first = row * plan->size[0] + start;
  char *to = element_of(plan, out, row, start);
  if (function == &map_copy && in->data && in->dtype == out->dtype && in->stride[0] == 1 && out->stride[0] == 1) {
    memmove(to, element_of(plan, in, row, start), (size_t)(count * tide_dtype_size(in->dtype)));
    return;
  }
  chunks c;
  for (int k = 0; k < plan->inputs; k++) {
    const void *from = in[k].data ? element_of(plan, &in[k], row, start) : (const void *)&plan->number[k];
    if (integers)
      tide_load_integers(c.integers[k], from, in[k].data ? in[k].dtype : TIDE_I64, in[k].stride[0], count);
    else
      tide_load(c.reals[k], from, in[k].data ? in[k].dtype : TIDE_F64, in[k].stride[0], count);
  }
  if (integers) {
    function->on_integers(c.integers[OUT], c.integers, count, first);
    tide_store_integers(to, out->dtype, out->stride[0], c.integers[OUT], count);
  } else {
    function->on_reals(c.reals[OUT], c.reals, count, first);
    tide_store(to, out->dtype, out->stride[0], c.reals[OUT], count);
  }
}

void tide_map_cpu(const map_plan *plan, const map_function *function, tide_dtype compute) {
  int64_t count = plan->count, length = plan->size[0], pieces = tide_ceil_div(length, MAP_CHUNK);
  if (count == length && pieces == 1) { // even an OpenMP region of one thread would double a tiny op's cost
    map_chunk(plan, function, compute == TIDE_I64, 0, 0);
    return;
  }
#pragma omp parallel for if (count >= TIDE_PARALLEL_WORK)
  for (int64_t piece = 0; piece < count / length * pieces; piece++)
    map_chunk(plan, function, compute == TIDE_I64, piece / pieces, piece % pieces * MAP_CHUNK);
}
