// Launches Hopper's kernels. Forward inverts the chunks' systems and scans. Backward keeps those inverses, scans once
// for the states and once in reverse for their gradients, and then takes all the chunks at once.
#include "kernels/common/hopper.h"
#include "kernels/delta_rule/gpu.h"
#include "kernels/delta_rule/hopper_params.h"

enum { INVERT_WARP_BYTES = 15 << 10, VECTOR = TIDE_VECTOR_BYTES / ELEMENT_BYTES };

// Heads and sequences are padded to whole tiles, so those that would fill a quarter or less are left to other kernels.
bool delta_hopper_takes(const delta_job *job) {
  const recurrence *in = &job->in;
  int64_t size = in->q.shape[3], value_size = in->v.shape[3];
  bool heads_fit = size <= 2L * PANEL && size > PANEL / 4 && value_size > HOPPER_SLICE / 4 && size % VECTOR == 0 &&
                   value_size % VECTOR == 0;
  return tide_on_hopper() && heads_fit && job->corrects && in->decay.rank != 4 && tide_is_half(in->q.dtype) &&
         in->q.shape[0] * in->q.shape[1] > in->sequences.count * (HOPPER_CHUNK / 4);
}

// What forward works out for each chunk. It lies in one tensor, so that backward can be given it.
typedef struct {
  hopper_system *systems;
  hopper_factors *factors;
  hopper_chunk *chunks;
} records;

static int64_t chunk_count(const recurrence *in) { return tide_tile_count(&in->sequences, HOPPER_CHUNK); }
static int64_t padded_size(const recurrence *in) { return tide_ceil_div(in->q.shape[3], PANEL) * PANEL; }
static int slice_count(const recurrence *in) { return (int)tide_ceil_div(in->v.shape[3], HOPPER_SLICE); }
static int group_size(const recurrence *in) { return (int)(in->v.shape[2] / in->q.shape[2]); }

static int64_t record_bytes(const recurrence *in) {
  return chunk_count(in) *
         (in->v.shape[2] * (int64_t)(sizeof(hopper_system) + sizeof(hopper_factors)) + (int64_t)sizeof(hopper_chunk));
}

static records records_in(const tide_tensor *bytes, const recurrence *in) {
  int64_t count = chunk_count(in) * in->v.shape[2];
  records all = {.systems = (hopper_system *)bytes->data};
  all.factors = (hopper_factors *)(all.systems + count), all.chunks = (hopper_chunk *)(all.factors + count);
  return all;
}

static tide_heads gates_of(const tide_tensor *x) {
  return x->storage ? (tide_heads){x->data, {x->stride[0], x->stride[1], x->stride[2]}} : (tide_heads){0};
}

static tide_kernel kernel_for(const recurrence *in, const char *source, const char *entry, int64_t shared_bytes) {
  tide_kernel kernel = {source,
                        entry,
                        {TIDE_TYPE("T", in->q.dtype), TIDE_INT("SIZE", padded_size(in)), TIDE_INT("UNIT", in->unit)},
                        .tuned = true};
  tide_give_shared(&kernel, shared_bytes);
  return kernel;
}

static void define_gates(tide_kernel *kernel, const recurrence *in) {
  TIDE_DEFINE(kernel, TIDE_TYPE("BETA", in->beta.storage ? in->beta.dtype : in->q.dtype),
              TIDE_TYPE("DECAY", in->decay.storage ? in->decay.dtype : TIDE_F32));
}

static recurrence in_vectors(const recurrence *given) {
  recurrence in = *given;
  in.q = tide_in_vectors(&in.q, VECTOR), in.k = tide_in_vectors(&in.k, VECTOR), in.v = tide_in_vectors(&in.v, VECTOR);
  return in;
}

static void invert(const recurrence *in, records all) {
  hopper_invert_params p = {.sequences = in->sequences,
                            .k = tide_heads_of(&in->k),
                            .beta = gates_of(&in->beta),
                            .decay = gates_of(&in->decay),
                            .systems = all.systems,
                            .factors = all.factors,
                            .chunks = all.chunks,
                            .chunk_count = chunk_count(in),
                            .key_heads = (int)in->k.shape[2],
                            .group = group_size(in),
                            .size = (int)in->k.shape[3]};
  tide_kernel kernel = kernel_for(in, "kernels/delta_rule/hopper_invert.cu", "delta_invert",
                                  (int64_t)HOPPER_INVERT_WARPS * INVERT_WARP_BYTES);
  define_gates(&kernel, in);
  kernel.blocks = tide_ceil_div(p.chunk_count * p.key_heads, HOPPER_INVERT_WARPS);
  kernel.threads = HOPPER_INVERT_WARPS * TIDE_WARP;
  tide_launch(&kernel, &p);
}

typedef struct {
  int pass;
  const tide_tensor *values, *out, *initial, *final;
  char *states;
} scan_pass;

static void scan(const recurrence *in, records all, scan_pass pass) {
  hopper_scan_params p = {.sequences = in->sequences,
                          .systems = all.systems,
                          .factors = all.factors,
                          .states = pass.states,
                          .initial = tide_heads_of(pass.initial),
                          .final = tide_heads_of(pass.final),
                          .heads = (int)in->v.shape[2],
                          .group = group_size(in),
                          .size = (int)in->q.shape[3],
                          .value_size = (int)in->v.shape[3],
                          .slices = slice_count(in),
                          .scale = (float)in->scale};
  tide_map_heads(&p.q, &in->q, HOPPER_CHUNK), tide_map_heads(&p.k, &in->k, HOPPER_CHUNK);
  tide_map_heads(&p.v, pass.values, HOPPER_CHUNK), tide_map_heads(&p.out, pass.out, HOPPER_CHUNK);
  // Two slices in a block share the keys and the scores, but each is quicker with a multiprocessor to itself.
  int64_t slices = in->sequences.count * p.heads * p.slices;
  int groups = p.slices % 2 == 0 && slices > tide_gpu()->multiprocessors ? 2 : 1;
  tide_kernel kernel = kernel_for(in, "kernels/delta_rule/hopper_scan.cu", "delta_carry", HOPPER_SHARED_BYTES);
  TIDE_DEFINE(&kernel, TIDE_INT("PASS", pass.pass), TIDE_INT("GROUPS", groups));
  kernel.blocks = slices / groups, kernel.threads = (groups + 2) * WARPGROUP;
  tide_launch(&kernel, &p);
}

void delta_hopper_forward(delta_job *job) {
  recurrence in = in_vectors(&job->in);
  tide_tensor bytes = tide_empty(TIDE_CUDA, TIDE_U8, TIDE_SHAPE(record_bytes(&in)));
  records all = records_in(&bytes, &in);
  if (job->keeps) job->kept = bytes;
  if (!job->keeps) all.factors = NULL;
  job->out = recurrence_new_rows(&in, in.v.shape[2], in.v.shape[3], in.v.dtype);
  invert(&in, all);
  scan(&in, all, (scan_pass){SCAN_OUTPUT, &in.v, &job->out, &in.initial, &in.final});
}

static tide_tensor new_gate_grad(const recurrence *in, const tide_tensor *gate) {
  if (!gate->storage) return *gate;
  tide_tensor rows = recurrence_new_rows(in, gate->shape[2], 1, gate->dtype);
  return tide_select(&rows, 3, 0);
}

static char *new_states(const recurrence *in) {
  int64_t count = chunk_count(in) * in->v.shape[2] * slice_count(in);
  return tide_empty(TIDE_CUDA, in->q.dtype, TIDE_SHAPE(count, HOPPER_SLICE, padded_size(in))).data;
}

void delta_hopper_backward(const delta_job *job, delta_grads *grads) {
  recurrence in = in_vectors(&job->in);
  if (!job->kept.storage) tide_fail("kept must be what the forward pass left, got nothing");
  tide_check_buffer(&job->kept, "kept", TIDE_U8, TIDE_SHAPE(record_bytes(&in)));
  records all = records_in(&job->kept, &in);
  tide_dtype dtype = in.q.dtype;
  tide_tensor grad = tide_in_vectors(&grads->out, VECTOR), errors = tide_empty(TIDE_CUDA, dtype, 4, in.v.shape),
              none = {0};
  grads->q = recurrence_new_rows(&in, in.q.shape[2], in.q.shape[3], dtype);
  grads->k = recurrence_new_rows(&in, in.q.shape[2], in.q.shape[3], dtype);
  grads->v = recurrence_new_rows(&in, in.v.shape[2], in.v.shape[3], dtype);
  grads->beta = new_gate_grad(&in, &in.beta), grads->decay = new_gate_grad(&in, &in.decay);
  char *states = new_states(&in), *state_grads = new_states(&in);
  scan(&in, all, (scan_pass){SCAN_STATES, &in.v, &errors, &in.initial, &none, states});
  scan(&in, all, (scan_pass){SCAN_REVERSE, &grad, &grads->v, &grads->final, &grads->initial, state_grads});

  hopper_gradient_params p = {.chunks = all.chunks,
                              .factors = all.factors,
                              .states = states,
                              .state_grads = state_grads,
                              .dq = tide_heads_of(&grads->q),
                              .dk = tide_heads_of(&grads->k),
                              .dbeta = gates_of(&grads->beta),
                              .ddecay = gates_of(&grads->decay),
                              .chunk_count = chunk_count(&in),
                              .rows = in.sequences.rows,
                              .key_heads = (int)in.q.shape[2],
                              .group = group_size(&in),
                              .size = (int)in.q.shape[3],
                              .slices = slice_count(&in),
                              .scale = (float)in.scale};
  tide_map_heads(&p.q, &in.q, HOPPER_CHUNK), tide_map_heads(&p.k, &in.k, HOPPER_CHUNK);
  tide_map_heads(&p.grad, &grad, HOPPER_CHUNK), tide_map_heads(&p.dv, &grads->v, HOPPER_CHUNK);
  tide_map_heads(&p.errors, &errors, HOPPER_CHUNK);
  tide_kernel kernel =
      kernel_for(&in, "kernels/delta_rule/hopper_gradients.cu", "delta_gradients", HOPPER_SHARED_BYTES);
  define_gates(&kernel, &in);
  kernel.blocks = tide_min(p.chunk_count * p.key_heads, tide_gpu()->multiprocessors), kernel.threads = 3 * WARPGROUP;
  tide_launch(&kernel, &p);
}
