// Chooses the kernels for a checked job.
#include "kernels/attention/launch.h"
#include "kernels/common/hopper.h"
#include "kernels/elementwise/elementwise.h"

typedef void attention_launcher(const attention_job *job);

static bool suits_hopper(const attention_job *job) {
  const attention_params *p = &job->params;
  // Forward's tiles are of queries and backward's of keys. With few rows they would be mostly empty.
  int64_t rows = tide_max(p->queries.rows, job->grad.storage ? p->keys.rows : 0);
  int64_t mean_rows = rows / (p->queries.offsets ? tide_max(p->queries.count, 1) : 1);
  int64_t tiles = tide_max(attention_tiles(p, false, GROUP_ROWS), attention_tiles(p, true, GROUP_ROWS));
  return tide_on_hopper() && !job->force_mma && tide_max(p->head_size, p->value_size) <= WIDEST_SUMS &&
         tide_is_half(job->q.dtype) && mean_rows > GROUP_ROWS / 2 && p->queries.rows > 0 && p->keys.rows > 0 &&
         tiles * p->heads < INT32_MAX && tide_has_plain_strides(&job->q) && tide_has_plain_strides(&job->k) &&
         tide_has_plain_strides(&job->v) && tide_has_plain_strides(&job->grad);
}

static attention_launcher *choose_forward(const attention_job *job) {
  return suits_hopper(job) ? attention_hopper_forward : attention_mma_forward;
}

// One pass by key is quickest, but adds up dq in any order. With a second pass for dq, no sum depends on timing.
static attention_launcher *choose_backward(const attention_job *job) {
  if (suits_hopper(job)) return attention_hopper_backward;
  return job->deterministic ? attention_mma_two_passes : attention_mma_one_pass;
}

// Room for an element for each `queries` x `keys` of the mask. It repeats where the mask does.
static tide_tensor like_mask(const tide_tensor *mask, tide_dtype dtype, int64_t queries, int64_t keys,
                             int64_t distinct[4]) {
  int64_t whole[] = {mask->shape[0], mask->shape[1], tide_ceil_div(mask->shape[2], queries),
                     tide_ceil_div(mask->shape[3], keys)};
  for (int axis = 0; axis < 4; axis++) distinct[axis] = mask->stride[axis] ? whole[axis] : tide_min(whole[axis], 1);
  tide_tensor dense = tide_empty(TIDE_CUDA, dtype, 4, distinct), expanded;
  tide_try_expand(&dense, 4, whole, &expanded);
  return expanded;
}

// Makes the mask a part of `visible`, so that the kernels skip the steps that it hides, and read it only in mixed ones.
static void pack_mask(attention_job *job) {
  attention_params *p = &job->params;
  int64_t distinct[4];
  tide_tensor by_query = like_mask(&job->mask, TIDE_I32, 1, ATTENTION_MASK_CELL, distinct), by_key = {0};
  if (job->grad.storage) by_key = like_mask(&job->mask, TIDE_I32, ATTENTION_MASK_CELL, 1, distinct);
  tide_tensor cells = like_mask(&job->mask, TIDE_U8, ATTENTION_MASK_CELL, ATTENTION_MASK_CELL, distinct);
  p->packed_mask =
      (attention_packed_mask){attention_grid_of(&cells), attention_grid_of(&by_query), attention_grid_of(&by_key)};
  int64_t count = distinct[0] * distinct[1] * distinct[2] * distinct[3];
  tide_kernel kernel = {"kernels/attention/mask_cells.cu", "attention_mask_cells",
                        .blocks = tide_ceil_div(count * TIDE_WARP, TIDE_THREADS), .threads = TIDE_THREADS};
  tide_launch(&kernel, &(mask_cells_params){p->mask, p->packed_mask, count, distinct[1], distinct[2], distinct[3],
                                            p->queries.rows, p->keys.rows});
  if (!job->code.visible) job->code.visible = "return true", job->code.bounds = "return exactly(1)";
  job->code.by_head |= distinct[1] > 1;
}

static void narrow_values(tide_tensor *x, attention_rows *rows, int64_t first, int64_t columns) {
  if (x->storage) *x = tide_narrow(x, 3, first, columns), *rows = attention_rows_of(x);
}

// Each column of the values gives its own column of the output, and its own term in the gradients of the scores.
static void launch_in_slices(const attention_job *job, int64_t width) {
  for (int64_t first = 0; first < job->params.value_size; first += width) {
    attention_job slice = *job;
    attention_params *p = &slice.params;
    p->value_size = (int)tide_min(width, p->value_size - first);
    narrow_values(&slice.v, &p->v, first, p->value_size), narrow_values(&slice.out, &p->out, first, p->value_size);
    narrow_values(&slice.dv, &p->dv, first, p->value_size), narrow_values(&slice.grad, &p->grad, first, p->value_size);
    bool adds = first > 0 && job->grad.storage;
    if (adds) {
      slice.dq = tide_empty_like(&job->dq, job->dq.dtype), slice.dk = tide_empty_like(&job->dk, job->dk.dtype);
      p->dq = attention_rows_of(&slice.dq), p->dk = attention_rows_of(&slice.dk), p->lse_grad = NULL;
    }
    (job->grad.storage ? choose_backward(&slice) : choose_forward(&slice))(&slice);
    if (!adds) continue;
    tide_map(&map_add, (tide_operand[MAP_INPUTS]){{&job->dq, 0}, {&slice.dq, 0}}, &job->dq);
    tide_map(&map_add, (tide_operand[MAP_INPUTS]){{&job->dk, 0}, {&slice.dk, 0}}, &job->dk);
  }
}

void tide_attention_gpu(attention_job *job) {
  if (job->mask.storage && job->params.keys.rows > 0) pack_mask(job);
  launch_in_slices(job, attention_mma_value_columns(job));
}
