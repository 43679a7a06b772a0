// Launches the kernel for one token. It takes every input as it lies, so a step of decoding is one launch.
#include "kernels/delta_rule/gpu.h"

enum { THREADS = 128, ACROSS = 8, DOWN = THREADS / ACROSS, LEAST_ROWS = 4, MOST_ROWS = 16, VECTOR = 4 };

// [B,1,H] has the same number for every channel.
static tide_heads heads_of(const tide_tensor *x) {
  return (tide_heads){x->data, {x->stride[0], x->stride[1], x->stride[2], x->rank == 4 ? x->stride[3] : 0}};
}

static tide_dtype dtype_of(const tide_tensor *x) { return x->storage ? x->dtype : TIDE_F32; }

void delta_update_gpu(delta_job *job) {
  const recurrence *in = &job->in;
  int64_t heads = in->v.shape[2], size = in->q.shape[3], value_size = in->v.shape[3];
  bool vectors = value_size % VECTOR == 0 && tide_moves_in_vectors(&in->initial, VECTOR);
  int64_t width = vectors ? VECTOR : 1, rows = tide_max(tide_power_of_two_above(tide_ceil_div(size, DOWN)), LEAST_ROWS);
  job->out = tide_empty(TIDE_CUDA, job->out_dtype, 4, in->v.shape);
  delta_update_params p = {.sequences = in->sequences,
                           .q = heads_of(&in->q),
                           .k = heads_of(&in->k),
                           .v = heads_of(&in->v),
                           .beta = heads_of(&in->beta),
                           .decay = heads_of(&in->decay),
                           .initial = heads_of(&in->initial),
                           .final = heads_of(&in->final),
                           .out = job->out.data,
                           .heads = (int)heads,
                           .group = (int)(heads / in->q.shape[2]),
                           .size = (int)size,
                           .value_size = (int)value_size,
                           .slices = (int)tide_ceil_div(value_size, ACROSS * width),
                           .scale = (float)in->scale,
                           .corrects = job->corrects,
                           .unit = in->unit};
  tide_kernel kernel = {"kernels/delta_rule/update.cu",
                        "delta_update",
                        {TIDE_TYPE("T", in->q.dtype), TIDE_TYPE("Beta", dtype_of(&in->beta)),
                         TIDE_TYPE("Decay", dtype_of(&in->decay)), TIDE_TYPE("Out", job->out_dtype),
                         TIDE_INT("THREADS", THREADS), TIDE_INT("ACROSS", ACROSS), TIDE_INT("WIDTH", width),
                         TIDE_INT("ROWS", tide_min(rows, MOST_ROWS)), TIDE_INT("BANDED", rows > MOST_ROWS)},
                        .blocks = in->sequences.count * heads * p.slices,
                        .threads = THREADS,
                        .tuned = true};
  tide_launch(&kernel, &p);
}
