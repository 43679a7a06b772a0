// Launches the kernels that mma.cuh describes. Forward is a preparation and a scan. Backward prepares again, scans for
// the states and for their gradients, and then works on all pieces at once.
#include "kernels/common/tiles.h"
#include "kernels/delta_rule/gpu.h"
#include "kernels/delta_rule/mma_params.h"

enum { CHUNK = DELTA_MMA_CHUNK, PIECE = DELTA_MMA_PIECE, STRIP = 16, LEAST_BAND = 64, BAND = 128, MOST_STAGES = 4 };
enum { PREPARE_WARPS = 4, MOST_SCAN_WARPS = 8, FINISH_WARPS = 8 };

typedef struct {
  const delta_job *job;
  delta_chunks chunks;
  tide_dtype dtype, decay_dtype;
  int64_t pieces, band; // the rows of the state that a scan holds at once
  int64_t key_rows, mix_bytes;
} plan;

static int64_t vector_of(tide_dtype dtype) { return TIDE_VECTOR_BYTES / tide_dtype_size(dtype); }
static bool by_channel(const plan *p) { return p->job->in.decay.rank == 4; }

static tide_kernel kernel_of(const plan *p, const char *source, const char *entry, int64_t blocks, int64_t warps) {
  return (tide_kernel){source,
                       entry,
                       {TIDE_TYPE("T", p->dtype), TIDE_INT("CORRECTS", p->job->corrects), TIDE_INT("WARPS", warps),
                        TIDE_INT("MIX_BYTES", p->mix_bytes)},
                       .blocks = blocks,
                       .threads = (int)warps * TIDE_WARP,
                       .tuned = tide_is_half(p->dtype) && p->chunks.state_size <= BAND};
}

// Half precision may stay as it is if it is q's; a decay for each head is small, and is always widened.
static tide_tensor decay_for_kernels(const recurrence *in) {
  if (!in->decay.storage) return in->decay;
  if (in->decay.rank == 3) return tide_cast(&in->decay, TIDE_F32);
  tide_tensor decay = in->decay.dtype == in->q.dtype ? in->decay : tide_cast(&in->decay, TIDE_F32);
  return tide_in_vectors(&decay, vector_of(in->q.dtype));
}

static plan prepare(const delta_job *job) {
  const recurrence *in = &job->in;
  tide_dtype dtype = in->q.dtype;
  int64_t heads = in->v.shape[2], width = vector_of(dtype);
  tide_tensor q = tide_in_vectors(&in->q, width), k = tide_in_vectors(&in->k, width),
              v = tide_in_vectors(&in->v, width);
  tide_tensor beta = in->beta.storage ? tide_cast(&in->beta, TIDE_F32) : in->beta, decay = decay_for_kernels(in);
  plan p = {job, .dtype = dtype, .decay_dtype = decay.storage ? decay.dtype : TIDE_F32};
  p.pieces = tide_tile_count(&in->sequences, PIECE);
  p.band = tide_max(tide_power_of_two_above(q.shape[3]), LEAST_BAND);
  if (p.band > (tide_is_half(dtype) ? 2 * BAND : BAND)) p.band = BAND;
  p.key_rows = (2 + (int64_t)job->corrects) * CHUNK;
  p.mix_bytes = tide_tile_bytes(p.key_rows - CHUNK, CHUNK, tide_dtype_size(dtype)) + (int64_t)sizeof(float[3][CHUNK]);
  int64_t tasks = p.pieces * (PIECE / CHUNK) * heads, state_size = tide_ceil_div(q.shape[3], p.band) * p.band;
  p.chunks = (delta_chunks){.sequences = in->sequences,
                            .q = linear_rows_of(&q, heads),
                            .k = linear_rows_of(&k, heads),
                            .v = linear_rows_of(&v, heads),
                            .beta = linear_rows_of(&beta, heads),
                            .decay = linear_rows_of(&decay, heads),
                            .keys = tide_empty(TIDE_CUDA, dtype, TIDE_SHAPE(tasks, p.key_rows, state_size)).data,
                            .factors = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(tasks, state_size)).data,
                            .mixes = tide_empty(TIDE_CUDA, TIDE_U8, TIDE_SHAPE(tasks, p.mix_bytes)).data,
                            .heads = (int)heads,
                            .size = (int)q.shape[3],
                            .value_size = (int)v.shape[3],
                            .state_size = (int)state_size,
                            .scale = (float)in->scale,
                            .unit = in->unit};
  tide_kernel kernel = kernel_of(&p, "kernels/delta_rule/mma_prepare.cu", "delta_prepare",
                                 tide_ceil_div(tasks, PREPARE_WARPS), PREPARE_WARPS);
  TIDE_DEFINE(&kernel, TIDE_INT("D", state_size), TIDE_INT("CHANNELS", by_channel(&p)),
              TIDE_TYPE("Decay", p.decay_dtype));
  kernel.tuned &= !by_channel(&p) || tide_gpu()->architecture >= 90; // room for a third block may cost a few words
  tide_launch(&kernel, &p.chunks);
  return p;
}

// A scan is bound by each chunk's latency until the GPU is full, so few heads are spread over narrow blocks.
static int64_t scan_warps(const delta_chunks *in) {
  int64_t strips = tide_ceil_div(in->value_size, STRIP), heads = in->sequences.count * in->heads, warps = 2;
  while (warps < tide_min(strips, MOST_SCAN_WARPS) &&
         heads * tide_ceil_div(strips, warps) > tide_gpu()->multiprocessors)
    warps *= 2;
  return warps;
}

// Gives the checkpoints, if the pass has any. `out` is [B,L,H,value_size], or none.
static const void *scan(const plan *p, int pass, linear_rows values, const tide_tensor *out, const tide_tensor *initial,
                        const tide_tensor *final) {
  const delta_chunks *in = &p->chunks;
  const recurrence *job = &p->job->in;
  bool banded = in->state_size > p->band;
  tide_tensor working = *final;
  if (banded && !final->storage)
    working =
        tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(in->sequences.count, in->heads, job->q.shape[3], job->v.shape[3]));
  if (banded && initial->storage) tide_copy(&working, initial);
  if (banded && !initial->storage) tide_fill(&working, 0);
  int64_t warps = scan_warps(in), element = tide_dtype_size(p->dtype);
  delta_mma_scan_params params = {.chunks = *in,
                                  .values = values,
                                  .out = linear_rows_of(out, in->heads),
                                  .initial = tide_heads_of(initial),
                                  .final = tide_heads_of(&working),
                                  .size = (int)job->q.shape[3],
                                  .value_size = (int)job->v.shape[3],
                                  .slices = (int)tide_ceil_div(in->value_size, warps * STRIP)};
  if (pass != DELTA_SCAN_OUTPUT)
    params.checkpoints =
        tide_empty(TIDE_CUDA, p->dtype, TIDE_SHAPE(p->pieces, in->heads, in->value_size, in->state_size)).data;
  int64_t stage_bytes = tide_tile_bytes(p->key_rows, p->band, element) +
                        tide_tile_bytes(CHUNK, warps * STRIP, element) + p->mix_bytes +
                        p->band * (int64_t)sizeof(float);
  int64_t stages = tide_min(tide_gpu()->shared_bytes / stage_bytes, MOST_STAGES);
  tide_kernel kernel = kernel_of(p, "kernels/delta_rule/mma_scan.cu", "delta_scan",
                                 in->sequences.count * in->heads * params.slices, warps);
  bool paired = kernel.tuned && warps == MOST_SCAN_WARPS && pass == DELTA_SCAN_OUTPUT;
  TIDE_DEFINE(&kernel, TIDE_INT("D", p->band), TIDE_INT("PASS", pass), TIDE_INT("BANDED", banded),
              TIDE_INT("STAGES", stages), TIDE_INT("WIDE_OUT", out->storage && out->dtype == TIDE_F32),
              TIDE_INT("MIN_BLOCKS", 1 + paired));
  kernel.tuned &= !paired; // room for the second block may cost a spilled word
  tide_give_shared(&kernel, stages * stage_bytes);
  tide_launch(&kernel, &params);
  return params.checkpoints;
}

static tide_tensor new_rows(const plan *p, int64_t size, tide_dtype dtype) {
  return recurrence_new_rows(&p->job->in, p->chunks.heads, size, dtype);
}

// For what only the kernels read, and only inside the sequences.
static tide_tensor scratch_rows(const plan *p, int64_t size, tide_dtype dtype) {
  const tide_tensor *v = &p->job->in.v;
  return tide_empty(TIDE_CUDA, dtype, TIDE_SHAPE(v->shape[0], v->shape[1], v->shape[2], size));
}

static tide_tensor unpadded(const tide_tensor *x, const tide_tensor *like) {
  return tide_narrow(x, 3, 0, like->shape[3]);
}

void delta_mma_forward(delta_job *job) {
  plan p = prepare(job);
  tide_tensor out = new_rows(&p, p.chunks.value_size, job->out_dtype);
  scan(&p, DELTA_SCAN_OUTPUT, p.chunks.v, &out, &job->in.initial, &job->in.final);
  job->out = unpadded(&out, &job->in.v);
}

static void launch_gradients(const plan *p, const delta_mma_gradient_params *params, tide_dtype key_grad) {
  int64_t span = tide_min(p->band, BAND), readers = 1 + p->job->corrects, element = tide_dtype_size(p->dtype);
  int64_t columns = 8 * vector_of(p->dtype);
  int64_t operands =
      (readers + 1) * tide_tile_bytes(PIECE, columns, element) + 2 * tide_tile_bytes(columns, span, element);
  int64_t products = (readers * PIECE + (readers + 1) * (span + 8)) * PIECE * (int64_t)sizeof(float);
  tide_kernel kernel = kernel_of(p, "kernels/delta_rule/mma_gradients.cu", "delta_gradients",
                                 p->pieces * p->chunks.heads * (p->chunks.state_size / span), span / TIDE_WARP);
  TIDE_DEFINE(&kernel, TIDE_INT("CHANNELS", by_channel(p)), TIDE_TYPE("Decay", p->decay_dtype),
              TIDE_TYPE("KeyGrad", key_grad), TIDE_INT("D", span));
  kernel.tuned = false; // room for a third block may cost a few spilled words
  tide_give_shared(&kernel, tide_max(operands, products));
  tide_launch(&kernel, params);
}

static tide_tensor new_numbers(const plan *p) {
  tide_tensor rows = new_rows(p, 1, TIDE_F32);
  return tide_select(&rows, 3, 0);
}

static void finish(const plan *p, delta_mma_gradient_params *params, delta_grads *grads) {
  const recurrence *in = &p->job->in;
  int64_t heads = p->chunks.heads, groups = in->q.shape[2];
  grads->q = recurrence_new_rows(in, groups, p->chunks.size, p->dtype);
  grads->k = recurrence_new_rows(in, groups, p->chunks.size, p->dtype);
  params->q_grad = linear_rows_of(&grads->q, heads), params->k_grad = linear_rows_of(&grads->k, heads);
  if (in->beta.storage) grads->beta = new_numbers(p), params->beta_grad = linear_rows_of(&grads->beta, heads);
  if (in->decay.rank == 3) grads->decay = new_numbers(p), params->decay_grad = linear_rows_of(&grads->decay, heads);
  tide_kernel kernel = kernel_of(p, "kernels/delta_rule/mma_finish.cu", "delta_finish",
                                 p->pieces * (PIECE / CHUNK) * groups, FINISH_WARPS);
  tide_launch(&kernel, params);
}

void delta_mma_backward(const delta_job *job, delta_grads *grads) {
  const recurrence *in = &job->in;
  const tide_tensor none = {0};
  plan p = prepare(job);
  int64_t heads = p.chunks.heads, size = p.chunks.size, parts = p.chunks.state_size / TIDE_WARP;
  tide_tensor grad = tide_in_vectors(&grads->out, vector_of(p.dtype));
  tide_tensor written = job->corrects ? scratch_rows(&p, p.chunks.value_size, p.dtype) : none;
  tide_tensor errors = new_rows(&p, p.chunks.value_size, p.dtype);
  delta_mma_gradient_params params = {.chunks = p.chunks,
                                      .grad = linear_rows_of(&grad, heads),
                                      .written = job->corrects ? linear_rows_of(&written, heads) : p.chunks.v,
                                      .errors = linear_rows_of(&errors, heads)};
  params.states = scan(&p, DELTA_SCAN_STATES, p.chunks.v, &written, &in->initial, &none);
  params.state_grads = scan(&p, DELTA_SCAN_REVERSE, params.grad, &errors, &grads->final, &grads->initial);

  tide_dtype key_grad = job->corrects || heads != in->q.shape[2] ? TIDE_F32 : p.dtype;
  grads->q = (job->corrects ? scratch_rows : new_rows)(&p, size, key_grad);
  grads->k = (job->corrects ? scratch_rows : new_rows)(&p, size, key_grad);
  tide_tensor dbeta = job->corrects ? scratch_rows(&p, parts, TIDE_F32) : none;
  tide_tensor ddecay = by_channel(&p) ? new_rows(&p, size, p.decay_dtype) : scratch_rows(&p, parts, TIDE_F32);
  params.dq = linear_rows_of(&grads->q, heads), params.dk = linear_rows_of(&grads->k, heads);
  params.dbeta = linear_rows_of(&dbeta, heads), params.ddecay = linear_rows_of(&ddecay, heads);
  launch_gradients(&p, &params, key_grad);
  if (job->corrects) finish(&p, &params, grads);
  grads->q = unpadded(&grads->q, &in->q), grads->k = unpadded(&grads->k, &in->k), grads->v = unpadded(&errors, &in->v);
  if (by_channel(&p)) grads->decay = unpadded(&ddecay, &in->decay);
}
