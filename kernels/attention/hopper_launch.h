// What the launches of the wgmma kernels share: describing inputs to the copy engine, and the list of work.
#pragma once
#include "kernels/attention/hopper_params.h"
#include "kernels/attention/launch.h"

enum { PANEL = 64, WARPGROUP = 128, ELEMENT_BYTES = 2, BOOKKEEPING_BYTES = 3 << 10 };
enum { SECTION_BYTES = 20 << 20 }; // of the tensors that a section's tiles all walk, to fit the L2 cache

// The dimensions are those of `source_of` in hopper.cuh. The map starts one whole length before x, which is never read.
static inline void describe(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t rows = x->shape[1], bytes[3];
  for (int axis = 0; axis < 3; axis++)
    bytes[axis] = x->shape[axis] > 1 ? x->stride[axis] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, rows * bytes[1], (int64_t[]){x->shape[3], rows, x->shape[2], rows + 1, x->shape[0]},
                 (int64_t[]){bytes[1], bytes[2], bytes[1], bytes[0]}, (int)box_rows);
}

static inline void launch_resident(const attention_job *job, tide_kernel *kernel, hopper_params *h, bool by_key,
                                   int64_t tile_rows, int64_t step, int64_t unit_bytes) {
  attention_params *p = &h->attention;
  attention_list_steps(
      job, p, attention_tiles(p, by_key, tile_rows),
      (attention_tiling){by_key, (int)tile_rows, (int)step, by_key ? p->heads / p->kv_heads : 1, 1, 0});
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
