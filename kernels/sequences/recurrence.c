#include "kernels/sequences/recurrence.h"

#include "kernels/reduce/reduce.h"

enum { MAX_ROWS = 1 << 30 };

typedef enum { BATCHED, PACKED, ONE_TOKEN } layout;

static layout layout_of(const recurrence_args *a) {
  if (a->changed_state) return ONE_TOKEN;
  return a->offsets ? PACKED : BATCHED;
}

// A view with the batch or the length that the layout leaves out.
static tide_tensor with_all_axes(const tide_tensor *x, layout kind) {
  if (!x) return (tide_tensor){0};
  return kind == BATCHED ? *x : tide_with_axis(x, kind == PACKED ? 0 : 1);
}

static void check_decay(const tide_tensor *decay, const tide_tensor *q, const tide_tensor *v) {
  int64_t shape[4];
  memcpy(shape, v->shape, (size_t)v->rank * sizeof *shape);
  shape[v->rank - 1] = q->shape[q->rank - 1];
  tide_check_floating(decay, "decay");
  tide_check_sizes(decay, "decay", decay->rank == v->rank ? v->rank : v->rank - 1, shape);
}

static void check_inputs(const recurrence_args *a, layout kind) {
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
  if (a->beta) tide_check_floating(a->beta, "beta"), tide_check_sizes(a->beta, "beta", rank - 1, v->shape);
  if (a->decay) check_decay(a->decay, q, v);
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

static tide_tensor checked_state(const tide_tensor *state, const char *name, const recurrence *job) {
  int64_t shape[] = {job->sequences.count, job->v.shape[2], job->q.shape[3], job->v.shape[3]};
  tide_check_array(state, name, tide_accumulator(job->q.dtype), 4, shape);
  return state ? *state : (tide_tensor){0};
}

static void update_in_place(recurrence *job) {
  tide_tensor *inputs[] = {&job->q, &job->k, &job->v, &job->beta, &job->decay, NULL};
  for (int i = 0; inputs[i]; i++)
    if (inputs[i]->storage && tide_may_overlap(inputs[i], &job->initial))
      *inputs[i] = tide_clone(inputs[i], inputs[i]->dtype);
  job->final = job->initial;
}

recurrence recurrence_of(const recurrence_args *a) {
  layout kind = layout_of(a);
  check_inputs(a, kind);
  // A long sum of keys, and a gradient divided by it, would leave the range of f16.
  tide_dtype dtype = a->normalize && a->q->dtype == TIDE_F16 ? TIDE_F32 : a->q->dtype;
  tide_tensor q = with_all_axes(a->q, kind), k = with_all_axes(a->k, kind), v = with_all_axes(a->v, kind);
  recurrence job = {tide_sequences_of(q.shape[0], q.shape[1], a->offsets, a->lengths), .scale = a->scale,
                    .unit = a->unit};
  job.q = tide_cast(&q, dtype), job.k = tide_cast(&k, dtype), job.v = a->normalize ? with_ones(&v, dtype) : v;
  job.beta = with_all_axes(a->beta, kind), job.decay = with_all_axes(a->decay, kind);
  job.initial = checked_state(kind == ONE_TOKEN ? a->changed_state : a->state, "state", &job);
  if (kind == ONE_TOKEN) update_in_place(&job);
  if (a->return_state && !a->grad)
    job.final = tide_empty(q.device, tide_accumulator(dtype),
                           TIDE_SHAPE(job.sequences.count, v.shape[2], q.shape[3], job.v.shape[3]));
  return job;
}

tide_tensor recurrence_out_grad(const recurrence_args *a, const recurrence *job) {
  tide_check_floating(a->grad, "grad");
  tide_check_sizes(a->grad, "grad", a->v->rank, job->v.shape + (layout_of(a) == PACKED));
  tide_tensor grad = with_all_axes(a->grad, layout_of(a));
  return tide_cast(&grad, job->q.dtype);
}

tide_tensor recurrence_final_grad(const recurrence_args *a, const recurrence *job) {
  return checked_state(a->state_grad, "state_grad", job);
}

tide_tensor recurrence_new_rows(const recurrence *job, int64_t heads, int64_t size, tide_dtype dtype) {
  tide_tensor rows = tide_empty(job->q.device, dtype, TIDE_SHAPE(job->q.shape[0], job->q.shape[1], heads, size));
  tide_zero_padding(&job->sequences, &rows);
  return rows;
}

tide_tensor recurrence_result(const recurrence_args *a, const tide_tensor *x, tide_dtype dtype) {
  if (!x->storage) return *x;
  layout kind = layout_of(a);
  tide_tensor view = kind == BATCHED ? *x : tide_select(x, kind == PACKED ? 0 : 1, 0);
  return view.dtype == dtype ? tide_contiguous(&view) : tide_clone(&view, dtype);
}

tide_tensor recurrence_key_result(const recurrence_args *a, const tide_tensor *x) {
  int64_t groups = a->q->shape[a->q->rank - 2];
  if (x->shape[2] == groups) return recurrence_result(a, x, a->q->dtype);
  tide_tensor sums = tide_empty(x->device, x->dtype, TIDE_SHAPE(x->shape[0], x->shape[1], groups, x->shape[3]));
  tide_tensor members =
      tide_reshape(x, TIDE_SHAPE(x->shape[0] * x->shape[1] * groups, x->shape[2] / groups, x->shape[3]));
  if (tide_count(&sums) > 0) tide_sum_into(&sums, &members, false);
  return recurrence_result(a, &sums, a->q->dtype);
}
