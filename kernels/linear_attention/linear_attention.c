// Causal linear attention: its checks, and its passes as scans.
//
// With `normalize`, v gets a column of ones, and the kernels give the unrounded sums, [...,Dv+1]. The caller divides.
#include "kernels/linear_attention/linear_attention.h"
#include "kernels/reduce/reduce.h"

enum { MAX_ROWS = 1 << 30 };

typedef struct {
  const tide_tensor *q, *k, *v, *decay, *offsets, *lengths, *state, *grad, *state_grad;
  tide_tensor *changed_state;
  double scale, eps;
  bool normalize, return_state, wants_decay_grad;
} linear_args;

typedef enum { BATCHED, PACKED, ONE_TOKEN } layout;

// A view with the batch or the length that the layout leaves out.
static tide_tensor with_all_axes(const tide_tensor *x, layout kind) {
  return kind == BATCHED ? *x : tide_with_axis(x, kind == PACKED ? 0 : 1);
}

static tide_tensor as_result(const tide_tensor *x, layout kind, tide_dtype dtype) {
  tide_tensor view = kind == BATCHED ? *x : tide_select(x, kind == PACKED ? 0 : 1, 0);
  return view.dtype == dtype ? tide_contiguous(&view) : tide_clone(&view, dtype);
}

static void check_inputs(const linear_args *a, layout kind) {
  static const char *const leading[] = {"B,L", "total", "B"};
  const tide_tensor *q = a->q, *v = a->v;
  int rank = kind == BATCHED ? 4 : 3, head_axis = rank - 2;
  tide_check_floating(q, "q");
  tide_check_same_dtype(q, "q", a->k, "k");
  tide_check_same_dtype(q, "q", v, "v");
  if (q->device == TIDE_CUDA && q->dtype == TIDE_F64) tide_fail("the GPU takes f32, f16 or bf16, got f64");
  if (q->rank != rank)
    tide_fail("q must be [%s,G,D]%s, got %s", leading[kind], kind == BATCHED ? ", or [total,G,D] with offsets" : "",
              TIDE_SHAPE_TEXT(q));
  tide_check_sizes(a->k, "k", rank, q->shape);
  if (v->rank != rank || memcmp(v->shape, q->shape, (size_t)head_axis * sizeof(int64_t)) != 0)
    tide_fail("v must be [%s,H,Dv] for q %s, got %s", leading[kind], TIDE_SHAPE_TEXT(q), TIDE_SHAPE_TEXT(v));
  int64_t groups = q->shape[head_axis], heads = v->shape[head_axis];
  if (groups == 0 || heads == 0 || heads % groups != 0)
    tide_fail("the heads of q %s must divide those of v %s, and neither may be 0", TIDE_SHAPE_TEXT(q),
              TIDE_SHAPE_TEXT(v));
  if (kind != ONE_TOKEN && q->shape[head_axis - 1] > MAX_ROWS)
    tide_fail("q may have at most %d rows, got %s", MAX_ROWS, TIDE_SHAPE_TEXT(q));
  if (a->decay) tide_check_floating(a->decay, "decay"), tide_check_sizes(a->decay, "decay", rank - 1, v->shape);
  if (!isfinite(a->scale)) tide_fail("scale must be finite, got %g", a->scale);
  if (!(a->eps >= 0 && isfinite(a->eps))) tide_fail("eps must be finite and at least 0, got %g", a->eps);
}

static tide_tensor with_ones(const tide_tensor *v, tide_dtype dtype) {
  int64_t width = v->shape[3];
  tide_tensor wider = tide_empty(v->device, dtype, TIDE_SHAPE(v->shape[0], v->shape[1], v->shape[2], width + 1));
  tide_tensor values = tide_narrow(&wider, 3, 0, width), ones = tide_narrow(&wider, 3, width, 1);
  tide_copy(&values, v);
  tide_fill(&ones, 1);
  return wider;
}

static tide_tensor checked_state(const tide_tensor *state, const char *name, const linear_scan *scan) {
  int64_t shape[] = {scan->sequences.count, scan->v.shape[2], scan->q.shape[3], scan->v.shape[3]};
  tide_check_array(state, name, tide_accumulator(scan->q.dtype), 4, shape);
  return state ? *state : (tide_tensor){0};
}

// The forward scan, but for its outputs.
static linear_scan checked_scan(const linear_args *a, layout kind) {
  check_inputs(a, kind);
  // A long sum of keys, and a gradient divided by it, would leave the range of f16.
  tide_dtype dtype = a->normalize && a->q->dtype == TIDE_F16 ? TIDE_F32 : a->q->dtype;
  tide_tensor q = with_all_axes(a->q, kind), k = with_all_axes(a->k, kind), v = with_all_axes(a->v, kind);
  linear_scan scan = {tide_sequences_of(q.shape[0], q.shape[1], a->offsets, a->lengths), .read_scale = a->scale,
                      .write_scale = 1};
  scan.q = tide_cast(&q, dtype), scan.k = tide_cast(&k, dtype), scan.v = a->normalize ? with_ones(&v, dtype) : v;
  if (a->decay) scan.decay = with_all_axes(a->decay, kind);
  scan.initial = checked_state(kind == ONE_TOKEN ? a->changed_state : a->state, "state", &scan);
  return scan;
}

static tide_tensor new_states(const linear_scan *scan, int64_t count, int64_t heads, tide_dtype dtype) {
  return tide_empty(scan->q.device, dtype, TIDE_SHAPE(count, heads, scan->q.shape[3], scan->v.shape[3]));
}

static tide_tensor run_scan(linear_scan *scan, int64_t heads, tide_dtype dtype) {
  const tide_tensor *q = &scan->q;
  scan->out = tide_empty(q->device, dtype, TIDE_SHAPE(q->shape[0], q->shape[1], heads, scan->v.shape[3]));
  bool empty = scan->sequences.count == 0 || q->shape[3] == 0 || scan->v.shape[3] == 0;
  if (empty || scan->sequences.offsets || scan->sequences.lengths) tide_fill(&scan->out, 0);
  if (!empty) (q->device == TIDE_CUDA ? linear_scan_gpu : linear_scan_cpu)(scan);
  return scan->out;
}

static tide_tensor output_of(linear_scan *scan, const linear_args *a, layout kind) {
  tide_dtype dtype = a->normalize ? tide_accumulator(a->q->dtype) : a->q->dtype;
  tide_tensor out = run_scan(scan, scan->v.shape[2], dtype);
  return as_result(&out, kind, dtype);
}

static void linear_attention_forward(const linear_args *a, tide_tensor *results) {
  layout kind = a->offsets ? PACKED : BATCHED;
  linear_scan scan = checked_scan(a, kind);
  if (a->return_state)
    scan.final = new_states(&scan, scan.sequences.count, scan.v.shape[2], tide_accumulator(a->q->dtype));
  results[0] = output_of(&scan, a, kind), results[1] = scan.final;
}

static void linear_attention_update(const linear_args *a, tide_tensor *results) {
  linear_scan scan = checked_scan(a, ONE_TOKEN);
  tide_tensor *inputs[] = {&scan.q, &scan.k, &scan.v, &scan.decay};
  for (int i = 0; i < 4; i++)
    if (inputs[i]->storage && tide_may_overlap(inputs[i], &scan.initial))
      *inputs[i] = tide_clone(inputs[i], inputs[i]->dtype);
  scan.final = scan.initial;
  results[0] = output_of(&scan, a, ONE_TOKEN);
}

// Of [B,L,H,D], over the heads that share each of `groups`.
static tide_tensor group_sums(const tide_tensor *x, int64_t groups) {
  if (x->shape[2] == groups) return *x;
  tide_tensor sums = tide_empty(x->device, x->dtype, TIDE_SHAPE(x->shape[0], x->shape[1], groups, x->shape[3]));
  tide_tensor members =
      tide_reshape(x, TIDE_SHAPE(x->shape[0] * x->shape[1] * groups, x->shape[2] / groups, x->shape[3]));
  if (tide_count(&sums) > 0) tide_sum_into(&sums, &members, false);
  return sums;
}

// With G the state's gradient, a reversed scan of scale q^T grad: dq = scale grad S^T, dk = v G^T and dv = k G.
// The results are dq, dk, dv, and those of the decay and the state.
static void linear_attention_backward(const linear_args *a, tide_tensor *results) {
  layout kind = a->offsets ? PACKED : BATCHED;
  const linear_scan forward = checked_scan(a, kind);
  const tide_sequences *all = &forward.sequences;
  tide_check_floating(a->grad, "grad");
  tide_check_sizes(a->grad, "grad", a->v->rank, forward.v.shape + (kind == PACKED));
  tide_tensor given = with_all_axes(a->grad, kind), grad = tide_cast(&given, forward.q.dtype);
  int64_t heads = forward.v.shape[2], groups = forward.q.shape[2];
  tide_dtype dtype = a->q->dtype, real = grad.device == TIDE_CPU ? TIDE_F64 : TIDE_F32;
  bool for_decay = a->decay && a->wants_decay_grad;

  linear_scan for_q = forward, for_v = forward;
  for_q.q = grad, for_q.k = forward.v, for_q.v = forward.k, for_q.initial = tide_transpose(&forward.initial, 2, 3);
  for_v.q = forward.k, for_v.k = forward.q, for_v.v = grad;
  for_v.initial = checked_state(a->state_grad, "state_grad", &forward);
  for_v.reverse = true, for_v.read_scale = 1, for_v.write_scale = a->scale;
  linear_scan for_k = for_v;
  for_k.q = forward.v, for_k.k = grad, for_k.v = forward.q, for_k.initial = tide_transpose(&for_v.initial, 2, 3);
  if (a->state) results[4] = for_v.final = new_states(&forward, all->count, heads, a->state->dtype);
  if (for_decay) {
    int64_t pieces = tide_tile_count(all, LINEAR_PIECE);
    for_q.checkpoints = new_states(&for_q, pieces, heads, real);
    for_k.checkpoints = new_states(&for_k, pieces, heads, real);
  }

  linear_scan *for_shared[] = {&for_q, &for_k};
  for (int i = 0; i < 2; i++) {
    tide_tensor by_head = run_scan(for_shared[i], heads, for_decay || groups != heads ? real : grad.dtype);
    tide_tensor sums = group_sums(&by_head, groups);
    results[i] = as_result(&sums, kind, dtype);
  }
  tide_tensor dv = run_scan(&for_v, heads, grad.dtype);
  dv = tide_narrow(&dv, 3, 0, dv.shape[3] - a->normalize);
  results[2] = as_result(&dv, kind, dtype);
  if (!for_decay) return;
  tide_tensor by_token = tide_zeros(grad.device, real, 3, forward.decay.shape);
  if (tide_count(&for_q.checkpoints) > 0 && tide_count(&by_token) > 0 && all->count > 0)
    (grad.device == TIDE_CUDA ? linear_decay_grad_gpu : linear_decay_grad_cpu)(&forward, &for_q, &for_k, &by_token);
  results[3] = as_result(&by_token, kind, a->decay->dtype);
}

#define INPUTS TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v)
#define STEP_OPTIONS                                                                                                   \
  TIDE_OPTION(scale, .fallback = 1), TIDE_OPTION(decay), TIDE_OPTION(normalize), TIDE_OPTION(eps), TIDE_OPTION(lengths)
#define OPTIONS STEP_OPTIONS, TIDE_OPTION(offsets), TIDE_OPTION(state), TIDE_OPTION(return_state)
TIDE_OP(linear_attention_forward, linear_args, INPUTS, OPTIONS)
TIDE_OP(linear_attention_backward, linear_args, TIDE_ARG(grad), INPUTS, TIDE_OPTIONAL(state_grad),
        TIDE_OPTIONAL(wants_decay_grad), OPTIONS)
TIDE_OP(linear_attention_update, linear_args, INPUTS, TIDE_PARAMETER("state", changed_state), STEP_OPTIONS)
