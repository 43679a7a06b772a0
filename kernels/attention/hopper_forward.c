// Chooses the tiles of Hopper's forward kernel, and their order.
#include "kernels/attention/hopper_forward.h"

#include "kernels/attention/hopper_launch.h"

enum { SUM_REGISTERS = 192, MOST_SPLITS = 64 }; // of a thread's, those for sums and fragments, with two warpgroups

typedef struct {
  int64_t groups, splits;
} division;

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
  int64_t rows = by.groups * GROUP_ROWS, strips = tide_ceil_div(queries, GROUP_ROWS),
          each = tide_ceil_div(queries, rows);
  int64_t reach = tide_min(keys, (int64_t)p->left + p->right + rows);
  double longest = (double)tide_ceil_div(reach, step * by.splits), extra = by.splits > 1 ? PART : TILE;
  double waves = (double)(each * sequences * p->heads * by.splits) / tide_gpu()->multiprocessors;
  double step_time = STEP + (double)strips / (double)each, time = ceil(waves) * (longest + extra) * step_time;
  if (is_triangular(p)) {
    double mean =
        fmin(longest, ((double)keys - (double)(tide_min(queries, keys) - rows) / 2) / (double)(step * by.splits));
    time = fmax((longest + extra) * (STEP + (double)tide_min(by.groups, strips)),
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
  for (int64_t groups = 1; groups <= most_groups; groups++) {
    int64_t tiles = attention_tiles(p, false, groups * GROUP_ROWS) * p->heads;
    int64_t most = tide_min(tide_min(2L * tide_gpu()->multiprocessors / tiles, p->keys.rows / (4 * step)), MOST_SPLITS);
    for (int64_t splits = tide_max(job->splits, 1); splits <= (job->splits ? job->splits : tide_max(most, 1));
         splits++) {
      double time = estimate_time(p, (division){groups, splits}, step);
      if (time < least) least = time, best = (division){groups, splits};
    }
  }
  return best;
}

static forward_list list_tiles(const attention_job *job, int64_t rows, int64_t splits) {
  const attention_params *p = &job->params;
  bool packed = p->queries.offsets, uneven = job->code.visible || is_triangular(p);
  int64_t entries = packed ? 1 : p->queries.count, units = entries * p->heads, blocks = tide_gpu()->multiprocessors;
  int64_t per_unit = attention_tiles(p, false, rows) / entries, tiles = units * per_unit * splits;
  // Sorting evens out the ends only among some waves of tiles.
  int64_t last = packed ? units : uneven ? tide_min(units, tide_ceil_div(5 * blocks / 2, per_unit)) : 1;
  // Causal tiles line up with the end, so that the spare warpgroups fall where keys are few.
  int64_t spare = uneven && p->left == ATTENTION_UNBOUNDED && !packed ? per_unit * rows - p->queries.rows : 0;
  return (forward_list){.tiles = (unsigned)tiles,
                        .units = (unsigned)units,
                        .tiles_per_unit = tide_divisor_of(per_unit),
                        .last_units = tide_divisor_of(last),
                        .neighbours = tide_divisor_of(job->bias.storage ? entries : p->heads),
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
  int64_t rows = by.groups * GROUP_ROWS, stages = slim ? 4 : 2;

  int64_t bytes = stages * keys * row_bytes + rows * q_bytes + BOOKKEEPING_BYTES + (by.groups > 2 ? 1024 : 0);
  bool staged = by.splits == 1 && bytes + rows * out_bytes <= HOPPER_SHARED_BYTES;
  bytes += staged ? rows * out_bytes : 0;
  int64_t size = round_up(p->head_size, 16), value_size = round_up(p->value_size, staged ? 16 : 32);
  bool roomy = by.groups < 3 && !crowded;
  bool in_registers = roomy && value_size / 2 + keys * 3 / 4 + size / 4 <= SUM_REGISTERS; // which spares shared memory
  int64_t q_stages = (slim || !in_registers) && bytes + rows * q_bytes <= HOPPER_SHARED_BYTES ? 2 : 1;
  bytes += (q_stages - 1) * rows * q_bytes;

  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", by.groups),
              TIDE_INT("KEYS", keys), TIDE_INT("STAGES", stages), TIDE_INT("Q_STAGES", q_stages),
              TIDE_INT("Q_REGISTERS", in_registers), TIDE_INT("STAGED", staged), TIDE_INT("INTERLEAVED", roomy),
              TIDE_INT("SPLIT", by.splits > 1), TIDE_INT("VISIBLE_AT_ONCE", job->code.gathers ? 4 : 1));
  tide_give_shared(&kernel, bytes);
  describe(&h.q, &job->q, GROUP_ROWS), describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys);
  describe(&h.out, &job->out, GROUP_ROWS);
  h.list = list_tiles(job, rows, by.splits);
  attention_list_steps(job, p, attention_tiles(p, false, rows),
                       (attention_tiling){false, (int)rows, (int)keys, 1, 1, h.list.overhang});
  attention_split_keys(job, p, by.splits);
  kernel.blocks = tide_min(h.list.tiles, tide_gpu()->multiprocessors),
  kernel.threads = (int)(by.groups + 1) * WARPGROUP;
  tide_launch(&kernel, &h);
  attention_merge_parts(job, p);
}
