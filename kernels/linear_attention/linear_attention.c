// Causal linear attention: its passes as scans.
//
// With `normalize`, v gets a column of ones, and the kernels give the unrounded sums, [...,Dv+1]. The caller divides.
// One token, or a decay for each key channel, goes to the delta rule's kernels, without their correction.
#include "kernels/linear_attention/linear_attention.h"

#include "kernels/delta_rule/delta_rule.h"

static bool decays_by_channel(const recurrence_args *a) { return a->decay && a->decay->rank == a->v->rank; }

// The forward scan, but for its output.
static linear_scan scan_of(const recurrence *in) {
  return (linear_scan){
      in->sequences,           in->q,           in->k, in->v, in->decay, .initial = in->initial, .final = in->final,
      .read_scale = in->scale, .write_scale = 1};
}

static tide_tensor run_scan(linear_scan *scan, int64_t heads, tide_dtype dtype) {
  const tide_tensor *q = &scan->q;
  scan->out = tide_empty(q->device, dtype, TIDE_SHAPE(q->shape[0], q->shape[1], heads, scan->v.shape[3]));
  bool empty = scan->sequences.count == 0 || q->shape[3] == 0 || scan->v.shape[3] == 0;
  tide_zero_padding(&scan->sequences, &scan->out);
  if (empty)
    tide_fill(&scan->out, 0);
  else
    (q->device == TIDE_CUDA ? linear_scan_gpu : linear_scan_cpu)(scan);
  return scan->out;
}

static void linear_attention_forward(const recurrence_args *a, tide_tensor *results) {
  if (decays_by_channel(a)) {
    delta_forward(a, false, results);
    return;
  }
  recurrence in = recurrence_of(a);
  linear_scan scan = scan_of(&in);
  tide_dtype dtype = a->normalize ? tide_accumulator(a->q->dtype) : a->q->dtype;
  tide_tensor out = run_scan(&scan, in.v.shape[2], dtype);
  results[0] = recurrence_result(a, &out, dtype), results[1] = a->return_state ? in.final : (tide_tensor){0};
}

static void linear_attention_update(const recurrence_args *a, tide_tensor *results) {
  delta_forward(a, false, results);
}

// With G the state's gradient, a reversed scan of scale q^T grad: dq = scale grad S^T, dk = v G^T and dv = k G.
// The results are dq, dk, dv, and those of the decay and the state.
static void linear_attention_backward(const recurrence_args *a, tide_tensor *results) {
  if (decays_by_channel(a)) {
    delta_backward(a, false, results);
    return;
  }
  const recurrence in = recurrence_of(a);
  const linear_scan forward = scan_of(&in);
  tide_tensor grad = recurrence_out_grad(a, &in);
  int64_t heads = forward.v.shape[2], groups = forward.q.shape[2];
  tide_dtype dtype = a->q->dtype, real = grad.device == TIDE_CPU ? TIDE_F64 : TIDE_F32;
  bool for_decay = a->decay && a->wants_decay_grad;

  linear_scan for_q = forward, for_v = forward;
  for_q.q = grad, for_q.k = forward.v, for_q.v = forward.k, for_q.initial = tide_transpose(&forward.initial, 2, 3);
  for_v.q = forward.k, for_v.k = forward.q, for_v.v = grad;
  for_v.initial = recurrence_final_grad(a, &in);
  for_v.reverse = true, for_v.read_scale = 1, for_v.write_scale = a->scale;
  linear_scan for_k = for_v;
  for_k.q = forward.v, for_k.k = grad, for_k.v = forward.q, for_k.initial = tide_transpose(&for_v.initial, 2, 3);
  if (a->state) results[4] = for_v.final = tide_empty(grad.device, a->state->dtype, 4, a->state->shape);
  if (for_decay) {
    const int64_t *shape = forward.decay.shape;
    tide_tensor by_head = tide_empty(grad.device, real, TIDE_SHAPE(shape[0], heads, shape[1]));
    for_q.partner = forward.q, for_k.partner = forward.k, for_q.terms = for_k.terms = tide_transpose(&by_head, 1, 2);
    for_k.decay_grad = tide_zeros(grad.device, real, 3, shape);
  }

  tide_dtype key_dtype = groups != heads && grad.device == TIDE_CPU ? real : grad.dtype;
  tide_tensor dq = run_scan(&for_q, heads, key_dtype);
  results[0] = recurrence_key_result(a, &dq), for_k.checkpoints = for_q.checkpoints;
  tide_tensor dk = run_scan(&for_k, heads, key_dtype);
  results[1] = recurrence_key_result(a, &dk);
  tide_tensor dv = run_scan(&for_v, heads, grad.dtype);
  dv = tide_narrow(&dv, 3, 0, dv.shape[3] - a->normalize);
  results[2] = recurrence_result(a, &dv, dtype);
  if (for_decay) results[3] = recurrence_result(a, &for_k.decay_grad, a->decay->dtype);
}

#define INPUTS TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v)
#define STEP_OPTIONS                                                                                                   \
  TIDE_OPTION(scale, .fallback = 1), TIDE_OPTION(decay), TIDE_OPTION(normalize), TIDE_OPTION(eps), TIDE_OPTION(lengths)
#define OPTIONS STEP_OPTIONS, TIDE_OPTION(offsets), TIDE_OPTION(state), TIDE_OPTION(return_state)
TIDE_OP(linear_attention_forward, recurrence_args, INPUTS, OPTIONS)
TIDE_OP(linear_attention_backward, recurrence_args, TIDE_ARG(grad), INPUTS, TIDE_OPTIONAL(state_grad),
        TIDE_OPTIONAL(wants_decay_grad), OPTIONS)
TIDE_OP(linear_attention_update, recurrence_args, INPUTS, TIDE_PARAMETER("state", changed_state), STEP_OPTIONS)
