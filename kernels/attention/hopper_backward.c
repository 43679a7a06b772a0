// Chooses tiles for the wgmma kernels of backward, and shares out their work.
#include "kernels/attention/hopper_backward.h"
#include "kernels/attention/launch.h"
#include "kernels/common/hopper.h"

enum { CACHED_BYTES = 20 << 20 }; // of the L2 cache, what blocks can share without keeping pace

typedef struct {
  int64_t size, value_size, keys, queries;
  int dq;
} tiling;

static tiling choose_tiles(const attention_job *job) {
  const attention_params *p = &job->params;
  tiling t = {round_up(p->head_size, BACKWARD_SLICE), round_up(p->value_size, BACKWARD_SLICE)};
  // 160 registers of sums are the most that leave a warpgroup room for the scores.
  t.keys = t.size + t.value_size <= 320 ? 2 * GROUP_ROWS : GROUP_ROWS;
  t.queries = tide_max(t.size, t.value_size) <= PANEL && p->queries.rows > GROUP_ROWS ? 2 * GROUP_ROWS : GROUP_ROWS;
  bool one_tile = p->keys.rows <= t.keys && !p->keys.offsets && !job->code.visible;
  t.dq = one_tile ? DQ_STORED : job->deterministic ? DQ_LEFT : DQ_SUMMED;
  return t;
}

// The most steps that a tile takes for each head. Packed sequences are guessed to be at most twice their mean.
static int64_t longest_walk(const attention_params *p, const tiling *t) {
  int64_t queries = p->queries.rows;
  if (p->queries.offsets) queries = tide_min(queries, 2 * queries / tide_max(p->queries.count, 1));
  return tide_max(tide_ceil_div(tide_min(queries, (int64_t)p->left + p->right + t->keys), t->queries), 1);
}

// In steps: what it costs to start and end a piece, and for attention_finish to read one from each block.
static const double PIECE_COST = 1.5, JOIN_COST = 1.5;

// Tiles or pairs of one length end together if the last, partial wave of them is cut into pieces that fill the card.
static void split_last_wave(backward_schedule *s, int64_t walk, int64_t group, int64_t blocks) {
  int64_t members = s->paired + 1, left = s->whole / members % blocks;
  double least = (double)(walk * group);
  for (int64_t splits = 2; left > 0 && splits <= walk * group && left * splits <= 3 * blocks; splits++) {
    int64_t steps =
        s->paired && splits <= group ? tide_ceil_div(group, splits) * walk : tide_ceil_div(walk * group, splits);
    double waves = (double)(left * splits) / (double)blocks;
    double time = ceil(waves) * (double)steps + (ceil(waves) * PIECE_COST + waves * JOIN_COST) * (double)members;
    if (time < least) least = time * 0.98, s->splits = (unsigned)splits;
  }
  if (s->splits > 1) s->whole -= (unsigned)(left * members);
}

// Tiles of all lengths, longest first, end together unless one is longer than a block's share of all the steps. The
// last section needs enough of them for that, about two waves.
static void sort_tiles(backward_schedule *s, int64_t longest, int64_t total, int64_t blocks, int64_t least_last) {
  int64_t share = tide_ceil_div(total, blocks);
  if (longest > share + share / 16 + 3) {
    s->whole = 0, s->least_steps = (unsigned)tide_max(share / 4, tide_min(share + 1, 6));
    s->splits = (unsigned)tide_ceil_div(longest, share + 1);
  }
  int64_t entries_a_unit = (int64_t)s->tiles_a_unit * s->splits;
  int64_t last = tide_max(tide_ceil_div(blocks * 7 / 4, entries_a_unit), least_last);
  s->units_a_section = (unsigned)tide_max(blocks / 2 / entries_a_unit, 1);
  s->last_section = (unsigned)tide_max(s->units - last, 0) / s->units_a_section * s->units_a_section;
}

static backward_schedule schedule(const attention_job *job, const tiling *t) {
  const attention_params *p = &job->params;
  bool packed = p->queries.offsets, causal = p->right < p->queries.rows / 2 && p->left >= p->keys.rows / 2;
  int64_t batch = packed ? 1 : p->queries.count, units = batch * p->kv_heads, group = p->heads / p->kv_heads;
  int64_t tiles_a_unit = attention_tiles(p, true, t->keys) / batch, blocks = tide_gpu()->multiprocessors;
  // Under a causal triangle, each tile past those that all queries see takes fewer steps.
  int64_t walk = longest_walk(p, t), sloping = causal ? tide_min(tiles_a_unit, walk * t->queries / t->keys) : 0;
  int64_t unit_bytes = p->queries.rows * group * ((t->size + t->value_size) * ELEMENT_BYTES + t->size * 4);
  bool paired = !packed && !job->code.visible && sloping >= tiles_a_unit - 1 && causal && unit_bytes > CACHED_BYTES;
  int64_t tiles = units * round_up(tiles_a_unit, paired ? 2 : 1);
  backward_schedule s = {(unsigned)units,          (unsigned)tiles_a_unit,
                         .units_a_section = 1,     .last_section = (unsigned)units - 1,
                         .whole = (unsigned)tiles, .splits = 1,
                         .least_steps = 1,         .paired = paired};
  if (packed) // the lengths of its tiles are not known, so several heads end together
    sort_tiles(&s, walk * group, tiles * walk * group / 2, blocks, 4);
  else if (!paired && (causal || job->code.visible))
    sort_tiles(&s, walk * group, (2 * tiles - units * tide_max(sloping - 1, 0)) * walk * group / 2, blocks, 1);
  else
    split_last_wave(&s, walk, group, blocks);
  s.entries = s.whole + ((unsigned)tiles - s.whole) * s.splits;
  return s;
}

static void *scratch(int64_t count, int64_t bytes) {
  return tide_empty(TIDE_CUDA, TIDE_U8, TIDE_SHAPE(count, bytes)).data;
}

static tide_kernel tiled_kernel(const attention_job *job, const tiling *t, const char *source, const char *entry) {
  tide_kernel kernel = attention_kernel(job, source, entry);
  TIDE_DEFINE(&kernel, TIDE_INT("D", t->size), TIDE_INT("DV", t->value_size), TIDE_INT("KEYS", t->keys),
              TIDE_INT("QUERIES", t->queries), TIDE_INT("DQ", t->dq));
  return kernel;
}

static void launch_by_key(const attention_job *job, const tiling *t, backward_params *h) {
  bool wide = t->keys == GROUP_ROWS;
  tide_kernel kernel =
      tiled_kernel(job, t, wide ? "kernels/attention/hopper_backward_wide.cu" : "kernels/attention/hopper_backward.cu",
                   "attention_backward");
  kernel.threads = (wide ? 4 : 3) * WARPGROUP;
  tide_give_shared(&kernel, HOPPER_SHARED_BYTES);
  kernel.blocks = tide_min(h->schedule.entries >> h->schedule.paired, tide_gpu()->multiprocessors);
  tide_map_heads(&h->q, &job->q, t->queries), tide_map_heads(&h->grad, &job->grad, t->queries);
  tide_map_heads(&h->k, &job->k, t->keys), tide_map_heads(&h->v, &job->v, t->keys);
  tide_launch(&kernel, h);
}

static void launch_dq_pass(const attention_job *job, const tiling *t, backward_params *h) {
  attention_params *p = &h->attention;
  int64_t tiles = attention_tiles(p, false, DQ_PASS_QUERIES);
  attention_list_steps(job, p, tiles, (attention_tiling){false, DQ_PASS_QUERIES, DQ_PASS_KEYS, 1, 1});
  tide_map_heads(&h->q, &job->q, DQ_PASS_QUERIES), tide_map_heads(&h->grad, &job->grad, DQ_PASS_QUERIES);
  tide_map_heads(&h->k, &job->k, DQ_PASS_KEYS), tide_map_heads(&h->v, &job->v, DQ_PASS_KEYS);
  tide_kernel kernel = tiled_kernel(job, t, "kernels/attention/hopper_dq.cu", "attention_dq");
  kernel.blocks = tiles * p->heads, kernel.threads = 3 * WARPGROUP;
  tide_give_shared(&kernel, HOPPER_SHARED_BYTES);
  tide_launch(&kernel, h);
}

void attention_hopper_backward(const attention_job *job) {
  const attention_params *p = &job->params;
  tiling t = choose_tiles(job);
  backward_params h = {.attention = *p, .schedule = schedule(job, &t)};
  const backward_schedule *s = &h.schedule;
  h.query_tiles = (unsigned)attention_tiles(p, false, t.queries);
  int64_t query_tiles = (int64_t)h.query_tiles * p->heads, summed_tiles = t.dq == DQ_SUMMED ? query_tiles : 0;
  int64_t pieces = s->entries - s->whole, piece_sums = t.keys * (t.size + t.value_size);
  h.work = scratch(s->entries, sizeof *h.work), h.drawn = scratch(1, sizeof *h.drawn);
  h.terms = scratch(query_tiles * BACKWARD_TERMS_FLOATS(t.queries), sizeof(float));
  h.dq_sums = scratch(summed_tiles * t.queries * t.size, sizeof(float));
  h.pieces = scratch(pieces * piece_sums, sizeof(float));
  attention_list_steps(job, &h.attention, attention_tiles(p, true, t.keys),
                       (attention_tiling){true, (int)t.keys, (int)t.queries, p->heads / p->kv_heads, 1});

  // So that they need few variants, these steps are told only whether anything changes the scores.
  bool changes_scores = job->bias.storage || job->alibi.storage || p->softcap > 0 || job->code.score;
  attention_job bare = {.params = *p, .q = job->q, .code.score = changes_scores ? "return {}" : NULL};
  bare.params.dropout.key = NULL, bare.params.sinks = NULL, bare.params.softcap = 0;
  tide_kernel rows = tiled_kernel(&bare, &t, "kernels/attention/hopper_rows.cu", "attention_prepare");
  rows.threads = BACKWARD_ROW_WARPS * TIDE_WARP, rows.blocks = query_tiles + tide_ceil_div(s->entries, rows.threads);
  tide_launch(&rows, &h);
  launch_by_key(job, &t, &h);
  rows.entry = "attention_finish";
  rows.blocks =
      summed_tiles + tide_ceil_div(pieces / s->splits * piece_sums / STRIP / BACKWARD_SLICE, BACKWARD_ROW_WARPS);
  tide_launch(&rows, &h);
  if (t.dq == DQ_LEFT) launch_dq_pass(job, &t, &h);
}
