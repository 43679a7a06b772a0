// Casts a matrix to an 8-bit float with one scale, in the two layouts that products need. quantize.cu has the design.
#include "kernels/elementwise/copy.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/float8/params.h"

typedef struct {
  const tide_tensor *x;
  int dtype;
  bool by_rows, by_columns;
  tide_tensor *history;
  // The planner gives these in place of x: a body for `fuse`, whose outputs have this dtype and lie side by side.
  const char *body, *numbers;
  tide_tensors inputs;
  int64_t parts;
  int source;
} quantize_args;

static int format_of(int dtype) { return dtype == TIDE_F8E4M3 ? TIDE_E4M3 : TIDE_E5M2; }

static void quantize_cpu(const quantize_args *a, const quantize_params *p) {
  tide_tensor wide = tide_clone(a->x, TIDE_F32);
  const float *x = (const float *)wide.data;
  int64_t rows = p->rows, columns = p->columns;
  uint32_t peak = 0;
  for (int64_t i = 0; i < rows * columns; i++) {
    uint32_t size = tide_bits_of_float(fabsf(x[i]));
    peak = size > peak ? size : peak;
  }
  int format = format_of(a->dtype);
  *p->scale = tide_float_of_bits(scale_for_peak(peak, format));
  if (p->history) p->history->scale = tide_bits_of_float(*p->scale);
  float factor = 1 / *p->scale;
#pragma omp parallel for if (rows * columns >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < p->column_pitch; row++) {
    for (int64_t column = 0; column < p->row_pitch; column++) {
      uint8_t code = row < rows && column < columns ? tide_to_float8(x[row * columns + column] * factor, format) : 0;
      if (p->by_rows && row < rows) p->by_rows[row * p->row_pitch + column] = code;
      if (p->by_columns && column < columns) p->by_columns[column * p->column_pitch + row] = code;
    }
  }
}

static void quantize_gpu(const quantize_args *a, quantize_params *p) {
  char dtypes[QUANTIZE_MAX_INPUTS * 8], *end = dtypes;
  int64_t vectors = 0, bytes = 0;
  for (int k = 0; k < a->inputs.count; k++) {
    const tide_tensor *x = a->inputs.at[k];
    if (k > 0) *end++ = ',';
    end = stpcpy(end, tide_dtype_names[x->dtype]);
    p->input[k] = tide_strided_of(x);
    vectors |= (int64_t)tide_moves_in_vectors(x, QUANTIZE_WIDTH) << k;
    bytes += tide_moves_in_vectors(x, QUANTIZE_WIDTH) ? tide_dtype_size(x->dtype) : 8;
  }
  int64_t across = tide_ceil_div(p->columns, QUANTIZE_TILE), tiles = across * tide_ceil_div(p->rows, QUANTIZE_TILE);
  p->tiles = (uint32_t)tiles, p->tiles_across = tide_divisor_of(tide_max(across, 1));
  // Enough bytes in flight to fill the memory's bandwidth, within 64 registers.
  int64_t unrolled = bytes <= 2 ? 4 : bytes <= 6 ? 2 : 1, resident = bytes <= 6 ? 4 : 2;
  tide_kernel kernel = {"kernels/float8/quantize.cu",
                        "quantize",
                        {TIDE_TEXT("BODY", tide_intern(a->body)), TIDE_TEXT("DTYPES", tide_intern(dtypes)),
                         TIDE_INT("INPUTS", a->inputs.count), TIDE_INT("PARTS", a->parts), TIDE_INT("VECTORS", vectors),
                         TIDE_TYPE("ROUNDING", a->source), TIDE_INT("UNROLLED", unrolled),
                         TIDE_TYPE("FORMAT", a->dtype), TIDE_INT("RESIDENT", resident)},
                        .blocks = tiles,
                        .threads = QUANTIZE_THREADS};
  if (!p->history) p->history = (quantize_history *)tide_zeros(TIDE_CUDA, TIDE_I32, TIDE_SHAPE(3)).data;
  tide_launch(&kernel, p);
  p->is_second = true;
  kernel.blocks = tide_max(tide_min(tiles, resident * tide_gpu()->multiprocessors), 1);
  tide_launch(&kernel, p);
}

// The results are the scale; the values as [rows,columns]; and as [columns,rows]. Zeros pad the last dimension of each
// to a multiple of 16. `history` is three i32 zeros at first, and makes later calls faster if their values are alike.
static void cast_matrix(const quantize_args *a, quantize_params *p, tide_tensor *results) {
  if (a->dtype < 0 || !tide_is_float8((tide_dtype)a->dtype))
    tide_fail("dtype must be f8e4m3 or f8e5m2, got %s", a->dtype < 0 ? "nothing" : tide_dtype_names[a->dtype]);
  if (a->history) tide_check_buffer(a->history, "history", TIDE_I32, TIDE_SHAPE(3));
  const tide_tensor *like = a->inputs.at[0];
  int64_t rows = like->shape[0], columns = like->shape[1] * a->parts;
  if (tide_max(rows, columns) > INT32_MAX - QUANTIZE_TILE)
    tide_fail("a matrix may have at most 2^31 - %d rows and columns", QUANTIZE_TILE + 1);
  p->rows = (int)rows, p->columns = (int)like->shape[1];
  p->row_pitch = float8_padded(columns), p->column_pitch = float8_padded(rows);
  results[0] = tide_empty(like->device, TIDE_F32, 0, NULL);
  if (a->by_rows) results[1] = tide_empty(like->device, (tide_dtype)a->dtype, TIDE_SHAPE(rows, p->row_pitch));
  if (a->by_columns) results[2] = tide_empty(like->device, (tide_dtype)a->dtype, TIDE_SHAPE(columns, p->column_pitch));
  p->scale = (float *)results[0].data;
  p->by_rows = a->by_rows ? (uint8_t *)results[1].data : NULL;
  p->by_columns = a->by_columns ? (uint8_t *)results[2].data : NULL;
  p->history = a->history ? (quantize_history *)a->history->data : NULL;
  if (like->device == TIDE_CUDA)
    quantize_gpu(a, p);
  else
    quantize_cpu(a, p);
}

static void quantize(const quantize_args *given, tide_tensor *results) {
  quantize_args a = *given;
  if (!tide_is_half(a.x->dtype) && a.x->dtype != TIDE_F32)
    tide_fail("x must be f32, f16 or bf16, got %s; convert it with :to(\"f32\")", tide_dtype_names[a.x->dtype]);
  if (a.x->rank != 2) tide_fail("x must be a matrix, got %s", TIDE_SHAPE_TEXT(a.x));
  a.inputs = (tide_tensors){1, &a.x}, a.body = "OUTPUT(0, INPUT(0, f32))", a.parts = 1, a.source = TIDE_F32;
  cast_matrix(&a, &(quantize_params){0}, results);
}
#define QUANTIZE_PARAMETERS                                                                                            \
  TIDE_ARG(dtype, TIDE_DTYPES), TIDE_OPTION(by_rows), TIDE_OPTION(by_columns), TIDE_OPTION(history)
TIDE_OP(quantize, quantize_args, TIDE_ARG(x), QUANTIZE_PARAMETERS)

static void quantize_fused(const quantize_args *a, tide_tensor *results) {
  if (a->inputs.count < 1 || a->inputs.count > QUANTIZE_MAX_INPUTS || a->inputs.at[0]->rank != 2)
    tide_fail("inputs must be from 1 to %d matrices", QUANTIZE_MAX_INPUTS);
  const tide_tensor *like = a->inputs.at[0];
  if (like->device != TIDE_CUDA) tide_fail("the tensors must be on cuda");
  for (int k = 1; k < a->inputs.count; k++) tide_check_sizes(a->inputs.at[k], "each input", 2, like->shape);
  if (a->parts < 1 || a->parts > QUANTIZE_MAX_PARTS || (a->parts > 1 && like->shape[1] % FLOAT8_UNIT != 0))
    tide_fail("parts must be 1, or %d of a multiple of %d columns", QUANTIZE_MAX_PARTS, FLOAT8_UNIT);
  if (a->source < 0 || !tide_is_floating((tide_dtype)a->source)) tide_fail("source must be floating point");
  quantize_params p = {0};
  static_assert((int)QUANTIZE_MAX_NUMBERS == MAP_MAX_NUMBERS, "the numbers must fit");
  tide_read_numbers(p.number, a->numbers);
  cast_matrix(a, &p, results);
}
TIDE_OP(quantize_fused, quantize_args, TIDE_ARG(body), TIDE_ARG(inputs), TIDE_ARG(numbers), TIDE_ARG(parts),
        TIDE_ARG(source, TIDE_DTYPES), QUANTIZE_PARAMETERS)
