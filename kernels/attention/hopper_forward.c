// Chooses the tiles of Hopper's forward kernel, and their order.
#include "kernels/attention/hopper_forward.h"

#include "kernels/attention/launch.h"
#include "kernels/common/hopper.h"

enum { SUM_REGISTERS = 192, CROWDED_SUM_REGISTERS = 160 }; // of a thread's, for sums and fragments, with two warpgroups
enum { MOST_SPLITS = 64, FEW_KEYS = 1024, BOOKKEEPING_BYTES = 3 << 10 };

// A tile has a warpgroup for each 64 of its rows and each of its heads. It takes one of `splits` parts of the keys,
// `step` at a time.
typedef struct {
  int64_t rows, heads, splits, step;
} division;

static int64_t groups_of(division by) { return by.rows / GROUP_ROWS * by.heads; }

static int64_t panel_bytes(int64_t columns) { return round_up(columns, PANEL) * ELEMENT_BYTES; }

static int64_t pair_bytes(const attention_params *p) { return panel_bytes(p->head_size) + panel_bytes(p->value_size); }
static bool is_slim(const attention_params *p) { return p->head_size <= PANEL && p->value_size <= PANEL; }

static int64_t mean_length(const tide_sequences *all) {
  return tide_ceil_div(all->rows, all->offsets ? tide_max(all->count, 1) : 1);
}

// Whether some tiles have far fewer keys than others.
static bool is_triangular(const attention_params *p) {
  return (p->right < ATTENTION_UNBOUNDED) != (p->left < ATTENTION_UNBOUNDED);
}

// Options that need many registers beside the scores.
static bool is_crowded(const attention_job *job) {
  const attention_params *p = &job->params;
  return job->bias.storage || job->mask.storage || job->alibi.storage || p->softcap > 0 || p->dropout.key ||
         job->code.score || job->code.gathers;
}

// The most keys that registers and shared memory have room for, or 0 if there is none for so many warpgroups. Tiles
// with few keys take fewer at a time: they then waste less of their last step, and may leave room to stage the output.
static int64_t step_for(const attention_job *job, int64_t groups) {
  const attention_params *p = &job->params;
  int64_t bytes = pair_bytes(p), most = p->keys.rows <= 64 ? 64 : 128;
  if (groups == 3 && is_slim(p)) return tide_min(most, is_crowded(job) ? 96 : 128);
  if (groups == 3) return bytes <= 512 && p->value_size <= 96 && !is_crowded(job) ? tide_min(most, 96) : 0;
  if (bytes <= 512 && p->value_size <= 128) return most;
  if (mean_length(&p->keys) <= FEW_KEYS) return tide_min(most, bytes <= 640 && p->value_size <= 192 ? 96 : 64);
  return p->value_size > 192 || bytes > 768 ? 80 : p->value_size > 128 || p->head_size > 192 ? 96 : 128;
}

// Of the busiest multiprocessor, in units of what one more warpgroup adds to a step of 128 keys with heads of 128. The
// constants fit timings.
static double estimate_time(const attention_params *p, division by) {
  const double STEP = 1.5, TILE = 0.6, PART = 1.5, MERGE = 8, MERGED_IN_A_UNIT = 150e3;
  int64_t sequences = tide_max(p->queries.count, 1), queries = mean_length(&p->queries), keys = mean_length(&p->keys);
  int64_t strips = tide_ceil_div(queries, GROUP_ROWS) * by.heads, tiles = tide_ceil_div(queries, by.rows);
  int64_t all_tiles = sequences * p->heads / by.heads * tiles * by.splits, stride = by.step * by.splits;
  double waves = (double)all_tiles / tide_gpu()->multiprocessors, extra = by.splits > 1 ? PART : TILE;
  double longest = (double)tide_ceil_div(tide_min(keys, (int64_t)p->left + p->right + by.rows), stride) + extra;
  double shortest = longest, step_time = STEP + (double)strips / (double)tiles;
  if (is_triangular(p))
    shortest = fmin(longest, (double)(keys - tide_min(queries, keys) + by.rows) / (double)stride + extra);
  double time = ceil(waves) * shortest * step_time;
  if (shortest < longest) {
    time = fmax(time, longest * (STEP + (double)tide_min(groups_of(by), strips)));
    time = fmax(time, (waves + 0.2) * (shortest + longest) / 2 * step_time);
  }
  time *= (double)(by.step + 48) / 176 * (double)(pair_bytes(p) + 512) / 1024;
  double floats = (double)(queries * sequences) * p->heads * p->value_size * (double)by.splits;
  return by.splits > 1 ? time + MERGE + floats / MERGED_IN_A_UNIT : time;
}

// More warpgroups hide more of one another's softmax, but their taller tiles waste more rows and fill fewer blocks.
static division choose_division(const attention_job *job) {
  const attention_params *p = &job->params;
  division best = {0};
  double least = INFINITY;
  for (int shape = 0; shape < 5; shape++) {
    division by = (division[]){{64, 1}, {128, 1}, {64, 2}, {192, 1}, {64, 3}}[shape];
    by.step = step_for(job, groups_of(by));
    if (by.step == 0 || p->heads / p->kv_heads % by.heads != 0) continue;
    int64_t tiles = attention_tiles(p, false, by.rows) * p->heads / by.heads;
    int64_t useful = tide_min(2L * tide_gpu()->multiprocessors / tiles, p->keys.rows / (4 * by.step));
    int64_t most = job->splits ? job->splits : tide_max(tide_min(useful, MOST_SPLITS), 1);
    for (by.splits = tide_max(job->splits, 1); by.splits <= most; by.splits++) {
      double time = estimate_time(p, by);
      if (time < least) least = time, best = by;
    }
  }
  return best;
}

static forward_list list_tiles(const attention_job *job, division by) {
  const attention_params *p = &job->params;
  bool packed = p->queries.offsets, uneven = job->code.visible || is_triangular(p);
  int64_t entries = packed ? 1 : p->queries.count, heads = p->heads / by.heads, units = entries * heads,
          blocks = tide_gpu()->multiprocessors;
  int64_t per_unit = attention_tiles(p, false, by.rows) / entries, tiles = units * per_unit * by.splits;
  // Sorting evens out the ends only among some waves of tiles.
  int64_t last = packed ? units : uneven ? tide_min(units, tide_ceil_div(5 * blocks / 2, per_unit)) : 1;
  // Causal tiles line up with the end, so that the spare warpgroups fall where keys are few.
  int64_t spare = uneven && p->left == ATTENTION_UNBOUNDED && !packed ? per_unit * by.rows - p->queries.rows : 0;
  return (forward_list){.tiles = (unsigned)tiles,
                        .units = (unsigned)units,
                        .tiles_per_unit = tide_divisor_of(per_unit),
                        .last_units = tide_divisor_of(last),
                        .neighbours = tide_divisor_of(job->bias.storage ? entries : heads),
                        .group = tide_divisor_of(p->heads / p->kv_heads),
                        .overhang = (int)(spare / GROUP_ROWS * GROUP_ROWS),
                        .drawn = tiles > 2 * blocks};
}

void attention_hopper_forward(const attention_job *job) {
  forward_params h = {.attention = job->params};
  attention_params *p = &h.attention;
  division by = choose_division(job);
  int64_t q_bytes = panel_bytes(p->head_size), out_bytes = panel_bytes(p->value_size), keys = by.step;
  int64_t groups = groups_of(by), rows = groups * GROUP_ROWS, stages = is_slim(p) ? 4 : 2;

  int64_t bytes = stages * keys * pair_bytes(p) + rows * q_bytes + BOOKKEEPING_BYTES + (groups > 2 ? 1024 : 0);
  bool staged = by.splits == 1 && bytes + rows * out_bytes <= HOPPER_SHARED_BYTES;
  bytes += staged ? rows * out_bytes : 0;
  int64_t size = round_up(p->head_size, 16), value_size = round_up(p->value_size, staged ? 16 : 32);
  // Queries in registers spare the products a quarter of their reads of shared memory, and free their buffer at once.
  int64_t registers = value_size / 2 + keys * 3 / 4 + size / 4;
  bool in_registers = groups < 3 && registers <= (is_crowded(job) ? CROWDED_SUM_REGISTERS : SUM_REGISTERS);
  int64_t q_stages = (is_slim(p) || !in_registers) && bytes + rows * q_bytes <= HOPPER_SHARED_BYTES ? 2 : 1;
  bytes += (q_stages - 1) * rows * q_bytes;

  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", groups),
              TIDE_INT("HEADS", by.heads), TIDE_INT("KEYS", keys), TIDE_INT("STAGES", stages),
              TIDE_INT("Q_STAGES", q_stages), TIDE_INT("Q_REGISTERS", in_registers), TIDE_INT("STAGED", staged),
              TIDE_INT("INTERLEAVED", groups < 3 && !is_crowded(job)), TIDE_INT("SPLIT", by.splits > 1),
              TIDE_INT("VISIBLE_AT_ONCE", job->code.gathers ? (groups < 3 ? 8 : 3) : 1));
  tide_give_shared(&kernel, bytes);
  tide_map_heads(&h.q, &job->q, GROUP_ROWS), tide_map_heads(&h.k, &job->k, keys), tide_map_heads(&h.v, &job->v, keys);
  tide_map_heads(&h.out, &job->out, GROUP_ROWS);
  h.list = list_tiles(job, by);
  attention_list_steps(job, p, attention_tiles(p, false, by.rows),
                       (attention_tiling){false, (int)by.rows, (int)keys, (int)by.heads, 1, h.list.overhang});
  attention_split_keys(job, p, by.splits);
  kernel.blocks = tide_min(h.list.tiles, tide_gpu()->multiprocessors), kernel.threads = (int)(groups + 1) * WARPGROUP;
  tide_launch(&kernel, &h);
  attention_merge_parts(job, p);
}
