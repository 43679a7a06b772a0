// Chooses the kernels that decoding spends its time in.
#include <stdio.h>

#include "kernels/common/hopper.h"
#include "kernels/matmul/matmul.h"
#include "kernels/matmul/params.h"
#include "kernels/matmul/product.h"

enum { MOST_ROWS = 2, MOST_HOPPER_ROWS = 64, LEAST_INPUTS = 256, MOST_SIZE = 1 << 30 };
enum { WIDTH = TIDE_VECTOR_BYTES / ELEMENT_BYTES, GROUP_OUTPUTS = 64, MOST_SPLITS = 8 };
enum { RING_BYTES = 108 << 10 }; // two blocks fit on a multiprocessor, beside those of small kernels

bool tide_suits_few_rows(const tide_tensor *a, const tide_tensor *b) {
  tide_tensor weight = tide_transpose(b, 0, 1);
  return a->shape[0] <= (tide_on_hopper() ? MOST_HOPPER_ROWS : MOST_ROWS) && tide_is_half(a->dtype) &&
         a->shape[1] >= LEAST_INPUTS && tide_max(b->shape[0], b->shape[1]) <= MOST_SIZE &&
         tide_moves_in_vectors(a, WIDTH) && tide_moves_in_vectors(&weight, WIDTH) && tide_has_plain_strides(a) &&
         tide_has_plain_strides(b);
}

static void map_rows(tile_map *map, const tide_tensor *x, int64_t box_rows) {
  int64_t row_bytes = x->shape[0] > 1 ? x->stride[0] * ELEMENT_BYTES : TIDE_VECTOR_BYTES;
  tide_map_tiles(map, x->data, 0, (int64_t[]){x->shape[1], x->shape[0], 1, 1, 1},
                 (int64_t[]){row_bytes, row_bytes, row_bytes, row_bytes}, (int)box_rows);
}

static void define_epilogue(tide_kernel *kernel, hopper_few_rows_params *p, const tide_product *product) {
  char dtypes[PRODUCT_MAX_OPERANDS * 8];
  for (int k = 0, length = 0; k < product->inputs + product->outputs; k++) {
    tide_tensor x;
    tide_try_expand(&product->operands[k], TIDE_SHAPE(p->rows, p->outputs), &x);
    p->operand[k] = (few_rows_operand){x.data, x.stride[0], x.stride[1]};
    length += snprintf(dtypes + length, sizeof dtypes - (size_t)length, ",%s", tide_dtype_names[x.dtype]);
  }
  for (int k = 0; k < product->numbers; k++) p->number[k] = product->number[k];
  TIDE_DEFINE(kernel, TIDE_TEXT("BODY", product->body), TIDE_INT("INPUTS", product->inputs),
              TIDE_INT("OUTPUTS", product->outputs), TIDE_TEXT("DTYPES", tide_intern(dtypes + 1)));
}

void tide_run_few_rows(const tide_product *product, tide_dtype sums) {
  const tide_tensor *a = &product->a, *b[] = {&product->b, product->b2};
  int64_t rows = a->shape[0], outputs = b[0]->shape[1], products = b[1] ? 2 : 1, sms = tide_gpu()->multiprocessors;
  int64_t x_rows = tide_max(8, tide_power_of_two_above(rows));
  int64_t groups = b[1] || outputs > GROUP_OUTPUTS * sms ? 2 : 1, tile_rows = groups * GROUP_OUTPUTS + x_rows;
  int64_t depth = PANEL; // the longest runs of each row of weights that leave three stages; many rows gain from more
  while (x_rows < MOST_HOPPER_ROWS && tile_rows * depth * 2 * ELEMENT_BYTES * 3 <= RING_BYTES) depth *= 2;
  int64_t tiles = tide_ceil_div(outputs * products, groups * GROUP_OUTPUTS), steps = tide_ceil_div(a->shape[1], depth);
  int64_t splits = tide_max(1, tide_min(sms / tiles, tide_min(steps, MOST_SPLITS)));
  int64_t stage_bytes = tile_rows * depth * ELEMENT_BYTES, stages = RING_BYTES / stage_bytes;

  hopper_few_rows_params p = {.rows = (int)rows, .outputs = (int)outputs, .steps = (int)steps, .is_settled = true};
  map_rows(&p.x, a, x_rows);
  for (int i = 0; i < products; i++) {
    tide_tensor weight = tide_transpose(b[i], 0, 1);
    map_rows(&p.weight[i], &weight, GROUP_OUTPUTS);
    p.is_settled &= tide_graph_writes(weight.storage) == 0;
  }
  tide_kernel kernel = {"kernels/matmul/hopper_few_rows.cu",
                        "hopper_few_rows",
                        {TIDE_TYPE("T", a->dtype), TIDE_TYPE("SUM", sums), TIDE_INT("X_ROWS", x_rows),
                         TIDE_INT("GROUPS", groups), TIDE_INT("PRODUCTS", products), TIDE_INT("DEPTH", depth),
                         TIDE_INT("CLUSTER", splits), TIDE_INT("STAGES", stages)},
                        .blocks = tiles * splits,
                        .threads = (int)groups * WARPGROUP + TIDE_WARP,
                        .starts_early = true,
                        .tuned = true};
  define_epilogue(&kernel, &p, product);
  tide_give_shared(&kernel, stages * stage_bytes + 1024); // and the barriers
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
  if (c->shape[0] > 1 || c->dtype != a->dtype || !tide_suits_few_rows(&p.a, &p.b)) return false;
  tide_tensor operands[] = {bias ? tide_cast(bias, c->dtype) : (tide_tensor){0}, tide_select(c, 0, 0)};
  p.operands = operands + !bias;
  p.body = bias ? "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32))" : "OUTPUT(0, INPUT(0, f32))";
  if (tide_on_hopper())
    tide_run_few_rows(&p, TIDE_F32);
  else
    launch_portably(&p.a, &p.b, &operands[0], &operands[1]);
  return true;
}
