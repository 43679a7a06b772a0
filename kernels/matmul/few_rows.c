// Chooses the kernels that decoding spends its time in.
#include <stdio.h>

#include "kernels/common/hopper.h"
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/params.h"
#include "kernels/matmul/product.h"

enum { MOST_ROWS = 2, LEAST_INPUTS = 256, MOST_SIZE = 1 << 30 };
enum { WIDTH = TIDE_VECTOR_BYTES / ELEMENT_BYTES, GROUP_OUTPUTS = 64, MOST_SPLITS = 8, MOST_DEPTH = 4 * PANEL };
enum { STREAMED_ROWS = 64 }; // up to which reading the weights is all the work
enum { WAVE_ROWS = 256 };    // up to which a product with an epilogue may run as one wave of tiles
enum { SHARED_RING = 108 << 10, WHOLE_RING = 216 << 10 }; // bytes, with two blocks on a multiprocessor and with one

typedef struct {
  int64_t rows, x_rows, groups; // of a tile: its rows, as many as wgmma takes for them, and its warpgroups
  int64_t tiles, splits, ring_bytes;
} few_rows_tiling;

static few_rows_tiling tiled(const tide_product *p, int64_t down, int64_t groups, int64_t ring_bytes) {
  int64_t rows = tide_ceil_div(p->a.shape[0], down), x_rows = rows <= 8 ? 8 : tide_ceil_div(rows, 16) * 16;
  int64_t across = tide_ceil_div(p->b.shape[1] * (p->b2 ? 2 : 1), groups * GROUP_OUTPUTS);
  return (few_rows_tiling){rows, x_rows, groups, across * down, 1, ring_bytes};
}

// With more rows, a multiprocessor is bound by the bytes that it takes from the cache. So it has one block, with the
// tile that loads least. Clusters of over two blocks leave some multiprocessors out.
static few_rows_tiling one_wave(const tide_product *p) {
  enum { MOST_DOWN = 4, SPLIT_COST = 4 }; // that of a sum that another block has a part of, in elements loaded
  int64_t sms = tide_gpu()->multiprocessors, steps = tide_ceil_div(p->a.shape[1], 2L * PANEL), least = INT64_MAX;
  few_rows_tiling best = {0};
  for (int64_t groups = p->b2 ? 2 : 1; groups <= 2; groups++)
    for (int64_t down = 1; down <= MOST_DOWN; down++) {
      few_rows_tiling t = tiled(p, down, groups, WHOLE_RING);
      for (; t.x_rows <= groups * WARPGROUP && t.splits <= tide_min(steps, MOST_SPLITS); t.splits++) {
        if (t.tiles * t.splits > (t.splits > 2 ? sms * 3 / 4 : sms)) break;
        int64_t loaded = (groups * GROUP_OUTPUTS + t.x_rows) * tide_ceil_div(steps, t.splits) * 2 * PANEL;
        int64_t cost = loaded + SPLIT_COST * (t.splits - 1) * t.x_rows * groups * GROUP_OUTPUTS;
        if (cost < least) least = cost, best = t;
      }
    }
  return best;
}

// cuBLASLt uses every multiprocessor, and is a tenth faster on each. An epilogue saves the time of a small kernel.
static bool beats_library(const tide_product *p, few_rows_tiling t) {
  const double small_kernel = 1e7; // in multiplications on one multiprocessor
  double each = (double)(t.x_rows * t.groups * GROUP_OUTPUTS * p->a.shape[1]) / (double)t.splits;
  return each * (1 - 0.9 * (double)(t.tiles * t.splits) / tide_gpu()->multiprocessors) <= small_kernel;
}

// It has no tiles if the kernel would be the wrong one.
static few_rows_tiling tiling_of(const tide_product *p) {
  int64_t rows = p->a.shape[0], sms = tide_gpu()->multiprocessors;
  if (rows > STREAMED_ROWS) {
    few_rows_tiling t = rows <= WAVE_ROWS ? one_wave(p) : (few_rows_tiling){0};
    return t.tiles > 0 && beats_library(p, t) ? t : (few_rows_tiling){0};
  }
  few_rows_tiling t = tiled(p, 1, p->b2 || p->b.shape[1] > GROUP_OUTPUTS * sms ? 2 : 1, SHARED_RING);
  t.splits = tide_max(1, tide_min(sms / t.tiles, MOST_SPLITS));
  return t;
}

// The longest runs of each row of weights that leave three stages; many rows gain from a fourth.
static int64_t depth_of(few_rows_tiling t) {
  int64_t depth = PANEL, least_stages = t.x_rows < STREAMED_ROWS ? 3 : 4;
  int64_t most = t.ring_bytes / least_stages / ELEMENT_BYTES / (t.groups * GROUP_OUTPUTS + t.x_rows);
  while (2 * depth <= tide_min(most, MOST_DEPTH)) depth *= 2;
  return depth;
}

static bool are_rows_of_vectors(const tide_tensor *a, const tide_tensor *b) {
  tide_tensor weight = tide_transpose(b, 0, 1);
  return tide_is_half(a->dtype) && a->shape[1] >= LEAST_INPUTS && tide_max(b->shape[0], b->shape[1]) <= MOST_SIZE &&
         tide_moves_in_vectors(a, WIDTH) && tide_moves_in_vectors(&weight, WIDTH) && tide_has_plain_strides(a) &&
         tide_has_plain_strides(b);
}

bool tide_suits_few_rows(const tide_product *p) {
  return are_rows_of_vectors(&p->a, &p->b) && (!p->b2 || are_rows_of_vectors(&p->a, p->b2)) &&
         (tide_on_hopper() ? tiling_of(p).tiles > 0 : p->a.shape[0] <= MOST_ROWS);
}

static void map_rows(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t row_bytes = x->shape[0] > 1 ? x->stride[0] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, 0, (int64_t[]){x->shape[1], x->shape[0], 1, 1, 1},
                 (int64_t[]){row_bytes, row_bytes, row_bytes, row_bytes}, (int)box_rows);
}

static void define_epilogue(tide_kernel *kernel, hopper_few_rows_params *p, const tide_product *product) {
  char dtypes[PRODUCT_MAX_OPERANDS * 8];
  int64_t vectors = 0;
  for (int k = 0, length = 0; k < product->inputs + product->outputs; k++) {
    tide_tensor x;
    tide_try_expand(&product->operands[k], TIDE_SHAPE(p->rows, p->outputs), &x);
    p->operand[k] = (few_rows_operand){x.data, x.stride[0], x.stride[1]};
    vectors |= (int64_t)(x.stride[1] == 1 && tide_moves_in_vectors(&x, FEW_ROWS_WIDTH)) << k;
    length += snprintf(dtypes + length, sizeof dtypes - (size_t)length, ",%s", tide_dtype_names[x.dtype]);
  }
  for (int k = 0; k < product->numbers; k++) p->number[k] = product->number[k];
  TIDE_DEFINE(kernel, TIDE_TEXT("BODY", product->body), TIDE_INT("INPUTS", product->inputs),
              TIDE_INT("OUTPUTS", product->outputs), TIDE_TEXT("DTYPES", tide_intern(dtypes + 1)),
              TIDE_INT("VECTORS", vectors), TIDE_INT("SQUARES", product->squares != NULL),
              TIDE_INT("SCALED", product->a_squares != NULL));
  p->parts = product->a_squares ? (int)product->a_squares->shape[0] : 0;
  p->squares = product->squares ? (double *)product->squares->data : NULL;
  p->x_squares = product->a_squares ? (const double *)product->a_squares->data : NULL;
  p->per_input = 1 / (double)product->a.shape[1], p->eps = product->eps;
}

void tide_run_few_rows(const tide_product *product, tide_dtype sums) {
  const tide_tensor *a = &product->a, *b[] = {&product->b, product->b2};
  int64_t rows = a->shape[0], outputs = b[0]->shape[1], products = b[1] ? 2 : 1;
  few_rows_tiling t = tiling_of(product);
  int64_t tile_rows = t.groups * GROUP_OUTPUTS + t.x_rows, depth = depth_of(t);
  int64_t steps = tide_ceil_div(a->shape[1], depth), splits = tide_min(t.splits, steps);
  int64_t stage_bytes = tile_rows * depth * ELEMENT_BYTES, stages = t.ring_bytes / stage_bytes;

  hopper_few_rows_params p = {
      .rows = (int)rows, .tile_rows = (int)t.rows, .outputs = (int)outputs, .steps = (int)steps, .is_settled = true};
  map_rows(&p.x, a, t.rows);
  for (int i = 0; i < products; i++) {
    tide_tensor weight = tide_transpose(b[i], 0, 1);
    map_rows(&p.weight[i], &weight, GROUP_OUTPUTS);
    p.is_settled &= tide_graph_writes(weight.storage) == 0;
  }
  tide_kernel kernel = {"kernels/matmul/hopper_few_rows.cu",
                        "hopper_few_rows",
                        {TIDE_TYPE("T", a->dtype), TIDE_TYPE("SUM", sums), TIDE_INT("X_ROWS", t.x_rows),
                         TIDE_INT("GROUPS", t.groups), TIDE_INT("PRODUCTS", products), TIDE_INT("DEPTH", depth),
                         TIDE_INT("SPLITS", splits), TIDE_INT("STAGES", stages),
                         TIDE_INT("RESIDENT", WHOLE_RING / t.ring_bytes)},
                        .blocks = t.tiles * splits,
                        .threads = (int)t.groups * WARPGROUP + TIDE_WARP,
                        .starts_early = true,
                        .tuned = true};
  define_epilogue(&kernel, &p, product);
  tide_give_shared(&kernel, stages * stage_bytes + 2048); // and the barriers and scales
  tide_launch(&kernel, &p);
}

static void launch_portably(const tide_tensor *x, const tide_tensor *b, const tide_tensor *bias, const tide_tensor *y) {
  int64_t inputs = b->shape[0], outputs = b->shape[1];
  few_rows_params p = {x->data,      b->data,      bias->data,      y->data,     x->stride[0],
                       b->stride[1], y->stride[0], bias->stride[0], (int)inputs, (int)outputs};
  int64_t row_threads = tide_power_of_two_above(inputs / WIDTH / FEW_ROWS_LOADS);
  row_threads = tide_min(FEW_ROWS_THREADS, tide_max(TIDE_WARP, row_threads));
  tide_kernel kernel = {"kernels/matmul/few_rows.cu",
                        "few_rows",
                        {TIDE_TYPE("T", y->dtype), TIDE_INT("ROWS", y->shape[0]), TIDE_INT("ROW_THREADS", row_threads)},
                        .blocks = tide_ceil_div(outputs, FEW_ROWS_THREADS / row_threads),
                        .threads = FEW_ROWS_THREADS,
                        .tuned = true};
  tide_launch(&kernel, &p);
}

bool tide_multiply_few_rows(const tide_tensor *a, const tide_tensor *b, const tide_tensor *bias, const tide_tensor *c) {
  tide_product p = {tide_select(a, 0, 0), tide_select(b, 0, 0), .inputs = bias != NULL, .outputs = 1};
  if (c->shape[0] > 1 || c->dtype != a->dtype || p.a.shape[0] > STREAMED_ROWS || !tide_suits_few_rows(&p)) return false;
  tide_tensor operands[] = {bias ? tide_cast(bias, c->dtype) : (tide_tensor){0}, tide_select(c, 0, 0)};
  p.operands = operands + !bias;
  p.body = bias ? "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32))" : "OUTPUT(0, INPUT(0, f32))";
  if (tide_on_hopper())
    tide_run_few_rows(&p, TIDE_F32);
  else
    launch_portably(&p.a, &p.b, &operands[0], &operands[1]);
  return true;
}
