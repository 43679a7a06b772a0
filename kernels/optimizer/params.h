#pragma once
#include "kernels/common/shared.h"

// What one launch does to every element of its tensors. Muon has two passes: RULE_MOMENTUM writes a direction
// in place of a parameter, and RULE_DESCEND takes that direction, once it is orthogonal, in place of a gradient.
enum { RULE_ZERO, RULE_SQUARES, RULE_SGD, RULE_ADAMW, RULE_MOMENTUM, RULE_DESCEND };
// Entries of the f64 verdict on a step's gradients.
enum { VERDICT_NORM, VERDICT_SCALE, VERDICT_SKIP, VERDICT_SKIPPED_STEPS, VERDICT_ENTRIES };
enum { SWEEP_TENSORS = 56, SWEEP_THREADS = 256, SWEEP_CHUNK = 4096 }; // that many tensors fit a kernel's arguments

typedef struct {
  void *grad, *parameter, *master, *first, *second; // all dense; the last two are the moments
  double *step;
  int64_t count, first_chunk;
} sweep_tensor;

typedef struct {
  double beta1, beta2, eps, weight_decay, gain; // momentum is beta1
  int nesterov;
} sweep_settings;

typedef struct {
  sweep_tensor tensors[SWEEP_TENSORS];
  int count;
  sweep_settings settings;
  const double *verdict, *lr;
  double *scratch; // each chunk's sum of squares, or each tensor's two bias corrections
} sweep_params;

typedef struct {
  const double *squares; // of all the gradients
  double clip, *verdict;
  const tide_fault *fault;
} verdict_params;

TIDE_INLINE void give_verdict(const verdict_params *p) {
  double norm = sqrt(*p->squares);
  bool skip = !(norm < INFINITY) || *(const volatile int *)&p->fault->raised;
  p->verdict[VERDICT_NORM] = norm;
  p->verdict[VERDICT_SCALE] = p->clip > 0 ? fmin(1.0, p->clip / (norm + 1e-6)) : 1;
  p->verdict[VERDICT_SKIP] = skip;
  p->verdict[VERDICT_SKIPPED_STEPS] += skip;
}

TIDE_INLINE void advance_step(const sweep_params *p, int64_t tensor) {
  if (p->verdict[VERDICT_SKIP] != 0) return;
  double step = ++*p->tensors[tensor].step;
  p->scratch[2 * tensor] = 1 / (1 - pow(p->settings.beta1, step));
  p->scratch[2 * tensor + 1] = 1 / sqrt(1 - pow(p->settings.beta2, step));
}
