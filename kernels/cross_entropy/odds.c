#include "kernels/cross_entropy/odds.h"

#include "kernels/matmul/product.h"

enum { WIDTH = 8, MOST_SIZE = 1 << 24, LEAST_CLASSES = 1 << 12, LEAST_LOGITS = 1 << 25, MOST_WIDTH = 1 << 12 };

#define ODDS_UNLESS(left_out)                                                                                          \
  "const f32 odds = " left_out " ? 0 : fast_exp2((INPUT(0, f32) - INPUT(1, f32)) * LOG2E); "                           \
  "OUTPUT(0, odds) OUTPUT(1, odds)"

static bool has_dense_rows(const tide_tensor *x) {
  return tide_is_contiguous(x) && tide_moves_in_vectors(x, WIDTH) && x->shape[1] <= MOST_SIZE;
}

tide_odds tide_start_odds(const tide_tensor *x, const tide_tensor *weight, int64_t rows) {
  int64_t classes = weight->shape[1], width = weight->shape[2];
  if (x->device != TIDE_CUDA || x->dtype != TIDE_BF16 || tide_gpu()->architecture != 90 || classes % WIDTH != 0 ||
      classes < LEAST_CLASSES || rows * classes < LEAST_LOGITS || width == 0 || width > MOST_WIDTH ||
      !has_dense_rows(x) || !has_dense_rows(weight))
    return (tide_odds){0};
  tide_odds odds = {.scales = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(rows, 1))};
  odds.scaled_x = tide_empty(TIDE_CUDA, TIDE_BF16, TIDE_SHAPE(1, rows, width));
  odds.redone = tide_empty_like(&odds.scales, TIDE_BOOL), odds.ids = tide_empty_like(&odds.scales, TIDE_I32);
  odds.target_logits = tide_empty_like(&odds.scales, TIDE_F32), odds.sums = tide_empty_like(&odds.scales, TIDE_F32);
  odds.offsets = tide_empty(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(2));
  return odds;
}

static void launch(const char *entry, tide_dtype target_dtype, const odds_params *params) {
  tide_launch(&(tide_kernel){"kernels/cross_entropy/odds.cu",
                             entry,
                             {TIDE_TYPE("TARGET", target_dtype)},
                             .blocks = tide_ceil_div(params->loss.rows, ODDS_THREADS / TIDE_WARP),
                             .threads = ODDS_THREADS},
              params);
}

void tide_find_odds(const tide_odds *odds, const tide_tensor *x, const tide_tensor *weight, const tide_tensor *logits,
                    tide_dtype target_dtype, const cross_entropy_params *loss) {
  odds_params params = {*loss,
                        x->data,
                        weight->data,
                        odds->scaled_x.data,
                        (float *)odds->target_logits.data,
                        (float *)odds->sums.data,
                        (float *)odds->scales.data,
                        (int32_t *)odds->ids.data,
                        (int32_t *)odds->offsets.data,
                        (bool *)odds->redone.data,
                        x->shape[2]};
  tide_tensor a = tide_select(x, 0, 0), grouped_b = tide_transpose(weight, 1, 2), out = tide_select(logits, 0, 0);
  launch("start_odds", target_dtype, &params);
  tide_tensor operands[] = {tide_narrow(&odds->target_logits, 0, 0, loss->rows),
                            tide_narrow(&odds->ids, 0, 0, loss->rows), out, tide_narrow(&odds->sums, 0, 0, loss->rows)};
  tide_run_product(&(tide_product){
      a, tide_select(&grouped_b, 0, 0), .entry = "odds",
      .body = out.shape[1] == loss->classes ? ODDS_UNLESS("column == INPUT(2, i32)")
                                            : ODDS_UNLESS("column == INPUT(2, i32) || column >= NUMBER(0, i32)"),
      .inputs = 2, .outputs = 2, .numbers = 1, .operands = operands, .number = &(map_number){.as_i64 = loss->classes}});
  launch("finish_odds", target_dtype, &params);
  tide_run_product(&(tide_product){
      a, grouped_b, .entry = "redo_logits", .body = "OUTPUT(0, INPUT(1, bool) ? INPUT(0, f32) : INPUT(2, f32))",
      .inputs = 2, .outputs = 1, .offsets = &odds->offsets,
      .operands = (tide_tensor[]){tide_narrow(&odds->redone, 0, 0, loss->rows), out, out}});
}
