// The steps of attention on the GPU, around the main kernels of either family.
#include "kernels/attention/gpu.h"

tide_kernel attention_kernel(const attention_job *job, const char *source, const char *entry) {
  const attention_params *p = &job->params;
  bool plain = !job->bias.storage && !job->mask.storage && !job->alibi.storage && p->softcap == 0;
  return (tide_kernel){source,
                       entry,
                       {TIDE_TYPE("T", job->q.dtype), TIDE_INT("PACKED", p->q_offsets != NULL),
                        TIDE_INT("HAS_BIAS", job->bias.storage != NULL), TIDE_TYPE("BIAS", job->bias.dtype),
                        TIDE_INT("MASK", job->mask.storage != NULL), TIDE_INT("ALIBI", job->alibi.storage != NULL),
                        TIDE_INT("SOFTCAP", p->softcap > 0), TIDE_INT("DROPOUT", p->dropout.key != NULL),
                        TIDE_INT("PRESCALED", !plain || (float)p->scale < 1e-30F)},
                       .tuned = plain && tide_is_half(job->q.dtype) && p->head_size == p->value_size &&
                                (p->head_size == 64 || p->head_size == 128)};
}

int64_t attention_tiles(const attention_params *p, bool by_key, int64_t rows) {
  int64_t length = by_key ? p->k_rows : p->q_rows;
  return p->q_offsets ? length / rows + p->sequences + 1 : p->sequences * tide_ceil_div(length, rows);
}

void tide_attention_forward_gpu(const attention_job *job) {
  if (!attention_forward_hopper(job)) attention_forward_mma(job);
}

static void launch_over_queries(const attention_job *job, const char *entry, const attention_params *p) {
  int64_t vectors = tide_max(p->head_size, p->value_size) * tide_dtype_size(job->q.dtype) / TIDE_VECTOR_BYTES;
  int64_t team = tide_min(tide_power_of_two_above(vectors), TIDE_WARP);
  tide_kernel kernel = {"kernels/attention/rows.cu",
                        entry,
                        {TIDE_TYPE("T", job->q.dtype), TIDE_INT("TEAM", team)},
                        .blocks = tide_ceil_div(tide_count(&job->statistics) / 2 * team, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, p);
}

// The pass by key gives dk and dv. It also adds each block's share of dq to f32 sums, in any order; or, to be
// deterministic, leaves dq to a second pass, by query.
void tide_attention_backward_gpu(const attention_job *job) {
  if (attention_backward_hopper(job)) return;
  attention_job summing = *job;
  summing.dq = job->deterministic ? (tide_tensor){0} : tide_empty_like(&job->q, TIDE_F32);
  summing.params.row_terms = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(tide_count(&job->statistics), 2)).data;
  attention_params p = attention_params_of(&summing);
  launch_over_queries(job, "attention_prepare", &p);
  attention_backward_mma(job, &p, true);
  if (!job->deterministic) {
    tide_copy(&job->dq, &summing.dq);
    return;
  }
  summing.dq = job->dq;
  p = attention_params_of(&summing);
  attention_backward_mma(job, &p, false);
}
