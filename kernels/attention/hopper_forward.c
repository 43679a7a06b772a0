// Chooses the tiles of Hopper's forward kernel, and their order.
#include "kernels/attention/hopper_forward.h"

#include "kernels/attention/hopper_launch.h"

enum { SUM_REGISTERS = 192, MOST_SPLITS = 64 }; // of a thread's, those for sums and fragments, with two warpgroups

// A tile has a warpgroup for each 64 of its rows and each of its heads, and one of `splits` parts of the keys.
typedef struct {
  int64_t rows, heads, splits;
} division;

static int64_t groups_of(division by) { return by.rows / GROUP_ROWS * by.heads; }

static int64_t panel_bytes(int64_t columns) { return round_up(columns, PANEL) * ELEMENT_BYTES; }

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

// Of the busiest multiprocessor, in units of what one more warpgroup adds to a step. The constants fit timings.
static double estimate_time(const attention_params *p, division by, int64_t step) {
  const double STEP = 1.5, TILE = 0.6, PART = 1.5, MERGE = 8, MERGED_IN_A_UNIT = 150e3;
  int64_t sequences = tide_max(p->queries.count, 1), sharing = p->queries.offsets ? sequences : 1;
  int64_t queries = tide_ceil_div(p->queries.rows, sharing), keys = tide_ceil_div(p->keys.rows, sharing);
  int64_t strips = tide_ceil_div(queries, GROUP_ROWS) * by.heads, tiles = tide_ceil_div(queries, by.rows);
  int64_t reach = tide_min(keys, (int64_t)p->left + p->right + by.rows), unit_tiles = tiles * by.splits;
  int64_t units = sequences * p->heads / by.heads;
  double longest = (double)tide_ceil_div(reach, step * by.splits), extra = by.splits > 1 ? PART : TILE;
  double waves = (double)(units * unit_tiles) / tide_gpu()->multiprocessors;
  double step_time = STEP + (double)strips / (double)tiles, time = ceil(waves) * (longest + extra) * step_time;
  if (is_triangular(p)) {
    double mean_keys = (double)keys - (double)(tide_min(queries, keys) - by.rows) / 2;
    double mean = fmin(longest, mean_keys / (double)(step * by.splits));
    time = fmax((longest + extra) * (STEP + (double)tide_min(groups_of(by), strips)),
                (waves + 0.2) * (mean + extra) * step_time);
  }
  double floats = (double)(queries * sequences) * p->heads * p->value_size * (double)by.splits;
  return by.splits > 1 ? time + MERGE + floats / MERGED_IN_A_UNIT : time;
}

// More warpgroups hide more of one another's softmax, but their taller tiles waste more rows and fill fewer blocks.
static division choose_division(const attention_job *job, int64_t most_groups, int64_t step) {
  const attention_params *p = &job->params;
  division best = {0};
  double least = INFINITY;
  for (int shape = 0; shape < 5; shape++) {
    division by = (division[]){{64, 1}, {128, 1}, {64, 2}, {192, 1}, {64, 3}}[shape];
    if (groups_of(by) > most_groups || p->heads / p->kv_heads % by.heads != 0) continue;
    int64_t tiles = attention_tiles(p, false, by.rows) * p->heads / by.heads;
    int64_t useful = tide_min(2L * tide_gpu()->multiprocessors / tiles, p->keys.rows / (4 * step));
    int64_t most = job->splits ? job->splits : tide_max(tide_min(useful, MOST_SPLITS), 1);
    for (by.splits = tide_max(job->splits, 1); by.splits <= most; by.splits++) {
      double time = estimate_time(p, by, step);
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
  int64_t q_bytes = panel_bytes(p->head_size), out_bytes = panel_bytes(p->value_size), row_bytes = q_bytes + out_bytes;
  bool slim = row_bytes == 256, crowded = is_crowded(job);
  // The most that shared memory has room for. Only slim heads leave registers for a third warpgroup.
  int64_t keys = p->keys.rows <= 64                     ? 64
                 : row_bytes <= 512 && out_bytes <= 256 ? 128
                 : row_bytes <= 640 && out_bytes <= 384 ? 96
                                                        : 80;
  division by = choose_division(job, slim && !crowded ? 3 : 2, keys);
  int64_t groups = groups_of(by), rows = groups * GROUP_ROWS, stages = slim ? 4 : 2;

  int64_t bytes = stages * keys * row_bytes + rows * q_bytes + BOOKKEEPING_BYTES + (groups > 2 ? 1024 : 0);
  bool staged = by.splits == 1 && bytes + rows * out_bytes <= HOPPER_SHARED_BYTES;
  bytes += staged ? rows * out_bytes : 0;
  int64_t size = round_up(p->head_size, 16), value_size = round_up(p->value_size, staged ? 16 : 32);
  bool roomy = groups < 3 && !crowded;
  bool in_registers = roomy && value_size / 2 + keys * 3 / 4 + size / 4 <= SUM_REGISTERS; // which spares shared memory
  int64_t q_stages = (slim || !in_registers) && bytes + rows * q_bytes <= HOPPER_SHARED_BYTES ? 2 : 1;
  bytes += (q_stages - 1) * rows * q_bytes;

  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", groups),
              TIDE_INT("HEADS", by.heads), TIDE_INT("KEYS", keys), TIDE_INT("STAGES", stages),
              TIDE_INT("Q_STAGES", q_stages), TIDE_INT("Q_REGISTERS", in_registers), TIDE_INT("STAGED", staged),
              TIDE_INT("INTERLEAVED", roomy), TIDE_INT("SPLIT", by.splits > 1),
              TIDE_INT("VISIBLE_AT_ONCE", job->code.gathers ? 4 : 1));
  tide_give_shared(&kernel, bytes);
  describe(&h.q, &job->q, GROUP_ROWS), describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys);
  describe(&h.out, &job->out, GROUP_ROWS);
  h.list = list_tiles(job, by);
  attention_list_steps(job, p, attention_tiles(p, false, by.rows),
                       (attention_tiling){false, (int)by.rows, (int)keys, (int)by.heads, 1, h.list.overhang});
  attention_split_keys(job, p, by.splits);
  kernel.blocks = tide_min(h.list.tiles, tide_gpu()->multiprocessors), kernel.threads = (int)(groups + 1) * WARPGROUP;
  tide_launch(&kernel, &h);
  attention_merge_parts(job, p);
}
