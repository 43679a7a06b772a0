// Optimiser steps over many tensors at once. All that changes between steps lives on the device, so a step replays.
#include "kernels/optimizer/optimizer.h"
#include "kernels/reduce/reduce.h"

#include <float.h>

typedef struct {
  tide_tensors grads, parameters, masters, firsts, seconds, steps;
  tide_tensor *verdict;
  const tide_tensor *lr;
  double clip, beta1, beta2, eps, weight_decay, gain;
  bool nesterov;
} sweep_args;

static void launch(const char *entry, int rule, tide_dtype dtype, int64_t blocks, const void *params) {
  tide_kernel kernel = {"kernels/optimizer/optimizer.cu",
                        entry,
                        {TIDE_INT("RULE", rule), TIDE_TYPE("T", dtype), TIDE_TYPE("REAL", tide_accumulator(dtype))},
                        .blocks = blocks,
                        .threads = SWEEP_THREADS,
                        .tuned = true};
  tide_launch(&kernel, params);
}

static void *data_at(tide_tensors list, int64_t i) { return list.count ? list.at[i]->data : NULL; }

// Sweeps the tensors in batches of one dtype. For RULE_SQUARES, `scratch` has room for all their chunks.
static void sweep(int rule, const sweep_args *a, double *scratch) {
  tide_tensors leading = rule >= RULE_SGD ? a->parameters : a->grads;
  double eps = a->eps > 0 ? a->eps : FLT_MIN; // or a weight whose gradients have all been 0 would become 0 / 0
  sweep_params p = {.settings = {a->beta1, a->beta2, eps, a->weight_decay, a->gain, a->nesterov}, .scratch = scratch};
  if (rule >= RULE_SGD) p.verdict = (double *)a->verdict->data, p.lr = (double *)a->lr->data;
  for (tide_dtype dtype = 0; tide_dtype_names[dtype]; dtype++) {
    for (int64_t i = 0, chunks = 0; i < leading.count; i++) {
      if (leading.at[i]->dtype == dtype) {
        int64_t count = tide_count(leading.at[i]);
        p.tensors[p.count++] = (sweep_tensor){data_at(a->grads, i),
                                              data_at(a->parameters, i),
                                              tide_is_half(dtype) ? data_at(a->masters, i) : NULL,
                                              data_at(a->firsts, i),
                                              data_at(a->seconds, i),
                                              data_at(a->steps, i),
                                              count,
                                              chunks};
        chunks += tide_ceil_div(count, SWEEP_CHUNK);
      }
      if (p.count == 0 || (p.count < SWEEP_TENSORS && i + 1 < leading.count)) continue;
      if (leading.at[i]->device == TIDE_CPU) {
        tide_sweep_cpu(rule, dtype, &p);
      } else {
        if (rule == RULE_ADAMW) launch("advance_steps", rule, dtype, 1, &p);
        launch("sweep", rule, dtype, chunks, &p);
      }
      if (rule == RULE_SQUARES) p.scratch += chunks;
      p.count = 0, chunks = 0;
    }
  }
}

static void check_leading(tide_tensors list, const char *name) {
  for (int64_t i = 0; i < list.count; i++) {
    tide_check_floating(list.at[i], name);
    tide_check_dense(list.at[i], name);
  }
}

// One dense tensor for each parameter, of its shape and its accumulator's dtype.
static void check_companions(tide_tensors list, const char *name, tide_tensors parameters) {
  if (list.count != parameters.count) tide_fail("there must be %s for each parameter", name);
  for (int64_t i = 0; i < list.count; i++) {
    const tide_tensor *like = parameters.at[i];
    tide_check_buffer(list.at[i], name, tide_accumulator(like->dtype), like->rank, like->shape);
  }
}

static void zero_grad(const sweep_args *a, tide_tensor *results) {
  (void)results;
  check_leading(a->grads, "a gradient");
  sweep(RULE_ZERO, a, NULL);
}
TIDE_OP(zero_grad, sweep_args, TIDE_ARG(grads, .written = true))

// Fills the verdict: the gradients' norm, the scale that clips it, and whether to skip the step, which is so when the
// norm is not finite or a kernel has reported a fault. A clip of 0 is none.
static void judge_gradients(const sweep_args *a, tide_tensor *results) {
  (void)results;
  check_leading(a->grads, "a gradient");
  tide_check_buffer(a->verdict, "verdict", TIDE_F64, TIDE_SHAPE(VERDICT_ENTRIES));
  tide_device device = a->verdict->device;
  int64_t chunks = 0;
  for (int64_t i = 0; i < a->grads.count; i++) chunks += tide_ceil_div(tide_count(a->grads.at[i]), SWEEP_CHUNK);
  tide_tensor squares = tide_empty(device, TIDE_F64, TIDE_SHAPE(1, chunks, 1)),
              total = tide_empty(device, TIDE_F64, 0, NULL);
  sweep(RULE_SQUARES, a, (double *)squares.data);
  tide_sum_into(&total, &squares, false);
  verdict_params p = {(double *)total.data, a->clip, (double *)a->verdict->data,
                      tide_fault_site_for(device, "").record};
  if (device == TIDE_CUDA)
    launch("judge", RULE_SQUARES, TIDE_F32, 1, &p);
  else
    give_verdict(&p);
}
TIDE_OP(judge_gradients, sweep_args, TIDE_ARG(grads), TIDE_ARG(verdict), TIDE_OPTION(clip))

static void check_step(const sweep_args *a) {
  check_leading(a->parameters, "a parameter");
  check_companions(a->grads, "a gradient", a->parameters);
  check_companions(a->masters, "a master weight", a->parameters);
  tide_check_buffer(a->verdict, "verdict", TIDE_F64, TIDE_SHAPE(VERDICT_ENTRIES));
  tide_check_buffer(a->lr, "lr", TIDE_F64, 0, NULL);
}

// A parameter of full precision is its own master.
#define STEP_PARAMETERS                                                                                                \
  TIDE_ARG(parameters, .written = true), TIDE_ARG(grads), TIDE_ARG(masters, .written = true), TIDE_ARG(verdict),       \
      TIDE_ARG(lr), TIDE_OPTION(weight_decay)

static void sgd(const sweep_args *a, tide_tensor *results) {
  (void)results;
  check_step(a);
  if (a->beta1 != 0 || a->firsts.count) check_companions(a->firsts, "a velocity", a->parameters);
  sweep(RULE_SGD, a, NULL);
}
TIDE_OP(sgd, sweep_args, STEP_PARAMETERS,
        TIDE_PARAMETER("velocity", firsts, .optional = true, .named = true, .written = true),
        TIDE_PARAMETER("momentum", beta1, .optional = true, .named = true), TIDE_OPTION(nesterov))

static void adamw(const sweep_args *a, tide_tensor *results) {
  (void)results;
  check_step(a);
  check_companions(a->firsts, "a first moment", a->parameters);
  check_companions(a->seconds, "a second moment", a->parameters);
  if (a->steps.count != a->parameters.count) tide_fail("there must be a step count for each parameter");
  for (int64_t i = 0; i < a->steps.count; i++) tide_check_buffer(a->steps.at[i], "a step count", TIDE_F64, 0, NULL);
  sweep(RULE_ADAMW, a, (double *)tide_empty(a->lr->device, TIDE_F64, TIDE_SHAPE(SWEEP_TENSORS, 2)).data);
}
TIDE_OP(adamw, sweep_args, STEP_PARAMETERS, TIDE_OPTION(firsts, .written = true), TIDE_OPTION(seconds, .written = true),
        TIDE_OPTION(steps, .written = true), TIDE_OPTION(beta1, .fallback = 0.9), TIDE_OPTION(beta2, .fallback = 0.999),
        TIDE_OPTION(eps, .fallback = 1e-8))

// Adds the clipped gradients to the velocities, and writes the directions that momentum gives. A skipped step leaves
// both as they are.
static void muon_momentum(const sweep_args *a, tide_tensor *results) {
  (void)results;
  sweep_args own_masters = *a;
  own_masters.masters = a->parameters;
  check_step(&own_masters);
  check_companions(a->firsts, "a velocity", a->parameters);
  sweep(RULE_MOMENTUM, &own_masters, NULL);
}
TIDE_OP(muon_momentum, sweep_args, TIDE_PARAMETER("directions", parameters, .written = true), TIDE_ARG(grads),
        TIDE_PARAMETER("velocity", firsts, .written = true), TIDE_ARG(verdict), TIDE_ARG(lr),
        TIDE_PARAMETER("momentum", beta1, .optional = true, .named = true), TIDE_OPTION(nesterov))

// Decays the parameters, and moves them by lr * gain against the directions given as `grads`, which are not clipped.
static void muon_descend(const sweep_args *a, tide_tensor *results) {
  (void)results;
  check_step(a);
  sweep(RULE_DESCEND, a, NULL);
}
TIDE_OP(muon_descend, sweep_args, STEP_PARAMETERS, TIDE_OPTION(gain, .fallback = 1))
