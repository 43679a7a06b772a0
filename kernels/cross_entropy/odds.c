#include "kernels/cross_entropy/odds.h"

#include <stdio.h>

#include "kernels/elementwise/elementwise.h"
#include "kernels/matmul/product.h"

enum { WIDTH = 8, MOST_SIZE = 1 << 24, LEAST_CLASSES = 1 << 12, LEAST_LOGITS = 1 << 25, MOST_WIDTH = 1 << 12 };
enum { SOFTCAP = CURVE_MAX_NUMBERS, PER_SOFTCAP, CLASSES, NUMBERS, MOST_TEXT = 1 << 14 };
static_assert(SOFTCAP == 28 && NUMBERS <= (int)PRODUCT_MAX_NUMBERS, "the texts below name the numbers");

static const char CAP[] = "const f32 ratio = (Math<f32, true>().tanh(logit * NUMBER(29, f32))); "
                          "logit = NUMBER(28, f32) * ratio; slope *= 1 - ratio * ratio;";
// The epilogue's instructions delay the products, so it has no guards. A slope that needs one makes the sum NaN.
#define ODDS(left_out)                                                                                                 \
  "%s const f32 odds = " left_out " ? 0 : fast_exp2(fma(logit, LOG2E, INPUT(1, f32))); "                               \
  "OUTPUT(0, odds * slope) OUTPUT(1, %s)"
static const char *const BODIES[] = {ODDS("column == INPUT(2, i32)"),
                                     ODDS("column == INPUT(2, i32) || column >= NUMBER(30, i32)")};

static bool has_dense_rows(const tide_tensor *x) {
  return tide_is_contiguous(x) && tide_moves_in_vectors(x, WIDTH) && x->shape[1] <= MOST_SIZE;
}

tide_odds tide_start_odds(const tide_tensor *x, const tide_tensor *weight, int64_t chunk, const char *curve,
                          const char *numbers) {
  int64_t classes = weight->shape[1], width = weight->shape[2];
  if (x->device != TIDE_CUDA || x->dtype != TIDE_BF16 || tide_gpu()->architecture != 90 || classes % WIDTH != 0 ||
      classes < LEAST_CLASSES || chunk * classes < LEAST_LOGITS || width == 0 || width > MOST_WIDTH ||
      !has_dense_rows(x) || !has_dense_rows(weight))
    return (tide_odds){0};
  tide_odds odds = {.curve = curve ? curve : "", .numbers = numbers ? numbers : ""};
  odds.scales = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(x->shape[1], 1));
  odds.scaled_x = tide_empty(TIDE_CUDA, TIDE_BF16, TIDE_SHAPE(1, chunk, width));
  odds.sums = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(chunk, 1));
  odds.redone = tide_empty_like(&odds.sums, TIDE_BOOL), odds.ids = tide_empty_like(&odds.sums, TIDE_I32);
  odds.shifts = tide_empty_like(&odds.sums, TIDE_F32), odds.target_slopes = tide_empty_like(&odds.sums, TIDE_F32);
  odds.offsets = tide_empty(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(2));
  return odds;
}

static const char *formatted(const char *format, const char *first, const char *second) {
  char text[MOST_TEXT];
  if (snprintf(text, sizeof text, format, first, second) >= MOST_TEXT) tide_fail("the curve is too long");
  return tide_intern(text);
}

static void launch(const char *entry, const char *curve, tide_dtype target_dtype, const odds_params *params) {
  tide_launch(&(tide_kernel){"kernels/cross_entropy/odds.cu",
                             entry,
                             {TIDE_TYPE("TARGET", target_dtype), TIDE_TEXT("BODY", curve)},
                             .blocks = tide_ceil_div(params->loss.rows, ODDS_THREADS / TIDE_WARP),
                             .threads = ODDS_THREADS},
              params);
}

void tide_find_odds(const tide_odds *odds, int64_t first, const tide_tensor *x, const tide_tensor *weight,
                    const tide_tensor *logits, tide_dtype target_dtype, const cross_entropy_params *loss) {
  odds_params params = {*loss,
                        x->data,
                        weight->data,
                        odds->scaled_x.data,
                        (float *)odds->shifts.data,
                        (float *)odds->target_slopes.data,
                        (float *)odds->sums.data,
                        (float *)odds->scales.data + first,
                        (int32_t *)odds->ids.data,
                        (int32_t *)odds->offsets.data,
                        (bool *)odds->redone.data,
                        x->shape[2],
                        weight->shape[1]};
  map_number number[MAP_MAX_NUMBERS] = {0};
  if (tide_read_numbers(number, odds->numbers) > CURVE_MAX_NUMBERS) tide_fail("the curve has too many numbers");
  number[SOFTCAP].as_f32 = (float)loss->softcap, number[PER_SOFTCAP].as_f32 = (float)loss->per_softcap;
  number[CLASSES].as_i64 = loss->classes;
  memcpy(params.number, number, sizeof params.number);
  const char *curve =
      formatted("f32 logit = INPUT(0, f32); f32 slope = 1; %s %s", odds->curve, loss->softcap > 0 ? CAP : "");

  const char *summed = *odds->curve ? "fma(slope, 0.F, odds)" : "odds";
  tide_tensor a = tide_select(x, 0, 0), grouped_b = tide_transpose(weight, 1, 2), out = tide_select(logits, 0, 0);
  launch("start_odds", curve, target_dtype, &params);
  tide_tensor operands[] = {tide_narrow(&odds->shifts, 0, 0, loss->rows), tide_narrow(&odds->ids, 0, 0, loss->rows),
                            out, tide_narrow(&odds->sums, 0, 0, loss->rows)};
  tide_run_product(&(tide_product){a, tide_select(&grouped_b, 0, 0), .entry = "odds",
                                   .body = formatted(BODIES[out.shape[1] > loss->classes], curve, summed), .inputs = 2,
                                   .outputs = 2, .numbers = NUMBERS, .operands = operands, .number = number,
                                   .costly = true});
  launch("finish_odds", curve, target_dtype, &params);
  tide_run_product(&(tide_product){
      a, grouped_b, .entry = "redo_products", .body = "OUTPUT(0, INPUT(1, bool) ? INPUT(0, f32) : INPUT(2, f32))",
      .inputs = 2, .outputs = 1, .offsets = &odds->offsets,
      .operands = (tide_tensor[]){tide_narrow(&odds->redone, 0, 0, loss->rows), out, out}});
  launch("redo_rows", curve, target_dtype, &params);
}
