#include "kernels/optimizer/optimizer.h"

typedef double real;
#include "kernels/optimizer/rules.h"

enum { RUN = 512 };

static void load(double *to, const void *base, tide_dtype dtype, int64_t first, int64_t count) {
  if (base)
    tide_load(to, (const char *)base + first * tide_dtype_size(dtype), dtype, 1, count);
  else
    memset(to, 0, (size_t)count * sizeof *to);
}

static void store(void *base, tide_dtype dtype, int64_t first, const double *from, int64_t count) {
  if (base) tide_store((char *)base + first * tide_dtype_size(dtype), dtype, 1, from, count);
}

static void update_run(int rule, tide_dtype dtype, const factors *f, const sweep_tensor *t, int64_t at, int64_t count) {
  tide_dtype wide = tide_accumulator(dtype);
  double grad[RUN], weight[RUN], master[RUN], first[RUN], second[RUN];
  load(grad, t->grad, wide, at, count);
  load(weight, t->parameter, dtype, at, count);
  load(master, t->master, wide, at, count);
  load(first, t->first, wide, at, count);
  load(second, t->second, wide, at, count);
  for (int64_t i = 0; i < count; i++) {
    bool current = t->master && tide_round_to(dtype, master[i]) == weight[i];
    weight[i] = tide_round_to(wide, updated(rule, f, current ? master[i] : weight[i], grad[i], &first[i], &second[i]));
  }
  store(t->parameter, dtype, at, weight, count);
  store(t->master, wide, at, weight, count);
  store(t->first, wide, at, first, count);
  store(t->second, wide, at, second, count);
}

static void sweep_chunk(int rule, tide_dtype dtype, const sweep_params *p, int tensor, int64_t chunk) {
  const sweep_tensor *t = &p->tensors[tensor];
  double grad[RUN], squares = 0;
  for (int64_t at = chunk * SWEEP_CHUNK; at < tide_min(t->count, (chunk + 1) * SWEEP_CHUNK); at += RUN) {
    int64_t count = tide_min(RUN, t->count - at);
    if (rule == RULE_ZERO) {
      memset((char *)t->grad + at * tide_dtype_size(dtype), 0, (size_t)(count * tide_dtype_size(dtype)));
    } else if (rule == RULE_SQUARES) {
      load(grad, t->grad, dtype, at, count);
      for (int64_t i = 0; i < count; i++) squares += grad[i] * grad[i];
    } else if (p->verdict[VERDICT_SKIP] == 0) {
      factors f = factors_for(p, rule, tensor);
      update_run(rule, dtype, &f, t, at, count);
    }
  }
  if (rule == RULE_SQUARES) p->scratch[t->first_chunk + chunk] = squares;
}

void tide_sweep_cpu(int rule, tide_dtype dtype, const sweep_params *p) {
  for (int tensor = 0; tensor < p->count; tensor++) {
    if (rule == RULE_ADAMW) advance_step(p, tensor);
    int64_t count = p->tensors[tensor].count;
#pragma omp parallel for if (count >= TIDE_PARALLEL_WORK)
    for (int64_t chunk = 0; chunk < tide_ceil_div(count, SWEEP_CHUNK); chunk++)
      sweep_chunk(rule, dtype, p, tensor, chunk);
  }
}
