// The steps of attention on the GPU, around the main kernels of either family.
#include "kernels/attention/gpu.h"
#include "kernels/elementwise/elementwise.h"

enum { ROUTE_ENTRIES = 1 << 24, LEAST_ROOM = 32 }; // these keep the routes' memory linear in the length

// How many neighbouring keys' biases one load can take, or 0 with no bias.
static int bias_width(const attention_job *job) {
  if (!job->bias.storage) return 0;
  return !job->params.q_offsets && tide_moves_in_vectors(&job->bias, 2) ? 2 : 1;
}

tide_kernel attention_kernel(const attention_job *job, const char *source, const char *entry) {
  const attention_params *p = &job->params;
  bool plain = !job->bias.storage && !job->mask.storage && !job->alibi.storage && p->softcap == 0;
  const attention_code *code = &job->code;
  tide_kernel kernel = {source,
                        entry,
                        {TIDE_TYPE("T", job->q.dtype), TIDE_INT("PACKED", p->q_offsets != NULL),
                         TIDE_INT("BIAS_WIDTH", bias_width(job)), TIDE_TYPE("BIAS", job->bias.dtype),
                         TIDE_INT("MASK", job->mask.storage != NULL), TIDE_INT("ALIBI", job->alibi.storage != NULL),
                         TIDE_INT("SOFTCAP", p->softcap > 0), TIDE_INT("DROPOUT", p->dropout.key != NULL),
                         TIDE_INT("PRESCALED", !plain || code->score || (float)p->scale < 1e-30F)},
                        .tuned = plain && tide_is_half(job->q.dtype) && p->head_size == p->value_size &&
                                 (p->head_size == 64 || p->head_size == 128)};
  TIDE_DEFINE(&kernel, TIDE_INT("SCORE", code->score != NULL), TIDE_INT("SCORE_BENDS", code->bends),
              TIDE_INT("VISIBLE", code->visible != NULL),
              TIDE_TEXT("SCORE_CODE", code->score ? code->score : "return {}"),
              TIDE_TEXT("VISIBLE_CODE", code->visible ? code->visible : "return true"));
  return kernel;
}

void attention_find_routes(const attention_job *job, attention_params *p, int64_t tiles, attention_tiling tiling) {
  if (!job->code.visible) return;
  int64_t heads = job->code.by_head ? p->heads / tiling.heads : 1, routes = tiles * heads;
  int64_t steps = (tiling.by_key ? p->q_rows : p->k_rows) / tiling.step + 2;
  int64_t room = tide_min(steps, tide_max(ROUTE_ENTRIES / routes, LEAST_ROOM));
  if (routes * (room + 1) > INT32_MAX)
    tide_fail("the input is too large for visible: it has %" PRId64 " tiles", routes);
  p->routes = (attention_routes){(int32_t *)tide_empty(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(routes, room + 1)).data,
                                 (int)heads, (int)room};
  if (!job->code.by_head) tiling.heads = 1;
  // Only these constants matter to it, so one variant serves every dtype, kernel and pass.
  attention_job bare = {.params.q_offsets = p->q_offsets, .q.dtype = TIDE_F32, .code.visible = job->code.visible};
  tide_kernel kernel = attention_kernel(&bare, "kernels/attention/routes.cu", "attention_find_routes");
  TIDE_DEFINE(&kernel, TIDE_TEXT("BOUNDS_CODE", job->code.bounds));
  kernel.blocks = routes, kernel.threads = TIDE_THREADS;
  tide_launch(&kernel, &(routes_params){*p, tiling});
}

int64_t attention_tiles(const attention_params *p, bool by_key, int64_t rows) {
  int64_t length = by_key ? p->k_rows : p->q_rows;
  return p->q_offsets ? length / rows + p->sequences + 1 : p->sequences * tide_ceil_div(length, rows);
}

// Notes which cells of the mask show anything, so that the kernels can skip the tiles that it hides.
static void survey_mask(attention_job *job) {
  int64_t distinct[4], whole[4];
  for (int axis = 0; axis < 4; axis++) {
    whole[axis] = tide_ceil_div(job->mask.shape[axis], axis < 2 ? 1 : ATTENTION_MASK_CELL);
    distinct[axis] = job->mask.stride[axis] == 0 ? tide_min(whole[axis], 1) : whole[axis];
  }
  tide_tensor cells = tide_empty(TIDE_CUDA, TIDE_BOOL, 4, distinct);
  tide_try_expand(&cells, 4, whole, &job->mask_cells);
  survey_params params = {attention_params_of(job).mask,
                          (bool *)cells.data,
                          distinct[1],
                          distinct[2],
                          distinct[3],
                          job->params.q_rows,
                          job->params.k_rows};
  tide_kernel kernel = {"kernels/attention/survey.cu", "attention_survey", .blocks = tide_count(&cells),
                        .threads = TIDE_WARP};
  tide_launch(&kernel, &params);
}

// Fills in the RowTerms, and clears dq if the job has one.
static void prepare_rows(attention_job *job) {
  int64_t queries = tide_count(&job->statistics) / 2;
  job->params.row_terms = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(queries, 4)).data;
  attention_params p = attention_params_of(job);
  int64_t vectors = tide_max(p.head_size, p.value_size) * tide_dtype_size(job->q.dtype) / TIDE_VECTOR_BYTES;
  int64_t team = tide_min(tide_power_of_two_above(vectors), TIDE_WARP);
  tide_kernel kernel = {"kernels/attention/rows.cu",
                        "attention_prepare",
                        {TIDE_TYPE("T", job->q.dtype), TIDE_INT("TEAM", team)},
                        .blocks = tide_ceil_div(queries * team, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, &p);
}

// The quickest backward makes all three gradients in one pass by key, adding up dq in f32 in any order. Otherwise dq
// has a pass of its own, by query, and no sum depends on timing.
static void backward(attention_job *job) {
  bool hopper = attention_suits_hopper(job);
  if (hopper && attention_backward_hopper(job)) return;
  hopper &= !job->bias.storage; // its passes make no gradient for one
  tide_tensor dq = job->dq;
  bool one_pass = !hopper && !job->deterministic;
  job->dq = one_pass ? tide_empty_like(&dq, TIDE_F32) : (tide_tensor){0};
  prepare_rows(job);
  if (!hopper) attention_backward_mma(job, true);
  if (one_pass) tide_map(&map_mul, (tide_operand[MAP_INPUTS]){{&job->dq, 0}, {NULL, job->params.scale}}, &dq);
  job->dq = dq;
  if (hopper)
    attention_passes_hopper(job);
  else if (!one_pass)
    attention_backward_mma(job, false);
}

void tide_attention_gpu(attention_job *job) {
  if (job->mask.storage) survey_mask(job);
  if (job->grad.storage)
    backward(job);
  else if (!attention_suits_hopper(job) || !attention_forward_hopper(job))
    attention_forward_mma(job);
}
