// Chooses tiles for the wgmma kernels, and describes their inputs to the copy engine.
#include "kernels/attention/hopper_params.h"
#include "kernels/attention/launch.h"

enum { PANEL = 64, WARPGROUP = 128, ELEMENT_BYTES = 2, BOOKKEEPING_BYTES = 3 << 10 };
enum { SECTION_BYTES = 20 << 20 }; // of the tensors that a section's tiles all walk, to fit the L2 cache

// The dimensions are those of `source_of` in hopper.cuh. The map starts one whole length before x, which is never read.
static void describe(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t rows = x->shape[1], bytes[3];
  for (int axis = 0; axis < 3; axis++)
    bytes[axis] = x->shape[axis] > 1 ? x->stride[axis] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, rows * bytes[1], (int64_t[]){x->shape[3], rows, x->shape[2], rows + 1, x->shape[0]},
                 (int64_t[]){bytes[1], bytes[2], bytes[1], bytes[0]}, (int)box_rows);
}

static void launch_resident(const attention_job *job, tide_kernel *kernel, hopper_params *h, bool by_key,
                            int64_t tile_rows, int64_t step, int64_t unit_bytes) {
  attention_params *p = &h->attention;
  attention_list_steps(
      job, p, attention_tiles(p, by_key, tile_rows),
      (attention_tiling){by_key, (int)tile_rows, (int)step, by_key ? p->heads / p->kv_heads : 1, 1, h->overhang});
  int64_t entries = p->queries.offsets ? 1 : p->queries.count, units = entries * (by_key ? p->kv_heads : p->heads);
  // Only tiles that differ in length gain from being sorted.
  bool uneven = job->code.visible || (p->right < ATTENTION_UNBOUNDED) != (p->left < ATTENTION_UNBOUNDED);
  int64_t sections = p->queries.offsets ? 1 : uneven ? tide_ceil_div(units * unit_bytes, SECTION_BYTES) : units;
  h->units = (unsigned)units;
  h->units_per_section = (unsigned)tide_ceil_div(units, sections);
  h->tiles_per_unit = (unsigned)(attention_tiles(p, by_key, tile_rows) / entries);
  kernel->blocks = tide_min(units * h->tiles_per_unit, tide_gpu()->multiprocessors);
  tide_launch(kernel, h);
}

void attention_hopper_forward(const attention_job *job) {
  const attention_params *p = &job->params;
  int64_t size = round_up(p->head_size, PANEL), value_size = round_up(p->value_size, PANEL),
          pair_bytes = (size + value_size) * ELEMENT_BYTES;
  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  // Narrow heads are bound by the softmax, which a third warpgroup helps to hide, if its taller tiles waste little.
  bool narrow = size == PANEL && value_size == PANEL, long_enough = p->queries.rows >= 1024;
  int64_t groups =
      narrow && long_enough && kernel.tuned && !p->dropout.key && !p->queries.offsets && !job->code.gathers ? 3 : 2;

  int64_t rows = groups * GROUP_ROWS, keys = size + value_size > 320 || value_size > 128 ? 80 : 128;
  int64_t stages = narrow ? 4 : 2, q_bytes = rows * size * ELEMENT_BYTES;
  int64_t bytes = stages * keys * pair_bytes + BOOKKEEPING_BYTES,
          q_stages = bytes + 2 * q_bytes <= HOPPER_SHARED_BYTES ? 2 : 1;

  hopper_params h = {.attention = *p};
  // Causal tiles of 192 line up with the end, so that the spare rows fall where keys are few. Those that the first two
  // tiles share are computed twice, to the same bits.
  if (groups == 3 && (p->right == 0 || job->code.visible) && p->left == ATTENTION_UNBOUNDED)
    h.overhang = (int)((rows - p->queries.rows % rows) % rows / GROUP_ROWS * GROUP_ROWS);
  describe(&h.q, &job->q, rows), describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys),
      describe(&h.out, &job->out, STRIP);

  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", groups),
              TIDE_INT("KEYS", keys), TIDE_INT("STAGES", stages), TIDE_INT("Q_STAGES", q_stages));
  kernel.threads = (int)(groups + 1) * WARPGROUP;
  tide_give_shared(&kernel, bytes + q_stages * q_bytes);
  launch_resident(job, &kernel, &h, false, rows, keys,
                  tide_ceil_div(p->keys.rows * pair_bytes * p->kv_heads, p->heads));
}

void attention_hopper_one_pass(const attention_job *job) {
  const attention_params *p = &job->params;
  int64_t size = round_up(tide_max(p->head_size, p->value_size), PANEL), queries = HOPPER_BACKWARD_TILE / size;
  int64_t tiles = attention_tiles(p, false, queries), terms_floats = HOPPER_TERMS_FLOATS(queries);
  hopper_params h = {.attention = *p, .query_tiles = (unsigned)tiles};
  h.terms = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p->heads, tiles, terms_floats)).data;
  h.dq_sums = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p->heads, tiles, HOPPER_BACKWARD_TILE)).data;
  describe(&h.q, &job->q, queries), describe(&h.grad, &job->grad, queries);
  describe(&h.k, &job->k, HOPPER_BACKWARD_KEYS), describe(&h.v, &job->v, HOPPER_BACKWARD_KEYS);
  describe(&h.dk, &job->dk, STRIP), describe(&h.dv, &job->dv, STRIP);

  attention_job any_function = *job; // these steps call neither, so they need no variant for each
  any_function.code = (attention_code){.score = job->code.score ? "return {}" : NULL};
  tide_kernel rows = attention_kernel(&any_function, "kernels/attention/hopper_rows.cu", "attention_prepare");
  TIDE_DEFINE(&rows, TIDE_INT("D", size));
  rows.blocks = tiles * p->heads, rows.threads = 2 * WARPGROUP;
  tide_launch(&rows, &h);

  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_backward.cu", "attention_backward");
  TIDE_DEFINE(&kernel, TIDE_INT("D", size));
  kernel.threads = 3 * WARPGROUP, kernel.shared_bytes = HOPPER_SHARED_BYTES;
  // For each query: itself and its output's gradient in half precision, and its sums in f32.
  launch_resident(job, &kernel, &h, true, HOPPER_BACKWARD_KEYS, queries,
                  p->queries.rows * size * 8 * (p->heads / p->kv_heads));

  rows.entry = "attention_finish";
  tide_launch(&rows, &h);
}

void attention_hopper_three_passes(const attention_job *job) {
  attention_params params = attention_prepare_rows(job, NULL), *p = &params;
  p->dq = job->params.dq;
  int64_t size = tide_max(tide_power_of_two_above(tide_max(p->head_size, p->value_size)), PANEL);
  for (int pass = PASS_DV; pass <= PASS_DQ; pass++) {
    bool by_key = pass != PASS_DQ;
    int64_t queries = by_key ? GROUP_ROWS : HOPPER_BACKWARD_KEYS, keys = by_key ? HOPPER_BACKWARD_KEYS : GROUP_ROWS;
    hopper_params h = {.attention = *p};
    describe(&h.q, &job->q, queries), describe(&h.grad, &job->grad, queries);
    describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys);
    tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_passes.cu", "attention_backward");
    TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("PASS", pass));
    kernel.threads = 3 * WARPGROUP, kernel.shared_bytes = HOPPER_SHARED_BYTES;
    int64_t group = p->heads / p->kv_heads,
            walked_rows = by_key ? p->queries.rows * group : tide_ceil_div(p->keys.rows, group);
    launch_resident(job, &kernel, &h, by_key, HOPPER_BACKWARD_KEYS, GROUP_ROWS, walked_rows * 2 * size * ELEMENT_BYTES);
  }
}
