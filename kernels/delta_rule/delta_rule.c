// The delta rule's ops.
#include "kernels/delta_rule/delta_rule.h"

static delta_job job_of(const recurrence_args *a, bool corrects) {
  delta_job job = {recurrence_of(a), .corrects = corrects, .keeps = a->keeps};
  job.out_dtype = a->normalize ? tide_accumulator(a->q->dtype) : a->q->dtype;
  if (a->kept) job.kept = *a->kept;
  return job;
}

static bool is_idle(const recurrence *in) {
  bool stateless = !in->final.storage && !in->initial.storage && !in->sequences.offsets && !in->sequences.lengths;
  return in->sequences.count == 0 || in->q.shape[3] == 0 || in->v.shape[3] == 0 ||
         (stateless && in->sequences.rows == 0); // such a batch may have any number of sequences
}

static tide_tensor zeros_like(const tide_tensor *x) {
  return x->storage ? tide_zeros(x->device, x->dtype, x->rank, x->shape) : *x;
}

void delta_forward(const recurrence_args *a, bool corrects, tide_tensor *results) {
  delta_job job = job_of(a, corrects);
  if (is_idle(&job.in)) {
    job.out = recurrence_new_rows(&job.in, job.in.v.shape[2], job.in.v.shape[3], job.out_dtype);
    tide_fill(&job.out, 0);
  } else {
    (a->q->device == TIDE_CUDA ? delta_forward_gpu : delta_forward_cpu)(&job);
  }
  results[0] = recurrence_result(a, &job.out, job.out_dtype), results[2] = job.kept;
  if (a->return_state) results[1] = job.in.final;
}

void delta_backward(const recurrence_args *a, bool corrects, tide_tensor *results) {
  const delta_job job = job_of(a, corrects);
  const recurrence *in = &job.in;
  delta_grads grads = {.out = recurrence_out_grad(a, in), .final = recurrence_final_grad(a, in)};
  if (a->state) grads.initial = tide_empty(a->state->device, a->state->dtype, 4, a->state->shape);
  if (is_idle(in)) {
    grads.q = zeros_like(&in->q), grads.k = zeros_like(&in->k), grads.v = zeros_like(&in->v);
    grads.beta = zeros_like(&in->beta), grads.decay = zeros_like(&in->decay);
  } else {
    (a->q->device == TIDE_CUDA ? delta_backward_gpu : delta_backward_cpu)(&job, &grads);
  }
  tide_tensor dv = tide_narrow(&grads.v, 3, 0, in->v.shape[3] - a->normalize);
  results[0] = recurrence_key_result(a, &grads.q), results[1] = recurrence_key_result(a, &grads.k);
  results[2] = recurrence_result(a, &dv, a->v->dtype), results[3] = recurrence_result(a, &grads.decay, in->decay.dtype);
  results[4] = grads.initial, results[5] = recurrence_result(a, &grads.beta, in->beta.dtype);
}

static void delta_rule_forward(const recurrence_args *a, tide_tensor *results) { delta_forward(a, true, results); }
static void delta_rule_update(const recurrence_args *a, tide_tensor *results) { delta_forward(a, true, results); }
static void delta_rule_backward(const recurrence_args *a, tide_tensor *results) { delta_backward(a, true, results); }

#define INPUTS TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v)
#define STEP_OPTIONS                                                                                                   \
  TIDE_OPTION(scale, .fallback = 1), TIDE_OPTION(beta), TIDE_OPTION(decay), TIDE_OPTION(unit), TIDE_OPTION(lengths)
#define OPTIONS STEP_OPTIONS, TIDE_OPTION(offsets), TIDE_OPTION(state), TIDE_OPTION(return_state)
TIDE_OP(delta_rule_forward, recurrence_args, INPUTS, TIDE_OPTIONAL(keeps), OPTIONS)
TIDE_OP(delta_rule_backward, recurrence_args, TIDE_ARG(grad), INPUTS, TIDE_OPTIONAL(state_grad), TIDE_OPTIONAL(kept),
        OPTIONS)
TIDE_OP(delta_rule_update, recurrence_args, INPUTS, TIDE_PARAMETER("state", changed_state), STEP_OPTIONS)
