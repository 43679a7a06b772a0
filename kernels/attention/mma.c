// Chooses tiles for the mma.sync kernels, which run on every card from sm_80 up.
#include "kernels/attention/launch.h"
#include "kernels/elementwise/elementwise.h"

enum { COLUMN_UNIT = 32, STATIC_SHARED_BYTES = 128, MAX_SPLITS = 128, MAX_SHARERS = 4 };

static bool fits(int64_t shared_bytes) { return shared_bytes + STATIC_SHARED_BYTES <= tide_gpu()->shared_bytes; }

// Of a tile of keys and one of values. The kernels assert the sums of these against their `Shared`.
static int64_t pair_bytes(int64_t rows, int64_t size, int64_t value_size, int64_t element) {
  return tide_tile_bytes(rows, size, element) + tide_tile_bytes(rows, value_size, element);
}

// Functions need the registers that the tuned tiles would take.
static tide_kernel mma_kernel(const attention_job *job, const char *source, const char *entry) {
  tide_kernel kernel = attention_kernel(job, source, entry);
  kernel.tuned &= !job->code.score && !job->code.visible;
  return kernel;
}

// Splits the keys when the queries alone would leave much of the GPU idle.
static int64_t choose_splits(const attention_job *job, int64_t blocks, int64_t resident, int64_t least_keys) {
  const attention_params *p = &job->params;
  int64_t keys = tide_min(p->keys.rows, (int64_t)p->left + p->right + p->queries.rows),
          slots = resident * tide_gpu()->multiprocessors;
  if (job->splits) return job->splits;
  int64_t most = tide_min(tide_min(slots / blocks, keys / least_keys), MAX_SPLITS);
  return tide_power_of_two_above(most + 1) / 2 + (most == 0); // a power of two, which leaves room to spare
}

void attention_mma_forward(const attention_job *job) {
  attention_params p = job->params;
  int64_t size = round_up(p.head_size, COLUMN_UNIT), value_size = round_up(p.value_size, COLUMN_UNIT);
  bool half = tide_is_half(job->q.dtype), dropout = p.dropout.key;
  tide_kernel kernel = mma_kernel(job, "kernels/attention/mma_forward.cu", "attention_forward");

  // When decoding, the heads that share keys become rows of one tile, so that the keys are read once.
  int64_t group = p.heads / p.kv_heads;
  if (p.queries.offsets || dropout || p.queries.rows > 4L * STRIP) group = 1;
  // Two strips to a warp halve the reads of shared memory. One leaves room for more blocks, which hides the arithmetic
  // of dropout, and the starts and ends of short causal tiles.
  bool short_causal = size == 64 && p.right == 0 && p.queries.rows <= 2048;
  int64_t rows = p.queries.rows * group,
          strips = kernel.tuned && rows > 4L * STRIP && !dropout && !short_causal ? 2 : 1;
  int64_t warps = tide_min(4, tide_power_of_two_above(tide_ceil_div(rows, STRIP))), keys = half ? 64 : 32;
  if (strips == 2 && size > 64 && tide_gpu()->architecture != 90) keys = 32; // their compilers run out of registers

  int64_t bytes = 0, element = tide_dtype_size(job->q.dtype);
  for (;; *(keys > 32 || warps == 1 ? &keys : &warps) /= 2) {
    bytes = tide_tile_bytes(warps * strips * STRIP, size, element) + pair_bytes(keys, size, value_size, element);
    if (fits(bytes) || keys == STRIP) break;
  }
  int64_t tile_rows = warps * strips * STRIP;
  int64_t tiles = group > 1 ? p.queries.count * tide_ceil_div(rows, tile_rows) : attention_tiles(&p, false, tile_rows);
  int64_t blocks = tiles * p.heads / group, resident = tide_min(tide_gpu()->shared_bytes / (bytes + 1024), 8 / warps);
  // A part must read well more than it writes.
  p.splits = (int)choose_splits(job, blocks, tide_max(resident, 1), keys * warps);
  attention_list_steps(job, &p, tiles, (attention_tiling){false, (int)tile_rows, (int)keys, (int)group, (int)group, 0});

  attention_split_keys(job, &p, p.splits);
  TIDE_DEFINE(
      &kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("WARPS", warps), TIDE_INT("STRIPS", strips),
      TIDE_INT("KEYS", keys), TIDE_INT("GROUP", group), TIDE_INT("SPLIT", p.splits > 1),
      TIDE_INT("RESIDENT", kernel.tuned && size == 64 && strips == 1 && tide_gpu()->architecture <= 90 ? 4 : 1));
  kernel.blocks = blocks * p.splits, kernel.threads = (int)warps * TIDE_WARP;
  tide_give_shared(&kernel, bytes);
  tide_launch(&kernel, &p);
  attention_merge_parts(job, &p);
}

// Wide heads have more sums than a warp has registers, so this many warps take the same rows, and share the columns.
static int64_t sharers_of(int64_t columns) {
  return tide_min(tide_power_of_two_above(tide_ceil_div(columns, WIDEST_SUMS)), MAX_SHARERS);
}

static int64_t backward_bytes(int64_t own, int64_t walked, int64_t stages, int64_t size, int64_t value_size,
                              int64_t element, bool adds_dq) {
  return pair_bytes(own + stages * walked, size, value_size, element) + stages * walked * 4 * (int64_t)sizeof(float) +
         (adds_dq ? tide_tile_bytes(own, walked, element) : 0);
}

// Forward is bound by its registers. Backward is by shared memory, but only for wide f32 heads on a small card.
int64_t attention_mma_value_columns(const attention_job *job) {
  if (!job->grad.storage) return WIDEST_SUMS;
  int64_t unit = (int64_t)MAX_SHARERS * COLUMN_UNIT, size = round_up(job->params.head_size, unit);
  int64_t columns = ATTENTION_MAX_VALUE_SIZE, element = tide_dtype_size(job->q.dtype);
  while (columns > unit && !fits(backward_bytes(STRIP, STRIP, 1, size, columns, element, true))) columns -= unit;
  return columns;
}

// By key, it also adds to dq if the parameters have one.
static void launch_backward(const attention_job *job, attention_params params, bool by_key) {
  attention_params *p = &params;
  int64_t element = tide_dtype_size(job->q.dtype);
  int64_t size = round_up(p->head_size, COLUMN_UNIT), value_size = round_up(p->value_size, COLUMN_UNIT);
  int64_t sharers = sharers_of(by_key ? size + value_size : size);
  size = round_up(size, sharers * COLUMN_UNIT), value_size = round_up(value_size, sharers * COLUMN_UNIT);
  tide_kernel kernel = mma_kernel(job, "kernels/attention/mma_backward.cu", "attention_backward");

  bool roomy = element == 2 && tide_gpu()->architecture <= 90; // later cards' compilers need more registers
  int64_t strips = kernel.tuned && roomy && size == 64 ? 2 : 1, own = tide_min(128 / sharers, element == 2 ? 128 : 64);
  int64_t walked = element == 2 ? 64 : 32, stages = 2, bytes = 0;
  for (;; *(own > walked ? &own : walked > STRIP ? &walked : &stages) /= 2) {
    bytes = backward_bytes(own, walked, stages, size, value_size, element, by_key && p->dq.data);
    if (fits(bytes)) break;
  }
  int64_t warps = own / (strips * STRIP) * sharers;
  int64_t step =
      tide_min(walked, roomy && strips == 1 && (kernel.tuned || (sharers == 2 && by_key)) && !p->dropout.key ? 64 : 32);

  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("WARPS", warps),
              TIDE_INT("STRIPS", strips), TIDE_INT("SHARERS", sharers), TIDE_INT("WALKED", walked),
              TIDE_INT("STEP", step), TIDE_INT("STAGES", stages), TIDE_INT("BY_KEY", by_key),
              TIDE_INT("ADDS_DQ", by_key && p->dq.data), TIDE_INT("BIAS_GRAD", by_key && p->bias_grad.data));
  attention_list_steps(job, p, attention_tiles(p, by_key, own),
                       (attention_tiling){by_key, (int)own, (int)walked, by_key ? p->heads / p->kv_heads : 1, 1, 0});
  kernel.blocks = attention_tiles(p, by_key, own) * (by_key ? p->kv_heads : p->heads);
  kernel.threads = (int)warps * TIDE_WARP;
  tide_give_shared(&kernel, bytes);
  tide_launch(&kernel, p);
}

void attention_mma_one_pass(const attention_job *job) {
  tide_tensor sums = tide_empty_like(&job->dq, TIDE_F32);
  launch_backward(job, attention_prepare_rows(job, &sums), true);
  tide_map(&map_mul, (tide_operand[MAP_INPUTS]){{&sums, 0}, {NULL, job->params.scale}}, &job->dq);
}

void attention_mma_two_passes(const attention_job *job) {
  attention_params p = attention_prepare_rows(job, NULL);
  launch_backward(job, p, true);
  p.dq = job->params.dq;
  launch_backward(job, p, false);
}
