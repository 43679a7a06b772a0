// Chooses tiles and splits for the scan, and brings its operands into the layout that it takes.
#include "kernels/linear_attention/gpu.h"

#include "kernels/common/tiles.h"

enum { RESERVED_SHARED_BYTES = 1024, MAX_SPLITS = 64 };

// Of `Shared` in scan.cu, which asserts it.
static int64_t shared_bytes(int64_t chunk, int64_t size, int64_t warps, int64_t element, bool states_only) {
  int64_t tiles = tide_tile_bytes(chunk + (states_only ? 1 : chunk), size, element) +
                  tide_tile_bytes(chunk, warps * STRIP, element);
  int64_t decays = (4 * chunk + 4) * (int64_t)sizeof(float);
  return 2 * (tiles + decays) + tide_tile_bytes(chunk, chunk, element) + warps * chunk * (int64_t)sizeof(float);
}

// Splitting reads k and v twice, so it pays only when much of the GPU would be idle.
static int64_t choose_splits(const tide_sequences *all, int64_t blocks, int64_t resident) {
  int64_t multiprocessors = tide_gpu()->multiprocessors;
  if (3 * blocks > 2 * multiprocessors) return 1;
  int64_t most = tide_min(resident * multiprocessors / blocks, tide_min(all->rows / LINEAR_PIECE, MAX_SPLITS));
  return most > 2 ? most : 1;
}

static void launch_scan(const linear_scan *scan, linear_scan_params *p) {
  tide_dtype dtype = scan->q.dtype;
  bool half = tide_is_half(dtype);
  int64_t size = linear_tile_rows(p->size), warps = linear_warps(p->value_size);
  int64_t chunk = half && size <= 128 ? 64 : 32, element = tide_dtype_size(dtype), room = tide_gpu()->shared_bytes;
  while (chunk > STRIP && shared_bytes(chunk, size, warps, element, false) > room) chunk /= 2;
  int64_t bytes = shared_bytes(chunk, size, warps, element, false);
  int64_t blocks = p->sequences.count * p->heads * p->slices;
  int64_t resident = tide_max(1, tide_min(room / (bytes + RESERVED_SHARED_BYTES), 8 / warps));
  p->splits = (int)choose_splits(&p->sequences, blocks, resident);
  blocks *= p->splits;
  if (p->splits > 1) {
    p->part_states = (float *)tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(blocks, size, warps * STRIP)).data;
    p->part_decays = (float *)tide_empty(TIDE_CUDA, TIDE_F32, 1, &blocks).data;
  }
  for (int states_only = p->splits > 1; states_only >= 0; states_only--) {
    // With no queries to hold, there may be room for longer chunks, which keep more loads in flight.
    bool longer = states_only && chunk < 64 &&
                  shared_bytes(2 * chunk, size, warps, element, true) + RESERVED_SHARED_BYTES <= room / resident;
    int64_t tokens = longer ? 2 * chunk : chunk;
    bool for_decay = scan->partner.storage && !states_only; // later cards' code for it needs more registers
    tide_kernel kernel = {"kernels/linear_attention/scan.cu",
                          "linear_scan",
                          {TIDE_TYPE("T", dtype), TIDE_INT("D", size), TIDE_INT("WARPS", warps),
                           TIDE_INT("CHUNK", tokens), TIDE_INT("REVERSE", scan->reverse),
                           TIDE_INT("WEIGHTED", linear_is_weighted(scan)), TIDE_INT("FOR_DECAY", for_decay),
                           TIDE_INT("STATES_ONLY", states_only)},
                          .blocks = blocks,
                          .threads = (int)warps * TIDE_WARP,
                          .tuned = size <= (half ? 128 : 64) && (!for_decay || tide_gpu()->architecture <= 90)};
    tide_give_shared(&kernel, shared_bytes(tokens, size, warps, element, states_only));
    tide_launch(&kernel, p);
  }
}

static tide_tensor window(const tide_tensor *x, int axis, int64_t first, int64_t most) {
  return x->storage ? tide_narrow(x, axis, first, tide_min(most, x->shape[axis] - first)) : *x;
}

// Scans `rows` rows of the state from `top`, and `columns` of its columns from `left`, or as many as there are.
static void scan_window(const linear_scan *whole, int64_t size, int64_t top, int64_t rows, int64_t left,
                        int64_t columns, void *checkpoints) {
  linear_scan scan = *whole;
  int64_t heads = scan.out.shape[2];
  scan.q = window(&scan.q, 3, top, rows), scan.k = window(&scan.k, 3, top, rows);
  tide_tensor *by_column[] = {&scan.v, &scan.partner, &scan.out, &scan.initial, &scan.final};
  for (int i = 0; i < 5; i++) *by_column[i] = window(by_column[i], 3, left, columns);
  scan.initial = window(&scan.initial, 2, top, rows), scan.final = window(&scan.final, 2, top, rows);
  int64_t value_size = scan.out.shape[3];
  linear_scan_params p = {.sequences = scan.sequences,
                          .q = linear_rows_of(&scan.q, heads),
                          .k = linear_rows_of(&scan.k, heads),
                          .v = linear_rows_of(&scan.v, heads),
                          .decay = linear_rows_of(&scan.decay, heads),
                          .out = linear_rows_of(&scan.out, heads),
                          .partner = linear_rows_of(&scan.partner, heads),
                          .terms = linear_rows_of(&scan.terms, heads),
                          .decay_grad = linear_rows_of(&scan.decay_grad, heads),
                          .initial = tide_heads_of(&scan.initial),
                          .final = tide_heads_of(&scan.final),
                          .checkpoints = checkpoints,
                          .heads = (int)heads,
                          .size = (int)tide_min(rows, size - top),
                          .value_size = (int)value_size,
                          .slices = (int)tide_ceil_div(value_size, linear_warps(value_size) * STRIP),
                          .read_scale = (float)scan.read_scale,
                          .write_scale = (float)scan.write_scale,
                          .wide_out = scan.out.dtype == TIDE_F32,
                          .adds_to_out = top > 0,
                          .adds_to_terms = top > 0 || left > 0};
  if (linear_suits_hopper(&scan))
    linear_scan_hopper(&scan, &p);
  else
    launch_scan(&scan, &p);
}

// A state with more rows than fit in registers is scanned in bands, whose outputs add up. So do the decay's terms, for
// which the slices of columns also take turns.
void linear_scan_gpu(linear_scan *given) {
  linear_scan scan = *given;
  tide_dtype dtype = scan.q.dtype;
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(dtype), size = scan.q.shape[3], value_size = scan.v.shape[3];
  int64_t band = tide_is_half(dtype) ? 256 : 128;
  int64_t slice = scan.partner.storage ? linear_warps(value_size) * STRIP : tide_ceil_div(value_size, width) * width;
  tide_tensor *operands[] = {&scan.q, &scan.k, &scan.v, &scan.partner};
  for (int i = 0; i < 4 && operands[i]->storage; i++) *operands[i] = tide_in_vectors(operands[i], width);
  if (scan.decay.storage) scan.decay = tide_cast(&scan.decay, TIDE_F32);
  bool direct = scan.out.dtype == TIDE_F32 || (size <= band && value_size % width == 0);
  if (!direct) scan.out = tide_zeros(TIDE_CUDA, TIDE_F32, 4, scan.out.shape);
  if (scan.partner.storage && !scan.reverse)
    given->checkpoints = tide_empty(TIDE_CUDA, dtype,
                                    TIDE_SHAPE(tide_ceil_div(size, band) * tide_ceil_div(value_size, slice),
                                               tide_tile_count(&scan.sequences, LINEAR_PIECE), scan.out.shape[2],
                                               linear_tile_rows(tide_min(size, band)), slice));
  const tide_tensor *checkpoints = &given->checkpoints;
  for (int64_t top = 0, turn = 0; top < size; top += band) {
    for (int64_t left = 0; left < value_size; left += slice, turn++)
      scan_window(&scan, size, top, band, left, slice,
                  checkpoints->storage ? tide_element(checkpoints, turn * checkpoints->stride[0]) : NULL);
  }
  if (!direct) tide_copy(&given->out, &scan.out);
}
