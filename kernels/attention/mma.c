// Chooses tiles for the mma.sync kernels, which run on every card from sm_80 up.
#include "kernels/attention/launch.h"
#include "kernels/elementwise/elementwise.h"

enum { COLUMN_UNIT = 32, STATIC_SHARED_BYTES = 128, MAX_SPLITS = 128, MAX_SHARERS = 4, BLOCK_WARPS = 4 };
enum { LINE_BYTES = 128, STEP_BYTES = 32 << 10 }; // of memory; of the keys and values in a step of decoding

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

// A block of the forward kernel, as its header describes.
typedef struct {
  int64_t size, value_size, strips, row_warps, key_warps, keys, bytes;
} forward_tile;

static forward_tile choose_tile(const attention_job *job, int64_t rows, bool tuned) {
  const attention_params *p = &job->params;
  int64_t element = tide_dtype_size(job->q.dtype);
  int64_t row_warps = tide_min(BLOCK_WARPS, tide_power_of_two_above(tide_ceil_div(rows, STRIP)));
  int64_t unit = row_warps < BLOCK_WARPS ? LINE_BYTES / element : COLUMN_UNIT; // swizzled rows are whole lines
  forward_tile t = {round_up(p->head_size, unit), round_up(p->value_size, unit), 1, row_warps,
                    BLOCK_WARPS / row_warps,      element == 2 ? 64 : 32};
  // Two strips to a warp halve the reads of shared memory. One leaves room for more blocks, which hides the arithmetic
  // of dropout, and the starts and ends of short causal tiles.
  bool short_causal = t.size == 64 && p->right == 0 && p->queries.rows <= 2048;
  if (tuned && rows > 4L * STRIP && !p->dropout.key && !short_causal) t.strips = 2;
  // Other cards' compilers lack the registers, as does the code for pages.
  if (t.strips == 2 && t.size > 64 && (tide_gpu()->architecture != 90 || p->pages.table)) t.keys = 32;
  if (t.key_warps > 1) { // small steps start sooner, and large ones keep more in flight
    int64_t in_pages = p->keys.count * p->keys.rows * p->kv_heads * p->head_size; // a pool may hold far more
    bool streams =
        (p->pages.table ? in_pages : tide_count(&job->k)) * element > 4L * STEP_BYTES * tide_gpu()->multiprocessors;
    int64_t fitting = (streams ? 2 : 1) * (int64_t)STEP_BYTES / ((t.size + t.value_size) * element);
    t.keys = tide_max(tide_min(tide_power_of_two_above(fitting + 1) / 2, 128), STRIP * t.key_warps);
  }
  for (;; t.key_warps = tide_min(t.key_warps, t.keys / STRIP)) {
    t.bytes = tide_tile_bytes(t.row_warps * t.strips * STRIP, t.size, element) +
              pair_bytes(t.keys, t.size, t.value_size, element);
    if (fits(t.bytes) || t.keys == STRIP) break;
    *(t.keys > 32 || t.row_warps == 1 ? &t.keys : &t.row_warps) /= 2;
  }
  int64_t merged_rows = (t.key_warps - 1) * t.row_warps * STRIP;
  t.bytes = tide_max(t.bytes, merged_rows * (t.value_size + 8) * (int64_t)sizeof(float));
  return t;
}

// The count of parts that takes least time, by an estimate in one block's steps. The busiest multiprocessor counts
// most, though it gets some of the bandwidth that the others leave.
static int64_t choose_splits(const attention_job *job, const forward_tile *t, int64_t blocks, int64_t rows) {
  const double START = 0.3, BUSIEST = 0.35, LATE_BLOCKS = 0.4, FILLING_BYTES = 64 << 10, MERGE_BYTES = 192 << 10;
  const attention_params *p = &job->params;
  int64_t steps = tide_ceil_div(tide_min(p->keys.rows, (int64_t)p->left + p->right + p->queries.rows), t->keys);
  int64_t by_registers = t->key_warps == 1 || t->value_size * t->keys > 128L * 64 ? 2 : t->size > 64 ? 3 : 4;
  double resident = (double)tide_max(tide_min(tide_gpu()->shared_bytes / (t->bytes + 1024), by_registers), 1);
  double bytes = (double)t->bytes, filling = fmin(resident, fmax(1.2, FILLING_BYTES / bytes)), least = INFINITY;
  double results = (double)(2 * rows * t->value_size) * sizeof(float) / bytes; // written, and read again
  int64_t best = 1;
  for (int64_t parts = 1; parts <= tide_min(steps, MAX_SPLITS); parts++) {
    double mean = (double)(blocks * parts) / tide_gpu()->multiprocessors, own = (double)tide_ceil_div(steps, parts);
    double load = fmax(mean + BUSIEST * (ceil(mean) - mean), fmax(filling, mean < 2 ? ceil(mean) : 0));
    double time = parts == 1
                      ? load * (own + START)
                      : (load + (mean > resident ? LATE_BLOCKS : 0)) * (own + START + results) + MERGE_BYTES / bytes;
    if (time < least) least = time, best = parts;
    if (mean > 2 * resident) break;
  }
  return best;
}

void attention_mma_forward(const attention_job *job) {
  attention_params p = job->params;
  tide_kernel kernel = mma_kernel(job, "kernels/attention/mma_forward.cu", "attention_forward");
  // When decoding, the heads that share keys become rows of one tile, so that the keys are read once.
  int64_t group = p.queries.offsets || p.dropout.key || p.queries.rows > 4L * STRIP ? 1 : p.heads / p.kv_heads;
  int64_t rows = p.queries.rows * group;
  forward_tile t = choose_tile(job, rows, kernel.tuned);
  int64_t tile_rows = t.row_warps * t.strips * STRIP, warps = t.row_warps * t.key_warps;
  int64_t tiles = group > 1 ? p.queries.count * tide_ceil_div(rows, tile_rows) : attention_tiles(&p, false, tile_rows);
  int64_t blocks = tiles * p.heads / group;
  p.splits = (int)(job->splits ? job->splits : choose_splits(job, &t, blocks, tide_min(rows, tile_rows)));
  attention_list_steps(job, &p, tiles,
                       (attention_tiling){false, (int)tile_rows, (int)t.keys, (int)group, (int)group, 0});

  attention_split_keys(job, &p, p.splits);
  bool crowded = (p.pages.table && p.splits > 1 && t.key_warps == 1) ||
                 t.key_warps == 2; // too much for a quarter of the registers
  bool is_small = kernel.tuned && t.size == 64 && t.strips == 1 && !crowded && tide_gpu()->architecture <= 90;
  TIDE_DEFINE(&kernel, TIDE_INT("D", t.size), TIDE_INT("DV", t.value_size), TIDE_INT("WARPS", warps),
              TIDE_INT("KEY_WARPS", t.key_warps), TIDE_INT("STRIPS", t.strips), TIDE_INT("KEYS", t.keys),
              TIDE_INT("GROUP", group), TIDE_INT("SPLIT", p.splits > 1), TIDE_INT("RESIDENT", is_small ? 4 : 1));
  kernel.blocks = blocks * p.splits, kernel.threads = (int)warps * TIDE_WARP;
  tide_give_shared(&kernel, t.bytes);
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
  // These take every register, and may spill a few words.
  bool is_full = strips == 2 || (step == 64 && size > 64);
  if (is_full && (p->dropout.key || tide_gpu()->architecture < 90)) kernel.tuned = false;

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
