// Checks the arguments of attention, and lays out its inputs and results for the kernels.
#include "kernels/attention/attention.h"

#include <stdlib.h>

enum { BOTTOM_RIGHT, TOP_LEFT };
static const char *const alignments[] = {"bottom_right", "top_left", NULL};
enum { BEST_FAMILY, MMA_FAMILY };
static const char *const families[] = {"best", "mma", NULL};

typedef struct {
  const tide_tensor *q, *k, *v, *key, *bias, *mask, *alibi, *offsets, *q_offsets, *k_offsets, *q_lengths, *k_lengths;
  const tide_tensor *grad, *out, *statistics, *lse_grad, *sinks, *pages;
  tide_tensor *v_grad;
  double scale, softcap, dropout;
  tide_integers window;
  int64_t splits;
  int align, family;
  bool causal, deterministic, return_lse, return_mask, return_weights, wants_bias_grad;
  const void *generator;
  const char *score, *visible, *traced_bounds, *traced_numbers;
  tide_tensors traced_tensors;
  bool traced_derivative, traced_by_head, traced_gathers;
} attention_args;

static bool is_packed(const attention_args *a) { return a->offsets || a->q_offsets || a->k_offsets; }

static void check_head_size(const tide_tensor *x, const char *name, int most) {
  if (x->shape[x->rank - 1] < 1 || x->shape[x->rank - 1] > most)
    tide_fail("the head size of %s must be from 1 to %d, got shape %s", name, most, TIDE_SHAPE_TEXT(x));
}

static void check_heads(const attention_args *a) {
  const tide_tensor *q = a->q, *k = a->k, *v = a->v;
  tide_check_floating(q, "q");
  tide_check_same_dtype(q, "q", k, "k");
  tide_check_same_dtype(q, "q", v, "v");
  int rank = is_packed(a) ? 3 : 4, head = rank - 2;
  bool fits = q->rank == rank && k->rank == rank && v->rank == rank && q->shape[rank - 1] == k->shape[rank - 1] &&
              (rank == 3 || q->shape[0] == k->shape[0]);
  for (int axis = 0; fits && axis <= head; axis++) fits = k->shape[axis] == v->shape[axis];
  if (!fits)
    tide_fail("q %s, k %s and v %s must be %s", TIDE_SHAPE_TEXT(q), TIDE_SHAPE_TEXT(k), TIDE_SHAPE_TEXT(v),
              rank == 3 ? "[total q,H,D], [total k,Hkv,D] and [total k,Hkv,Dv], as offsets are given"
                        : "[B,Lq,H,D], [B,Lk,Hkv,D] and [B,Lk,Hkv,Dv]");
  if (k->shape[head] == 0 ? q->shape[head] != 0 : q->shape[head] % k->shape[head] != 0)
    tide_fail("the %" PRId64 " heads of q must be a multiple of the %" PRId64 " of k", q->shape[head], k->shape[head]);
  check_head_size(q, "q", ATTENTION_MAX_HEAD_SIZE);
  check_head_size(v, "v", ATTENTION_MAX_VALUE_SIZE);
  for (int axis = 0; axis <= head; axis++)
    if (tide_max(q->shape[axis], k->shape[axis]) > ATTENTION_MAX_ROWS)
      tide_fail("q %s and k %s may be at most 2^29 long in a dimension", TIDE_SHAPE_TEXT(q), TIDE_SHAPE_TEXT(k));
  if (q->device == TIDE_CUDA && q->dtype == TIDE_F64) tide_fail("q is f64, which runs only on cpu; use f32 on cuda");
}

static tide_tensor laid_out(const tide_tensor *x) {
  tide_tensor view = tide_with_batch(x);
  return tide_in_vectors(&view, x->device == TIDE_CUDA ? TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype) : 1);
}

// Undoes laid_out, for a result whose last size and rank are those of `like`.
static tide_tensor as_given(const tide_tensor *x, const tide_tensor *like) {
  tide_tensor view = tide_narrow(x, 3, 0, like->shape[like->rank - 1]);
  if (view.shape[3] != x->shape[3]) view = tide_clone(&view, view.dtype);
  return like->rank == 3 ? tide_select(&view, 0, 0) : view;
}

static void read_sequences(const attention_args *a, attention_job *job) {
  attention_params *p = &job->params;
  if (is_packed(a) && (a->offsets ? a->q_offsets || a->k_offsets : !a->q_offsets || !a->k_offsets))
    tide_fail("give either offsets, or both q_offsets and k_offsets");
  const tide_tensor *q_offsets = a->offsets ? a->offsets : a->q_offsets;
  p->queries = tide_named_sequences(job->q.shape[0], job->q.shape[1], q_offsets, a->offsets ? "offsets" : "q_offsets",
                                    a->q_lengths, "q_lengths");
  if (a->k_offsets) tide_check_sizes(a->k_offsets, "k_offsets", 1, q_offsets->shape);
  p->keys = tide_named_sequences(job->k.shape[0], job->k.shape[1], a->offsets ? a->offsets : a->k_offsets, "k_offsets",
                                 a->k_lengths, "k_lengths");
  p->queries.bad_lengths.format = "q_lengths holds %lld, for %lld rows";
  p->keys.bad_lengths.format = "k_lengths holds %lld, for %lld rows";
}

static tide_tensor over_scores(const tide_tensor *x, const char *name, const attention_job *job) {
  int64_t shape[] = {job->q.shape[0], job->q.shape[2], job->q.shape[1], job->k.shape[1]};
  tide_tensor view = {0};
  int packed = job->params.queries.offsets != NULL;
  if (x && !tide_try_expand(x, 4, shape, &view))
    tide_fail("%s %s must broadcast to the scores' %s", name, TIDE_SHAPE_TEXT(x),
              tide_sizes_text(4 - packed, shape + packed).chars);
  return view;
}

static int window_side(int64_t keys) {
  return keys < 0 || keys > ATTENTION_UNBOUNDED ? ATTENTION_UNBOUNDED : (int)keys;
}

static void read_score_options(const attention_args *a, attention_job *job) {
  attention_params *p = &job->params;
  p->scale = a->scale == -INFINITY ? 1 / sqrt((double)a->q->shape[a->q->rank - 1]) : a->scale;
  if (!isfinite((float)p->scale)) tide_fail("scale must be finite, got %g", p->scale);
  if (!(a->softcap >= 0 && isfinite((float)a->softcap)))
    tide_fail("softcap must be finite and at least 0, got %g", a->softcap);
  p->softcap = a->softcap;
  p->scale_f32 = (float)p->scale, p->scale_log2 = (float)(p->scale * M_LOG2E);
  p->over_scale_log2 = 1 / p->scale_log2;
  p->dropout = tide_dropout_of(a->dropout, a->key);

  tide_integers window = tide_window_of(a->window);
  p->left = window_side(window.at[0]), p->right = a->causal ? 0 : window_side(window.at[1]);
  p->top_left = a->align == TOP_LEFT;

  if (a->bias) tide_check_floating(a->bias, "bias");
  if (a->mask) tide_check_dtype(a->mask, "mask", TIDE_BOOL);
  job->bias = over_scores(a->bias, "bias", job);
  job->mask = over_scores(a->mask, "mask", job);
  if (!a->alibi) return;
  tide_check_floating(a->alibi, "alibi");
  tide_tensor slopes = tide_cast(a->alibi, tide_accumulator(job->q.dtype));
  if (!tide_try_expand(&slopes, TIDE_SHAPE(p->queries.count, p->heads), &job->alibi))
    tide_fail("alibi must be [H] or [B,H], here [%d] or [%d,%d], got %s", p->heads, (int)p->queries.count, p->heads,
              TIDE_SHAPE_TEXT(a->alibi));
}

static void read_sinks(const tide_tensor *sinks, attention_job *job) {
  tide_check_floating(sinks, "sinks");
  tide_check_sizes(sinks, "sinks", 1, &job->q.shape[2]);
  tide_tensor widened = tide_cast(sinks, tide_accumulator(job->q.dtype));
  job->sinks = tide_contiguous(&widened);
  job->params.sinks = job->sinks.data;
}

// The text of a kernel's constant must stay at one address.
static const char *lasting(const char *text, tide_device device) {
  return text && device == TIDE_CUDA ? tide_intern(text) : text;
}

static void read_functions(const attention_args *a, attention_job *job) {
  tide_device device = job->q.device;
  attention_code *code = &job->code;
  attention_functions *functions = &job->params.functions;
  code->score = lasting(a->score, device), code->visible = lasting(a->visible, device);
  code->bounds = lasting(a->traced_bounds, device);
  code->has_derivative = a->traced_derivative, code->by_head = a->traced_by_head, code->gathers = a->traced_gathers;
  code->tensor_count = (int)tide_min(a->traced_tensors.count, ATTENTION_MAX_CAPTURES);
  functions->bad_index = tide_fault_site_for(device, "score or visible reads index %lld of a dimension of size %lld; "
                                                     "indices count from 0");
  for (int i = 0; i < code->tensor_count; i++) {
    const tide_tensor *x = a->traced_tensors.at[i];
    bool empty = tide_count(x) == 0 && tide_count(&job->q) > 0 && tide_count(&job->k) > 0;
    if (empty || x->rank > 4 || tide_count(x) > INT32_MAX)
      tide_fail("a tensor that score or visible reads must have from 1 to 2^31 - 1 elements, got %s",
                TIDE_SHAPE_TEXT(x));
    code->tensors[i] = tide_contiguous(x);
    functions->captures[i].data = code->tensors[i].data;
    for (int axis = 0; axis < x->rank; axis++) functions->captures[i].sizes[axis] = (uint32_t)x->shape[axis];
  }
  char *text = (char *)a->traced_numbers;
  for (int i = 0; text && *text && i < ATTENTION_MAX_NUMBERS; i++) {
    double number = strtod(text, &text);
    functions->reals[i] = (float)number, functions->integers[i] = fabs(number) < 0x1p63 ? (int64_t)number : 0;
  }
}

static attention_job start_job(const attention_args *a) {
  check_heads(a);
  if (a->splits < 0 || a->splits > 1024)
    tide_fail("splits must be from 1 to 1024, or 0 to choose, got %" PRId64, a->splits);
  attention_job job = {laid_out(a->q),
                       laid_out(a->k),
                       laid_out(a->v),
                       .splits = a->splits,
                       .deterministic = a->deterministic || tide_deterministic,
                       .force_mma = a->family == MMA_FAMILY};
  job.params = (attention_params){.heads = (int)job.q.shape[2],
                                  .kv_heads = (int)job.k.shape[2],
                                  .head_size = (int)job.q.shape[3],
                                  .value_size = (int)job.v.shape[3],
                                  .splits = 1};
  read_sequences(a, &job);
  read_score_options(a, &job);
  if (a->sinks) read_sinks(a->sinks, &job);
  read_functions(a, &job);
  return job;
}

static void run(attention_job *job) {
  attention_params *p = &job->params;
  p->q = attention_rows_of(&job->q), p->k = attention_rows_of(&job->k), p->v = attention_rows_of(&job->v);
  p->dq = attention_rows_of(&job->dq), p->dk = attention_rows_of(&job->dk), p->dv = attention_rows_of(&job->dv);
  p->out = attention_rows_of(&job->out), p->grad = attention_rows_of(&job->grad);
  p->bias = attention_grid_of(&job->bias), p->bias_grad = attention_grid_of(&job->bias_grad);
  p->mask = attention_grid_of(&job->mask), p->alibi = attention_grid_of(&job->alibi);
  p->statistics = job->statistics.data, p->lse = job->lse.data, p->lse_grad = job->lse_grad.data;
  if (job->q.device == TIDE_CUDA)
    tide_attention_gpu(job);
  else
    tide_attention_cpu(job);
}

// Gives the output, the statistics for backward and, if asked, the log-sum-exp [B,H,Lq].
static void forward(const attention_args *a, attention_job job, tide_tensor *results) {
  const int64_t *shape = job.q.shape;
  tide_device device = job.q.device;
  tide_dtype real = tide_accumulator(job.q.dtype);
  job.out = tide_empty(device, job.q.dtype, TIDE_SHAPE(shape[0], shape[1], shape[2], job.v.shape[3]));
  results[1] = job.statistics = tide_empty(device, real, TIDE_SHAPE(shape[0], shape[2], shape[1], 2));
  if (a->return_lse) {
    job.lse = tide_empty(device, real, 3, job.statistics.shape);
    results[2] = is_packed(a) ? tide_select(&job.lse, 0, 0) : job.lse;
  }
  if (job.k.shape[1] == 0) job.code = (attention_code){0}; // what it reads may be empty too
  if (tide_count(&job.out) > 0) run(&job);
  results[0] = as_given(&job.out, a->v);
}

static void attention_forward(const attention_args *a, tide_tensor *results) { forward(a, start_job(a), results); }

// The keys and values lie in pools of pages. The call is checked as one whose sequences all have the first page.
static void paged_attention(const attention_args *a, tide_tensor *results) {
  tide_pages pages = tide_pages_of(a->pages, a->k, a->v);
  int64_t count = a->pages->shape[0];
  tide_tensor first = tide_select(a->k, 0, 0), keys = first;
  if (!a->offsets) tide_try_expand(&first, TIDE_SHAPE(count, first.shape[0], first.shape[1], first.shape[2]), &keys);
  if (a->offsets) tide_check_sizes(a->offsets, "offsets", TIDE_SHAPE(count + 1));
  attention_args plain = *a;
  plain.k = plain.v = &keys, plain.family = MMA_FAMILY;
  attention_job job = start_job(&plain);
  job.k = laid_out(a->k), job.v = laid_out(a->v), job.params.pages = pages;
  job.params.keys.offsets = NULL, job.params.keys.rows = pages.width * pages.size;
  forward(&plain, job, results);
}
TIDE_OP(paged_attention, attention_args, TIDE_ARG(q), TIDE_PARAMETER("cache.k", k), TIDE_PARAMETER("cache.v", v),
        TIDE_ARG(pages), TIDE_ARG(k_lengths), TIDE_OPTION(scale, .fallback = -INFINITY), TIDE_OPTION(causal),
        TIDE_OPTION(window), TIDE_OPTION(softcap), TIDE_OPTION(sinks), TIDE_OPTION(offsets), TIDE_OPTION(q_lengths),
        TIDE_OPTION(splits))

#define SHARED_PARAMETERS                                                                                              \
  TIDE_OPTION(scale, .fallback = -INFINITY), TIDE_OPTION(causal), TIDE_OPTION(align, .choices = alignments),           \
      TIDE_OPTION(window), TIDE_OPTION(bias), TIDE_OPTION(mask), TIDE_OPTION(alibi), TIDE_OPTION(softcap),             \
      TIDE_OPTION(dropout), TIDE_OPTION(offsets), TIDE_OPTION(q_offsets), TIDE_OPTION(k_offsets),                      \
      TIDE_OPTION(q_lengths), TIDE_OPTION(k_lengths), TIDE_OPTION(splits), TIDE_OPTION(deterministic),                 \
      TIDE_OPTION(return_lse), TIDE_OPTION(return_mask), TIDE_OPTION(return_weights), TIDE_OPTION(sinks),              \
      TIDE_OPTION(family, .choices = families), TIDE_OPTION(generator), TIDE_OPTION(score), TIDE_OPTION(visible),      \
      TIDE_OPTION(traced_bounds), TIDE_OPTION(traced_numbers), TIDE_OPTION(traced_tensors),                            \
      TIDE_OPTION(traced_derivative), TIDE_OPTION(traced_by_head), TIDE_OPTION(traced_gathers)
TIDE_OP(attention_forward, attention_args, TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v), TIDE_OPTIONAL(key), SHARED_PARAMETERS)

// If q, k and v lie side by side in the rows of one tensor, their gradients go side by side in one buffer, which
// autograd then passes on whole.
static bool mirror_packed_qkv(attention_job *job) {
  const tide_tensor *inputs[] = {&job->q, &job->k, &job->v};
  tide_tensor *grads[] = {&job->dq, &job->dk, &job->dv};
  int64_t starts[4] = {0};
  for (int i = 0; i < 3; i++) {
    const tide_tensor *x = inputs[i];
    if (x->storage != job->q.storage || x->shape[1] != job->q.shape[1] || x->data != tide_element(&job->q, starts[i]))
      return false;
    starts[i + 1] = starts[i] + x->shape[2] * x->shape[3];
  }
  tide_tensor buffer = tide_empty(job->q.device, job->q.dtype, TIDE_SHAPE(job->q.shape[0], job->q.shape[1], starts[3]));
  for (int i = 0; i < 3; i++) {
    tide_tensor part = tide_narrow(&buffer, 2, starts[i], starts[i + 1] - starts[i]);
    *grads[i] = tide_reshape(&part, 4, inputs[i]->shape);
  }
  return true;
}

static tide_tensor output_like(const tide_tensor *x, const char *name, const attention_args *a) {
  tide_tensor expected = *a->q;
  expected.shape[expected.rank - 1] = a->v->shape[expected.rank - 1];
  tide_check_same_dtype(x, name, a->q, "q");
  tide_check_sizes(x, name, expected.rank, expected.shape);
  return laid_out(x);
}

// A plan may say where v's gradient goes: in a matrix, with a row for each position.
static tide_tensor place_for_dv(const attention_job *job, const tide_tensor *rows) {
  const int64_t *shape = job->v.shape;
  tide_check_array(rows, "v_grad", job->v.dtype, TIDE_SHAPE(shape[0] * shape[1], shape[2] * shape[3]));
  if (rows->stride[1] != 1 || rows->stride[0] < rows->shape[1] || !tide_rows_aligned(rows, TIDE_VECTOR_BYTES))
    tide_fail("v_grad must have dense rows that are apart, and aligned to 16 bytes");
  return tide_reshape(rows, 4, shape);
}

// Gives the gradients of q, k and v and, if it is wanted, one that broadcasts from the bias's.
static void attention_backward(const attention_args *a, tide_tensor *results) {
  attention_job job = start_job(a);
  tide_dtype real = tide_accumulator(job.q.dtype);
  int64_t scores[] = {job.q.shape[0], job.q.shape[2], job.q.shape[1], job.k.shape[1]};
  job.grad = output_like(a->grad, "grad", a);
  job.out = output_like(a->out, "out", a);
  tide_check_array(a->statistics, "statistics", real, TIDE_SHAPE(scores[0], scores[1], scores[2], 2));
  job.statistics = tide_rows_aligned(a->statistics, 2 * tide_dtype_size(real)) ? tide_contiguous(a->statistics)
                                                                               : tide_clone(a->statistics, real);
  tide_check_array(a->lse_grad, "lse_grad", real, 3 - is_packed(a), scores + is_packed(a));
  if (a->lse_grad) job.lse_grad = tide_contiguous(a->lse_grad);
  if (a->wants_bias_grad && a->bias) {
    // The GPU sums over a broadcast with atomics, in any order. To be deterministic, each score gets its own place.
    bool apart = job.deterministic && job.q.device == TIDE_CUDA;
    results[3] = tide_zeros(job.q.device, real, apart ? 4 : a->bias->rank, apart ? scores : a->bias->shape);
    job.bias_grad = over_scores(&results[3], "bias", &job);
  }
  if (a->v_grad || !mirror_packed_qkv(&job)) {
    job.dq = tide_empty_like(&job.q, job.q.dtype);
    job.dk = tide_empty_like(&job.k, job.q.dtype);
    job.dv = a->v_grad ? place_for_dv(&job, a->v_grad) : tide_empty_like(&job.v, job.q.dtype);
  }
  if (tide_count(&job.q) > 0 && tide_count(&job.k) > 0) {
    run(&job);
  } else {
    tide_fill(&job.dq, 0), tide_fill(&job.dk, 0), tide_fill(&job.dv, 0);
  }
  results[0] = as_given(&job.dq, a->q), results[1] = as_given(&job.dk, a->k), results[2] = as_given(&job.dv, a->v);
}
TIDE_OP(attention_backward, attention_args, TIDE_ARG(grad), TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v), TIDE_ARG(out),
        TIDE_ARG(statistics), TIDE_OPTIONAL(key), TIDE_OPTIONAL(lse_grad), TIDE_OPTIONAL(wants_bias_grad),
        SHARED_PARAMETERS, TIDE_OPTION(v_grad))
