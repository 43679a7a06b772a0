// Chooses tiles for the wgmma kernels, and describes their inputs to the copy engine.
#include "kernels/attention/gpu.h"
#include "kernels/attention/hopper_params.h"
#include <stdlib.h>
static int64_t knob(const char *name, int64_t otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

enum { PANEL = 64, GROUP_ROWS = 64, WARPGROUP = 128, ELEMENT_BYTES = 2, BOOKKEEPING_BYTES = 3 << 10 };
enum { SECTION_BYTES = 16 << 20 }; // of the tensors that a section's tiles all walk, to fit the L2 cache

static int64_t in_panels(int64_t size) { return tide_ceil_div(size, PANEL) * PANEL; }

static bool has_plain_strides(const tide_tensor *x) {
  return !tide_repeats_elements(x) && tide_span(x) < INT64_C(1) << 38;
}

// Short sequences would leave these kernels' tiles mostly empty.
static bool suits(const attention_job *job) {
  const attention_params *p = &job->params;
  int64_t queries = p->q_offsets ? p->q_rows / tide_max(p->sequences, 1) : p->q_rows;
  return tide_gpu()->architecture == 90 && !job->force_mma && tide_is_half(job->q.dtype) && !job->bias.storage &&
         !job->mask.storage && queries > GROUP_ROWS / 2 && p->k_rows > 0 && has_plain_strides(&job->q) &&
         has_plain_strides(&job->k) && has_plain_strides(&job->v) &&
         tide_max(attention_tiles(p, false, GROUP_ROWS), attention_tiles(p, true, GROUP_ROWS)) * p->heads < INT32_MAX;
}

// The dimensions are those of `Source` in hopper.cuh. The map starts one whole length before x, which is never read.
static void describe(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t rows = x->shape[1], bytes[3];
  for (int axis = 0; axis < 3; axis++) bytes[axis] = x->shape[axis] > 1 ? x->stride[axis] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_gpu_describe_tiles(map, x->data - rows * bytes[1], (int64_t[]){x->shape[3], rows, x->shape[2], rows + 1, x->shape[0]},
                          (int64_t[]){bytes[1], bytes[2], bytes[1], bytes[0]}, (int)box_rows);
}

static void launch_resident(tide_kernel *kernel, hopper_params *h, bool by_key, int64_t tile_rows, int64_t unit_bytes) {
  const attention_params *p = &h->attention;
  int64_t entries = p->q_offsets ? 1 : p->sequences, units = entries * (by_key ? p->kv_heads : p->heads);
  int64_t sections = p->q_offsets ? 1 : tide_ceil_div(units * unit_bytes, knob("SECTION", 16) << 20);
  h->units = (unsigned)units;
  h->units_per_section = (unsigned)tide_ceil_div(units, sections);
  h->tiles_per_unit = (unsigned)(attention_tiles(p, by_key, tile_rows) / entries);
  kernel->blocks = tide_min(units * h->tiles_per_unit, tide_gpu()->multiprocessors);
  tide_launch(kernel, h);
}

bool attention_forward_hopper(const attention_job *job) {
  const attention_params *p = &job->params;
  bool needs_splits = attention_tiles(p, false, INT64_C(2) * GROUP_ROWS) * p->heads * 4 <= tide_gpu()->multiprocessors && p->k_rows >= 2048;
  if (!suits(job) || (job->splits ? job->splits > 1 : needs_splits)) return false;
  int64_t size = in_panels(p->head_size), value_size = in_panels(p->value_size), pair_bytes = (size + value_size) * ELEMENT_BYTES;
  int64_t groups = size + value_size == INT64_C(2) * PANEL && !p->dropout.key && !p->q_offsets && p->q_rows >= 2048 ? 3 : 2;
  groups = size == 64 ? knob("GROUPS", groups) : 2;
  int64_t rows = groups * GROUP_ROWS, keys = size + value_size > 320 || value_size > 128 ? 80 : 128;
  int64_t stages = size + value_size == INT64_C(2) * PANEL ? 4 : 2, q_bytes = rows * size * ELEMENT_BYTES;
  int64_t bytes = stages * keys * pair_bytes + BOOKKEEPING_BYTES, q_stages = bytes + 2 * q_bytes <= tide_gpu()->shared_bytes ? 2 : 1;

  hopper_params h = {.attention = attention_params_of(job)};
  describe(&h.q, &job->q, rows), describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys);
  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", groups), TIDE_INT("KEYS", keys),
              TIDE_INT("STAGES", stages), TIDE_INT("Q_STAGES", q_stages), TIDE_INT("TURNS", knob("TURNS", 1)));
  kernel.threads = (int)(groups + 1) * WARPGROUP, kernel.shared_bytes = (int)(bytes + q_stages * q_bytes);
  launch_resident(&kernel, &h, false, rows, tide_ceil_div(p->k_rows * pair_bytes * p->kv_heads, p->heads));
  return true;
}

bool attention_backward_hopper(const attention_job *job) {
  const attention_params *p = &job->params;
  int64_t size = in_panels(tide_max(p->head_size, p->value_size)), queries = HOPPER_BACKWARD_TILE / size;
  if (!suits(job) || !has_plain_strides(&job->grad) || job->deterministic || p->softcap > 0 || size > 128) return false;
  int64_t tiles = attention_tiles(p, false, queries), terms_floats = 2 * queries + 4; // a TileTerms
  hopper_params h = {.attention = attention_params_of(job), .query_tiles = (unsigned)tiles};
  h.terms = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p->heads, tiles, terms_floats)).data;
  h.dq_sums = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(p->heads, tiles, HOPPER_BACKWARD_TILE)).data;
  describe(&h.q, &job->q, queries), describe(&h.grad, &job->grad, queries);
  describe(&h.k, &job->k, HOPPER_BACKWARD_KEYS), describe(&h.v, &job->v, HOPPER_BACKWARD_KEYS);

  tide_kernel rows = attention_kernel(job, "kernels/attention/hopper_rows.cu", "attention_prepare");
  TIDE_DEFINE(&rows, TIDE_INT("D", size));
  rows.blocks = tiles * p->heads, rows.threads = 2 * WARPGROUP;
  tide_launch(&rows, &h);

  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_backward.cu", "attention_backward");
  int64_t stages = knob("STAGES", 2), direct = knob("DIRECT", 0);
  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("STAGES", stages), TIDE_INT("DIRECT", direct), TIDE_INT("EARLY", knob("EARLY", 1)));
  kernel.threads = 3 * WARPGROUP, kernel.shared_bytes = tide_gpu()->shared_bytes;
  // For each query: itself and its output's gradient in half precision, and its sums in f32.
  launch_resident(&kernel, &h, true, HOPPER_BACKWARD_KEYS, p->q_rows * size * 8 * (p->heads / p->kv_heads));

  rows.entry = "attention_finish";
  tide_launch(&rows, &h);
  return true;
}
