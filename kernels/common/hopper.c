#include "kernels/common/hopper.h"

bool tide_on_hopper(void) { return tide_gpu()->architecture == 90 && tide_gpu()->shared_bytes >= HOPPER_SHARED_BYTES; }

bool tide_has_plain_strides(const tide_tensor *x) {
  return !x->storage || (!tide_repeats_elements(x) && tide_span(x) < INT64_C(1) << 38);
}

// The map starts `shift` rows before x. Those are never touched.
static void map_shifted(tile_map *map, const tide_tensor *x, int64_t shift, int64_t box_rows) {
  int64_t rows = x->shape[1], bytes[3];
  for (int axis = 0; axis < 3; axis++)
    bytes[axis] = x->shape[axis] > 1 ? x->stride[axis] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, shift * bytes[1], (int64_t[]){x->shape[3], rows, x->shape[2], shift + 1, x->shape[0]},
                 (int64_t[]){bytes[1], bytes[2], bytes[1], bytes[0]}, (int)box_rows);
}

void tide_map_heads(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  if (x->storage) map_shifted(map, x, x->shape[1], box_rows);
}

void tide_map_pages(tile_map *map, const tide_tensor *pool) { map_shifted(map, pool, 0, pool->shape[1]); }
