// Chooses tiles for the wgmma kernels of backward.
#include "kernels/attention/hopper_launch.h"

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
