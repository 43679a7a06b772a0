// What the launches of both kernel families share.
#include "kernels/attention/launch.h"

enum { LIST_ENTRIES = 1 << 24, LEAST_ROOM = 32 }; // these keep the lists' memory linear in the length

// How many neighbouring keys' biases one load can take, or 0 with no bias.
static int bias_width(const attention_job *job) {
  if (!job->bias.storage) return 0;
  return !job->params.queries.offsets && tide_moves_in_vectors(&job->bias, 2) ? 2 : 1;
}

tide_kernel attention_kernel(const attention_job *job, const char *source, const char *entry) {
  const attention_params *p = &job->params;
  bool plain = !job->bias.storage && !job->alibi.storage && p->softcap == 0;
  const attention_code *code = &job->code;
  tide_kernel kernel = {source,
                        entry,
                        {TIDE_TYPE("T", job->q.dtype), TIDE_INT("PACKED", p->queries.offsets != NULL),
                         TIDE_INT("BIAS_WIDTH", bias_width(job)), TIDE_TYPE("BIAS", job->bias.dtype),
                         TIDE_INT("MASK", job->mask.storage != NULL), TIDE_INT("ALIBI", job->alibi.storage != NULL),
                         TIDE_INT("SOFTCAP", p->softcap > 0), TIDE_INT("DROPOUT", p->dropout.key != NULL),
                         TIDE_INT("PRESCALED", !plain || code->score || (float)p->scale < 1e-30F)},
                        .tuned = plain && !job->mask.storage && tide_is_half(job->q.dtype) &&
                                 p->head_size == p->value_size && (p->head_size == 64 || p->head_size == 128)};
  TIDE_DEFINE(&kernel, TIDE_INT("SCORE", code->score != NULL), TIDE_INT("SCORE_DERIVATIVE", code->has_derivative),
              TIDE_INT("VISIBLE", code->visible != NULL), TIDE_INT("SINKS", p->sinks && !job->grad.storage),
              TIDE_INT("PAGE", p->pages.size), TIDE_TEXT("SCORE_CODE", code->score ? code->score : "return {}"),
              TIDE_TEXT("VISIBLE_CODE", code->visible ? code->visible : "return true"));
  return kernel;
}

void attention_list_steps(const attention_job *job, attention_params *p, int64_t tiles, attention_tiling tiling) {
  if (!job->code.visible) return;
  int64_t heads = job->code.by_head ? p->heads / tiling.heads : 1, lists = tiles * heads;
  int64_t steps = (tiling.by_key ? p->queries.rows : p->keys.rows) / tiling.step + 2;
  int64_t room = tide_min(steps, tide_max(LIST_ENTRIES / lists, LEAST_ROOM));
  if (lists * (room + 1) > INT32_MAX) tide_fail("the input is too large for visible: it has %" PRId64 " tiles", lists);
  p->step_lists = (attention_step_lists){(int32_t *)tide_empty(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(lists, room + 1)).data,
                                         (int)heads, (int)room};
  if (!job->code.by_head) tiling.heads = 1;
  // Only these constants matter to it, so one variant serves every dtype, kernel and pass.
  attention_job bare = {
      .params.queries = p->queries, .q.dtype = TIDE_F32, .mask = job->mask, .code.visible = job->code.visible};
  tide_kernel kernel = attention_kernel(&bare, "kernels/attention/step_lists.cu", "attention_list_steps");
  TIDE_DEFINE(&kernel, TIDE_TEXT("BOUNDS_CODE", job->code.bounds));
  kernel.blocks = lists, kernel.threads = TIDE_THREADS;
  tide_launch(&kernel, &(step_lists_params){*p, tiling});
}

void attention_split_keys(const attention_job *job, attention_params *p, int64_t splits) {
  p->splits = (int)splits;
  if (splits == 1) return;
  const int64_t *shape = job->out.shape;
  tide_tensor parts = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(splits, shape[0], shape[1], shape[2], shape[3]));
  tide_tensor part = tide_select(&parts, 0, 0);
  p->out = attention_rows_of(&part), p->lse = NULL;
  p->statistics = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(splits, tide_count(&job->statistics))).data;
}

void attention_merge_parts(const attention_job *job, const attention_params *parts) {
  if (parts->splits == 1) return;
  attention_params whole = job->params;
  whole.splits = parts->splits, whole.grad = parts->out, whole.row_terms = parts->statistics;
  tide_kernel kernel = attention_kernel(job, "kernels/attention/combine.cu", "attention_combine");
  TIDE_DEFINE(&kernel, TIDE_INT("DV", round_up(whole.value_size, 4L * TIDE_WARP)));
  kernel.blocks = tide_count(&job->statistics) / 2;
  kernel.threads =
      (int)tide_min(tide_ceil_div(whole.splits, ATTENTION_PARTS_AT_ONCE), ATTENTION_COMBINE_WARPS) * TIDE_WARP;
  tide_launch(&kernel, &whole);
}

attention_params attention_prepare_rows(const attention_job *job, const tide_tensor *dq_sums) {
  int64_t queries = tide_count(&job->statistics) / 2;
  attention_params p = job->params;
  p.row_terms = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(queries, 4)).data;
  p.dq = dq_sums ? attention_rows_of(dq_sums) : (attention_rows){0};
  int64_t vectors = tide_max(p.head_size, p.value_size) * tide_dtype_size(job->q.dtype) / TIDE_VECTOR_BYTES;
  int64_t lanes = tide_min(tide_power_of_two_above(vectors), TIDE_WARP);
  tide_kernel kernel = {"kernels/attention/rows.cu",
                        "attention_prepare",
                        {TIDE_TYPE("T", job->q.dtype), TIDE_INT("LANES", lanes)},
                        .blocks = tide_ceil_div(queries * lanes, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, &p);
  return p;
}
