// Chooses tiles and splits for the scan, and brings its operands into the layout that it takes.
#include "kernels/common/tiles.h"
#include "kernels/linear_attention/linear_attention.h"

enum { STRIP = 16, LEAST_SIZE = 64, RESERVED_SHARED_BYTES = 1024, MAX_SPLITS = 64 };

static tide_heads states_from(const tide_tensor *x, int64_t row) {
  tide_heads states = tide_heads_of(x);
  if (x->storage) states.data = tide_element(x, row * x->stride[2]);
  return states;
}

// Of `Shared` in scan.cu, which asserts it.
static int64_t shared_bytes(int64_t chunk, int64_t size, int64_t warps, int64_t element, bool states_only) {
  int64_t tiles = tide_tile_bytes(chunk + (states_only ? 1 : chunk), size, element) +
                  tide_tile_bytes(chunk, warps * STRIP, element);
  int64_t decays = (4 * chunk + 4) * (int64_t)sizeof(float);
  return 2 * (tiles + decays) + tide_tile_bytes(chunk, chunk, element);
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
  int64_t size = tide_max(tide_power_of_two_above(p->size), LEAST_SIZE), warps = p->value_size > 4 * STRIP ? 8 : 4;
  int64_t chunk = half && size <= 128 ? 64 : 32, element = tide_dtype_size(dtype), room = tide_gpu()->shared_bytes;
  while (chunk > STRIP && shared_bytes(chunk, size, warps, element, false) > room) chunk /= 2;
  int64_t bytes = shared_bytes(chunk, size, warps, element, false);
  p->slices = (int)tide_ceil_div(p->value_size, warps * STRIP);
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
    tide_kernel kernel = {"kernels/linear_attention/scan.cu",
                          "linear_scan",
                          {TIDE_TYPE("T", dtype), TIDE_INT("D", size), TIDE_INT("WARPS", warps),
                           TIDE_INT("CHUNK", tokens), TIDE_INT("REVERSE", scan->reverse),
                           TIDE_INT("WEIGHTED", scan->decay.storage || scan->write_scale != 1),
                           TIDE_INT("STATES_ONLY", states_only)},
                          .blocks = blocks,
                          .threads = (int)warps * TIDE_WARP,
                          .tuned = size <= (half ? 128 : 64)};
    tide_give_shared(&kernel, shared_bytes(tokens, size, warps, element, states_only));
    tide_launch(&kernel, p);
  }
}

// A state with more rows than fit in registers is scanned in bands, whose outputs add up.
void linear_scan_gpu(const linear_scan *scan) {
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(scan->q.dtype), heads = scan->out.shape[2];
  int64_t size = scan->q.shape[3], value_size = scan->v.shape[3], band = tide_is_half(scan->q.dtype) ? 256 : 128;
  tide_tensor q = tide_in_vectors(&scan->q, width), k = tide_in_vectors(&scan->k, width),
              v = tide_in_vectors(&scan->v, width);
  tide_tensor decay = scan->decay.storage ? tide_cast(&scan->decay, TIDE_F32) : scan->decay;
  bool direct = scan->out.dtype == TIDE_F32 || (size <= band && value_size % width == 0);
  tide_tensor out = direct ? scan->out : tide_zeros(TIDE_CUDA, TIDE_F32, 4, scan->out.shape);
  for (int64_t first = 0; first < size; first += band) {
    int64_t count = tide_min(band, size - first);
    tide_tensor q_band = tide_narrow(&q, 3, first, count), k_band = tide_narrow(&k, 3, first, count);
    linear_scan_params p = {.sequences = scan->sequences,
                            .q = linear_rows_of(&q_band, heads),
                            .k = linear_rows_of(&k_band, heads),
                            .v = linear_rows_of(&v, heads),
                            .decay = linear_rows_of(&decay, heads),
                            .out = linear_rows_of(&out, heads),
                            .initial = states_from(&scan->initial, first),
                            .final = states_from(&scan->final, first),
                            .checkpoints = states_from(&scan->checkpoints, first),
                            .heads = (int)heads,
                            .size = (int)count,
                            .value_size = (int)value_size,
                            .read_scale = (float)scan->read_scale,
                            .write_scale = (float)scan->write_scale,
                            .wide_out = out.dtype == TIDE_F32,
                            .adds_to_out = first > 0};
    launch_scan(scan, &p);
  }
  if (!direct) tide_copy(&scan->out, &out);
}

void linear_decay_grad_gpu(const linear_scan *forward, const linear_scan *dq, const linear_scan *dk,
                           const tide_tensor *out) {
  int64_t heads = out->shape[2], size = forward->q.shape[3], blocks = forward->sequences.count * heads;
  int64_t splits = tide_min(tide_ceil_div(forward->sequences.rows, LINEAR_PIECE),
                            tide_ceil_div(4 * tide_full_gpu_threads() / LINEAR_PIECE, blocks));
  tide_tensor q = tide_in_vectors(&forward->q, 1), k = tide_in_vectors(&forward->k, 1);
  linear_decay_params p = {.sequences = forward->sequences,
                           .q = linear_rows_of(&q, heads),
                           .k = linear_rows_of(&k, heads),
                           .dq = linear_rows_of(&dq->out, heads),
                           .dk = linear_rows_of(&dk->out, heads),
                           .out = linear_rows_of(out, heads),
                           .states = (const float *)dq->checkpoints.data,
                           .state_grads = (const float *)dk->checkpoints.data,
                           .state_size = dq->checkpoints.shape[2] * size,
                           .heads = (int)heads,
                           .size = (int)size,
                           .splits = (int)splits};
  tide_kernel kernel = {"kernels/linear_attention/decay_grad.cu",
                        "linear_decay_grad",
                        {TIDE_TYPE("T", q.dtype)},
                        .blocks = blocks * splits,
                        .threads = LINEAR_PIECE};
  tide_launch(&kernel, &p);
}
