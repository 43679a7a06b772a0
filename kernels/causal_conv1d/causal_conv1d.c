// Depthwise convolution over each token and those before it in its sequence: checks, and the choice of kernels.
#include "kernels/causal_conv1d/params.h"
#include "kernels/common/host.h"

typedef double conv_real;

static inline double conv_load(const conv_params *p, const void *data, int64_t offset) {
  if (p->dtype == TIDE_F32) return ((const float *)data)[offset];
  double value = 0;
  tide_load(&value, (const char *)data + offset * tide_dtype_size(p->dtype), p->dtype, 1, 1);
  return value;
}

static inline void conv_store(const conv_params *p, void *data, int64_t offset, double value) {
  tide_store((char *)data + offset * tide_dtype_size(p->dtype), p->dtype, 1, &value, 1);
}

static inline void conv_raise(int64_t *bound, int64_t value) {
#pragma omp critical
  *bound = tide_max(*bound, value);
}

#include "kernels/causal_conv1d/plain.h"
#include "kernels/reduce/reduce.h"

static const char *const activations[] = {"silu", NULL};

typedef struct {
  const tide_tensor *x, *weight, *bias, *offsets, *lengths, *sequence_ids, *positions, *state, *grad, *final_grad;
  tide_tensor *running_state, *weight_grad, *bias_grad;
  int activation;
  bool return_state;
} conv_args;

typedef struct {
  conv_params p;
  tide_tensor x, grad, out; // [B,L,C]
  tide_device device;
  tide_dtype real;
  bool channel_first, tuned;
} conv_job;

#define RUN_PLAIN(job, pass, items) run_plain(job, pass, #pass, items)
static void run_plain(conv_job *job, void (*pass)(const conv_params *, int64_t), const char *name, int64_t items) {
  job->p.items = items;
  if (job->device == TIDE_CPU) {
#pragma omp parallel for if (items >= TIDE_PARALLEL_WORK / 8)
    for (int64_t item = 0; item < items; item++) pass(&job->p, item);
    return;
  }
  tide_kernel kernel = {"kernels/causal_conv1d/plain.cu",
                        "causal_conv1d_plain",
                        {TIDE_TYPE("X", job->x.dtype), TIDE_TEXT("PASS", name)},
                        .blocks = tide_ceil_div(items, CONV_PLAIN_THREADS),
                        .threads = CONV_PLAIN_THREADS};
  tide_launch(&kernel, &job->p);
}

// The elements in one access: as many as fit 16 bytes and the registers, or 1 if a tensor is not aligned for that.
static int64_t access_width(const conv_job *job, bool backward) {
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(job->x.dtype);
  width = job->channel_first ? tide_max(width, 4) : backward ? tide_min(width, 4) : width;
  const tide_tensor *tensors[] = {&job->x, &job->out, &job->grad};
  for (int i = 0; i < 2 + backward; i++) {
    tide_tensor lines = job->channel_first ? tide_transpose(tensors[i], 1, 2) : *tensors[i];
    if (!tide_moves_in_vectors(&lines, width)) return 1;
  }
  return width;
}

// Long chunks read fewer tokens twice and leave fewer parts to sum, but there must be enough of them to fill the GPU.
// Gives the kernel, and the parts of the weight's gradient that backward writes.
static tide_kernel plan_tuned(conv_job *job, bool backward, int64_t *parts) {
  conv_params *p = &job->p;
  bool first = job->channel_first;
  int64_t width = access_width(job, backward),
          across = first ? p->channels : tide_ceil_div(p->channels, TIDE_WARP * width);
  int64_t shortest = first ? 1024 : 16, warps = tide_full_gpu_threads() / TIDE_WARP;
  p->chunk = first ? (backward ? 4096 : 2048) : (backward ? 128 : 64);
  while (p->chunk > shortest && p->batch * across * tide_ceil_div(p->length, p->chunk) < warps / 2) p->chunk /= 2;
  p->chunks = tide_ceil_div(p->length, p->chunk);
  *parts = first ? p->batch * p->chunks : tide_ceil_div(p->batch * p->chunks, CONV_WARPS);
  return (tide_kernel){first ? "kernels/causal_conv1d/channel_first.cu" : "kernels/causal_conv1d/channel_last.cu",
                       "causal_conv1d",
                       {TIDE_TYPE("X", job->x.dtype), TIDE_INT("TAPS", p->width), TIDE_INT("WIDTH", width),
                        TIDE_INT("SILU", p->silu), TIDE_INT("MARKED", p->seen != NULL), TIDE_INT("BACKWARD", backward)},
                       .blocks = first ? tide_ceil_div(*parts * across, CONV_WARPS) : *parts * across,
                       .threads = CONV_WARPS * TIDE_WARP,
                       .tuned = width > 1 && job->real == TIDE_F32};
}

static const void *dense(const tide_tensor *x, tide_dtype dtype) {
  bool usable = x->dtype == dtype && tide_is_contiguous(x) && (uintptr_t)x->data % TIDE_VECTOR_BYTES == 0;
  return usable ? x->data : tide_clone(x, dtype).data;
}

static conv_job start_job(const conv_args *a, int missing_axis) {
  const tide_tensor *weight = a->weight;
  tide_check_floating(a->x, "x");
  tide_check_floating(weight, "weight");
  tide_tensor x = a->x->rank == 3 ? *a->x : tide_with_axis(a->x, missing_axis);
  if (weight->rank != 2 || weight->shape[1] < 1 || weight->shape[1] > INT32_MAX)
    tide_fail("weight must be [C,width] with a width of at least 1, got %s", TIDE_SHAPE_TEXT(weight));
  if (weight->shape[0] != x.shape[2])
    tide_fail("weight %s is for %" PRId64 " channels, but x %s has %" PRId64 "%s", TIDE_SHAPE_TEXT(weight),
              weight->shape[0], TIDE_SHAPE_TEXT(a->x), x.shape[2],
              a->x->rank == 3 ? " (x is [B,L,C]; if yours is channel-first, pass x:transpose(2, 3))" : "");
  if (a->bias) tide_check_floating(a->bias, "bias"), tide_check_sizes(a->bias, "bias", 1, weight->shape);
  conv_job job = {.x = x, .device = x.device, .real = x.device == TIDE_CPU ? TIDE_F64 : tide_accumulator(x.dtype)};
  job.p = (conv_params){.x = tide_strided_of(&x),
                        .weight = dense(weight, job.real),
                        .bias = a->bias ? dense(a->bias, job.real) : NULL,
                        .batch = x.shape[0],
                        .length = x.shape[1],
                        .channels = x.shape[2],
                        .width = weight->shape[1],
                        .sequences = tide_sequences_of(x.shape[0], x.shape[1], a->offsets, a->lengths),
                        .silu = a->activation >= 0,
                        .dtype = (int)x.dtype};
  return job;
}

static tide_strided state_of(const conv_job *job, const tide_tensor *state, const char *name) {
  if (state) {
    tide_check_same_dtype(state, name, &job->x, "x");
    tide_check_sizes(state, name, TIDE_SHAPE(job->p.sequences.count, job->p.width - 1, job->p.channels));
  }
  return tide_strided_of(state);
}

static const int64_t *labels_of(const conv_job *job, const tide_tensor *labels, const char *name) {
  if (!labels) return NULL;
  tide_check_ids(labels, name);
  tide_check_sizes(labels, name, 2, job->x.shape);
  return dense(labels, TIDE_I64);
}

// With sequence_ids, the state has a row for each id. With positions it has one for each row of x.
static void count_states(const conv_args *a, conv_job *job) {
  conv_params *p = &job->p;
  if (a->sequence_ids) {
    if (!a->state) tide_fail("with sequence_ids, return_state needs a state, which says how many sequences there are");
    if (a->state->rank != 3) tide_fail("state must be [sequences,width-1,C], got %s", TIDE_SHAPE_TEXT(a->state));
    p->sequences.count = a->state->shape[0];
    p->bad_ids = tide_fault_site_for(job->device, "sequence_ids holds %lld, but the state has %lld sequences");
    p->split_ids = tide_fault_site_for(job->device, "sequence_ids has two runs of %lld, which cannot share a state");
  }
  if (p->sequences.count > INT32_MAX) tide_fail("the state may have at most %d sequences", INT32_MAX);
  p->bounds = (int64_t *)tide_zeros(job->device, TIDE_I64, TIDE_SHAPE(p->sequences.count, 2)).data;
}

static void mark_sequences(const conv_args *a, conv_job *job) {
  conv_params *p = &job->p;
  bool labelled = a->sequence_ids || a->positions;
  if (!!a->offsets + !!a->sequence_ids + !!a->positions > 1)
    tide_fail("give only one of offsets, sequence_ids and positions");
  if (labelled && a->lengths)
    tide_fail("lengths cannot go with sequence_ids or positions, which mark their own padding");
  p->ids = labels_of(job, a->sequence_ids, "sequence_ids"), p->positions = labels_of(job, a->positions, "positions");
  if (labelled && (a->state || a->return_state || a->final_grad)) count_states(a, job);
  p->state = state_of(job, a->state, "state"), p->final_grad = state_of(job, a->final_grad, "final_grad");
  if (!a->offsets && !a->lengths && !labelled && !a->state) return;
  p->places = (conv_place *)tide_empty(job->device, TIDE_I32, TIDE_SHAPE(p->batch, p->length, 3)).data;
  p->seen = (uint8_t *)tide_empty(job->device, TIDE_U8, TIDE_SHAPE(p->batch, p->length)).data;
  if (p->bounds) RUN_PLAIN(job, conv_bound, p->batch * p->length);
  RUN_PLAIN(job, conv_mark, tide_max(p->batch * p->length, a->offsets || a->lengths ? p->sequences.count + 1 : 0));
}

static tide_tensor empty_in_layout(const conv_job *job) {
  tide_tensor like = job->channel_first ? tide_transpose(&job->x, 1, 2) : job->x;
  tide_tensor empty = tide_empty_like(&like, like.dtype);
  return job->channel_first ? tide_transpose(&empty, 1, 2) : empty;
}

// x, or a copy if a tuned kernel would not find the layout's inner dimension dense.
static tide_tensor in_layout(const conv_job *job, const tide_tensor *x) {
  int inner = job->channel_first ? 1 : 2;
  if (!job->tuned || x->stride[inner] == 1 || x->shape[inner] == 1) return *x;
  tide_tensor copy = empty_in_layout(job);
  tide_copy(&copy, x);
  return copy;
}

// What forward and backward both begin with. It allocates the first result, of x's shape and layout.
static conv_job start_sequences(const conv_args *a, tide_tensor *results) {
  if (a->x->rank != (a->offsets ? 2 : 3))
    tide_fail("x must be %s, got %s",
              a->offsets ? "[total,C], as offsets are given" : "[B,L,C], or [total,C] with offsets",
              TIDE_SHAPE_TEXT(a->x));
  conv_job job = start_job(a, 0);
  conv_params *p = &job.p;
  mark_sequences(a, &job);
  job.channel_first = p->length > 1 && (p->channels == 1 || (job.x.stride[1] && job.x.stride[1] < job.x.stride[2]));
  job.tuned = job.device == TIDE_CUDA && p->width >= 2 && p->width <= CONV_MAX_TUNED_WIDTH && tide_count(a->x) > 0;
  job.x = in_layout(&job, &job.x), job.out = empty_in_layout(&job);
  p->x = tide_strided_of(&job.x), p->out = tide_strided_of(&job.out);
  p->edges = job.tuned;
  results[0] = a->offsets ? tide_select(&job.out, 0, 0) : job.out;
  return job;
}

static int64_t state_count(const conv_params *p) { return p->sequences.count * (p->width - 1) * p->channels; }

static tide_tensor new_carry(conv_job *job) {
  tide_tensor carry =
      tide_empty(job->device, job->x.dtype, TIDE_SHAPE(job->p.sequences.count, job->p.width - 1, job->p.channels));
  job->p.carry = tide_strided_of(&carry);
  return carry;
}

// Gives y, and the final state if it is asked for.
static void causal_conv1d_forward(const conv_args *a, tide_tensor *results) {
  conv_job job = start_sequences(a, results);
  if (job.tuned) {
    int64_t parts = 0;
    tide_kernel kernel = plan_tuned(&job, false, &parts);
    tide_launch(&kernel, &job.p);
  }
  if (!job.tuned || a->state) RUN_PLAIN(&job, conv_output, job.tuned ? state_count(&job.p) : tide_count(a->x));
  if (!a->return_state) return;
  results[1] = new_carry(&job);
  RUN_PLAIN(&job, conv_final_state, state_count(&job.p));
}

#define FILTER_OPTIONS TIDE_OPTION(bias), TIDE_OPTION(activation, .choices = activations, .fallback = -1)
#define SEQUENCE_OPTIONS                                                                                               \
  TIDE_OPTION(offsets), TIDE_OPTION(lengths), TIDE_OPTION(sequence_ids), TIDE_OPTION(positions), TIDE_OPTION(state)
TIDE_OP(causal_conv1d_forward, conv_args, TIDE_ARG(x), TIDE_ARG(weight), FILTER_OPTIONS, SEQUENCE_OPTIONS,
        TIDE_OPTION(return_state))

// Gives the gradients of x and of the state, if there is one. Adds to those of the weight and bias.
static void causal_conv1d_backward(const conv_args *a, tide_tensor *results) {
  conv_job job = start_sequences(a, results);
  conv_params *p = &job.p;
  tide_check_same_dtype(a->grad, "grad", a->x, "x");
  tide_check_sizes(a->grad, "grad", a->x->rank, a->x->shape);
  tide_check_gradient_sums(a->weight_grad, "weight_grad", 2, a->weight->shape);
  tide_check_gradient_sums(a->bias_grad, "bias_grad", 1, a->weight->shape);
  tide_tensor grad = a->offsets ? tide_with_axis(a->grad, 0) : *a->grad;
  job.grad = in_layout(&job, &grad), p->grad = tide_strided_of(&job.grad);

  int64_t count = tide_count(a->x), tuned_parts = 0;
  int64_t plain_parts = !job.tuned ? tide_ceil_div(p->batch * p->length, CONV_PART_TOKENS)
                        : a->state ? p->sequences.count
                                   : 0;
  tide_kernel kernel = job.tuned ? plan_tuned(&job, true, &tuned_parts) : (tide_kernel){0};
  int64_t parts = plain_parts + tuned_parts;
  tide_tensor weight_parts = tide_empty(job.device, job.real, TIDE_SHAPE(1, parts, p->channels * p->width));
  tide_tensor bias_parts = tide_empty(job.device, job.real, TIDE_SHAPE(1, parts, p->channels));
  if (job.tuned) {
    p->weight_parts = tide_element(&weight_parts, plain_parts * p->channels * p->width);
    p->bias_parts = tide_element(&bias_parts, plain_parts * p->channels);
    tide_launch(&kernel, p);
    if (a->state || a->final_grad) RUN_PLAIN(&job, conv_input_grad, 2 * state_count(p));
  } else {
    p->slopes = tide_empty_like(a->x, job.real).data;
    RUN_PLAIN(&job, conv_keep_slope, count);
    RUN_PLAIN(&job, conv_input_grad, count);
  }
  if (a->state) {
    results[1] = new_carry(&job);
    RUN_PLAIN(&job, conv_state_grad, state_count(p));
  }
  if (count == 0 || (!a->weight_grad && !a->bias_grad)) return;
  p->weight_parts = weight_parts.data, p->bias_parts = bias_parts.data;
  RUN_PLAIN(&job, conv_weight_grad, plain_parts * (p->width + 1) * p->channels);
  if (a->weight_grad) tide_sum_into(a->weight_grad, &weight_parts, true);
  if (a->bias_grad) tide_sum_into(a->bias_grad, &bias_parts, true);
}
TIDE_OP(causal_conv1d_backward, conv_args, TIDE_ARG(grad), TIDE_ARG(x), TIDE_ARG(weight), FILTER_OPTIONS,
        SEQUENCE_OPTIONS, TIDE_OPTION(final_grad), TIDE_OPTION(weight_grad), TIDE_OPTION(bias_grad))

static void causal_conv1d_update(const conv_args *a, tide_tensor *results) {
  if (a->x->rank != 2) tide_fail("x must be [B,C], one token of each sequence, got %s", TIDE_SHAPE_TEXT(a->x));
  conv_job job = start_job(a, 1);
  job.p.state = state_of(&job, a->running_state, "state");
  if (tide_may_overlap(&job.x, a->running_state)) job.x = tide_clone(&job.x, job.x.dtype);
  results[0] = tide_empty_like(a->x, a->x->dtype);
  job.out = tide_with_axis(&results[0], 1);
  job.p.x = tide_strided_of(&job.x), job.p.out = tide_strided_of(&job.out);
  RUN_PLAIN(&job, conv_update, tide_count(a->x));
}
TIDE_OP(causal_conv1d_update, conv_args, TIDE_ARG(x), TIDE_PARAMETER("state", running_state), TIDE_ARG(weight),
        FILTER_OPTIONS, TIDE_OPTION(lengths))
