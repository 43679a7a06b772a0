// Chooses the ring and the parts of the wgmma scan.
#include "kernels/linear_attention/gpu.h"

#include "kernels/common/hopper.h"

enum { CHUNK = 64, SHORT_QUERY_RING = 3, LONGEST_PART = 2048 };

bool linear_suits_hopper(const linear_scan *scan) {
  const tide_sequences *all = &scan->sequences;
  int64_t mean_rows = all->rows / (all->offsets ? all->count : 1);
  bool narrow = tide_max(scan->q.shape[3], scan->v.shape[3]) <= CHUNK; // then the other scan runs two blocks at once
  return tide_on_hopper() && tide_is_half(scan->out.dtype) && scan->q.shape[3] <= 128 &&
         mean_rows >= (narrow ? CHUNK : CHUNK / 4) &&
         all->count * scan->out.shape[2] * tide_ceil_div(scan->v.shape[3], CHUNK) < INT32_MAX &&
         tide_has_plain_strides(&scan->q) && tide_has_plain_strides(&scan->k) && tide_has_plain_strides(&scan->v) &&
         tide_has_plain_strides(&scan->partner);
}

// The stages of k and v that fit `Shared` in hopper_scan.cu, which asserts it, beside `query_stages` of q and the
// partner. With 0 of those, both rings are equally long.
static int64_t count_stages(const linear_scan *scan, int64_t size, int64_t warps, int64_t query_stages) {
  bool for_decay = scan->partner.storage;
  int64_t keys = CHUNK * size * ELEMENT_BYTES, values = CHUNK * warps * STRIP * ELEMENT_BYTES;
  int64_t floats = (linear_is_weighted(scan) ? 4 * CHUNK + 4 : 0) + for_decay * warps * CHUNK;
  int64_t stage = keys + values + floats * (int64_t)sizeof(float), query_stage = keys + for_decay * values;
  int64_t room = HOPPER_SHARED_BYTES - 2 * CHUNK * CHUNK * ELEMENT_BYTES - (4 << 10);
  return query_stages ? (room - query_stages * query_stage) / stage : room / (stage + query_stage);
}

// Cuts the sequences into parts of at most `longest` tokens, and gives how many tasks that can make.
static int64_t split_sequences(linear_hopper_params *h, int64_t longest, int64_t unit) {
  linear_scan_params *p = &h->scan;
  const tide_sequences *all = &p->sequences;
  int64_t lanes = (int64_t)p->heads * p->slices, warps = linear_warps(p->value_size);
  int64_t at_once = tide_gpu()->multiprocessors / (lanes * (all->offsets ? 1 : all->count));
  int64_t parts = tide_ceil_div(all->rows, at_once * (longest / unit * unit)) * at_once; // whole rounds of the blocks
  h->span = (int)tide_max(tide_ceil_div(all->rows, parts * unit) * unit, LINEAR_PIECE);
  // Relays wait on one another in a chain, and the parts between them each read all the states since the last.
  at_once = tide_min(at_once, tide_ceil_div(all->rows, h->span));
  h->relay = (int)tide_min(tide_max(at_once / 2, tide_min(at_once, 8)), 16);
  int64_t slots = tide_tile_count(all, h->span) * lanes;
  h->flags = (uint32_t *)tide_zeros(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(slots, warps)).data;
  p->part_states =
      (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(slots, linear_tile_rows(p->size), warps * STRIP)).data;
  return slots;
}

void linear_scan_hopper(const linear_scan *scan, const linear_scan_params *p) {
  bool for_decay = scan->partner.storage;
  int64_t size = linear_tile_rows(p->size), warps = linear_warps(p->value_size);
  int64_t multiprocessors = tide_gpu()->multiprocessors, tasks = p->sequences.count * p->heads * p->slices;
  // A block that has the memory to itself goes about twice as fast, and splitting has its cost.
  bool split = 3 * tasks <= multiprocessors && p->sequences.rows >= 4 * LINEAR_PIECE;
  // Narrow heads keep a part in the ring. Wide ones would have too little there for the size of their states, so their
  // parts are long and read twice.
  bool stays = split && size == CHUNK && warps * STRIP == CHUNK;
  int64_t stages = count_stages(scan, size, warps, stays ? SHORT_QUERY_RING : 0);
  linear_hopper_params h = {.scan = *p, .span = p->sequences.rows};
  if (split) tasks = split_sequences(&h, stays ? stages * CHUNK : LONGEST_PART, for_decay ? LINEAR_PIECE : CHUNK);
  tide_map_heads(&h.q, &scan->q, CHUNK), tide_map_heads(&h.k, &scan->k, CHUNK), tide_map_heads(&h.v, &scan->v, CHUNK);
  tide_map_heads(&h.partner, &scan->partner, CHUNK), tide_map_heads(&h.out, &scan->out, CHUNK);
  tide_kernel kernel = {"kernels/linear_attention/hopper_scan.cu",
                        "linear_scan",
                        {TIDE_TYPE("T", scan->q.dtype), TIDE_INT("D", size), TIDE_INT("WARPS", warps),
                         TIDE_INT("CHUNK", CHUNK), TIDE_INT("STAGES", stages),
                         TIDE_INT("QUERY_STAGES", stays ? SHORT_QUERY_RING : stages),
                         TIDE_INT("REVERSE", scan->reverse), TIDE_INT("WEIGHTED", linear_is_weighted(scan)),
                         TIDE_INT("FOR_DECAY", for_decay), TIDE_INT("SPLIT", split)},
                        .blocks = tide_min(tasks, multiprocessors),
                        .threads = (int)warps * TIDE_WARP + 2 * WARPGROUP,
                        .tuned = true};
  tide_give_shared(&kernel, HOPPER_SHARED_BYTES);
  tide_launch(&kernel, &h);
}
