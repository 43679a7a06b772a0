// The product of two matrices of 8-bit floats, times their scales.
#include "kernels/elementwise/elementwise.h"
#include "kernels/float8/params.h"
#include "kernels/matmul/matmul.h"

enum { FIRST_ARCHITECTURE = 89 };

typedef struct {
  const tide_tensor *a, *b, *a_scale, *b_scale, *bias;
  tide_tensor *into;
  int dtype;
  bool overwrite, fast;
} scaled_args;

static void apply(const map_function *function, const tide_tensor *sums, const tide_tensor *operand) {
  if (operand) tide_map(function, (tide_operand[MAP_INPUTS]){{sums, 0}, {operand, 0}}, sums);
}

static tide_tensor as_batch(const tide_tensor *x) { return tide_reshape(x, TIDE_SHAPE(1, x->shape[0], x->shape[1])); }

// Each term is exact in f32.
static void multiply_widened(const scaled_args *s, const tide_tensor *c, bool accumulate) {
  tide_tensor a = tide_cast(s->a, TIDE_F32), b = tide_transpose(s->b, 0, 1), sums = tide_empty_like(c, TIDE_F32);
  b = tide_cast(&b, TIDE_F32), b = tide_transpose(&b, 0, 1);
  tide_tensor batch = as_batch(&sums);
  tide_multiply(as_batch(&a), as_batch(&b), NULL, &batch, false);
  apply(&map_mul, &sums, s->a_scale), apply(&map_mul, &sums, s->b_scale);
  apply(&map_add, &sums, s->bias), apply(&map_add, &sums, accumulate ? c : NULL);
  tide_copy(c, &sums);
}

// The matrix itself if the tensor cores can read it so, and else a copy that zeros fill up to these sizes.
static tide_tensor as_operand(const tide_tensor *x, int64_t rows, int64_t depth) {
  if (x->shape[0] == rows && x->shape[1] == depth && tide_rows_aligned(x, FLOAT8_UNIT) && x->stride[0] >= depth &&
      x->stride[0] % FLOAT8_UNIT == 0 && x->stride[0] <= INT32_MAX)
    return *x;
  bool fits = x->shape[0] == rows && x->shape[1] == depth;
  tide_tensor copy = (fits ? tide_empty : tide_zeros)(x->device, x->dtype, TIDE_SHAPE(rows, depth));
  tide_tensor corner = tide_narrow(&copy, 0, 0, x->shape[0]);
  corner = tide_narrow(&corner, 1, 0, x->shape[1]);
  tide_copy(&corner, x);
  return copy;
}

static const float *aligned_scale(const tide_tensor *scale) {
  if (!scale) return NULL;
  return (const float *)((uintptr_t)scale->data % TIDE_VECTOR_BYTES ? tide_clone(scale, TIDE_F32).data : scale->data);
}

static void multiply_gpu(const scaled_args *s, const tide_tensor *c, bool accumulate) {
  int64_t m = c->shape[0], n = float8_padded(c->shape[1]), k = float8_padded(s->a->shape[1]);
  if (tide_max(m, tide_max(n, k)) > INT32_MAX) tide_fail("a matrix may have at most 2^31 - 16 rows and columns");
  tide_tensor columns = tide_transpose(s->b, 0, 1), a = as_operand(s->a, m, k), b = as_operand(&columns, n, k);
  // The library adds a bias only to half precision. What it cannot do is done afterwards, in f32.
  bool direct = n == c->shape[1] && (uintptr_t)c->data % TIDE_VECTOR_BYTES == 0 && (!s->bias || tide_is_half(c->dtype));
  tide_tensor sums = direct ? *c : tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(m, n));
  tide_gpu_gemm(&(tide_gemm){
      a.data, b.data, direct && s->bias ? tide_aligned_bias(s->bias, c->dtype).data : NULL, sums.data,
      .problem = {m, n, k, 1, a.dtype, sums.dtype, direct && accumulate, .a = {a.stride[0]},
                  .b = {b.stride[0], .transposed = true}, .c = {n}, .b_dtype = b.dtype, .fast_sums = s->fast},
      .a_scale = aligned_scale(s->a_scale), .b_scale = aligned_scale(s->b_scale)});
  if (direct) return;
  sums = tide_narrow(&sums, 1, 0, c->shape[1]);
  apply(&map_add, &sums, s->bias && accumulate ? c : NULL);
  const tide_tensor *added = s->bias ? s->bias : accumulate ? c : NULL;
  tide_map(added ? &map_add : &map_copy, (tide_operand[MAP_INPUTS]){{&sums, 0}, {added, 0}}, c);
}

static void check_operand(const tide_tensor *x, const char *name) {
  if (!tide_is_float8(x->dtype))
    tide_fail("%s must be f8e4m3 or f8e5m2, got %s; tide.quantize converts it", name, tide_dtype_names[x->dtype]);
}

// [m,k] by [k,n]. `into` is added to in place of a result, or with `overwrite` written.
static void scaled_matmul(const scaled_args *s, tide_tensor *results) {
  const tide_tensor *a = s->a, *b = s->b;
  check_operand(a, "a"), check_operand(b, "b");
  if (a->dtype == TIDE_F8E5M2 && b->dtype == TIDE_F8E5M2) tide_fail("a and b are both f8e5m2, but one must be f8e4m3");
  if (a->rank != 2 || b->rank != 2 || a->shape[1] != b->shape[0])
    tide_fail("a %s and b %s must be [m,k] and [k,n]", TIDE_SHAPE_TEXT(a), TIDE_SHAPE_TEXT(b));
  tide_check_array(s->a_scale, "a_scale", TIDE_F32, 0, a->shape);
  tide_check_array(s->b_scale, "b_scale", TIDE_F32, 0, a->shape);
  if (s->bias) tide_check_floating(s->bias, "bias"), tide_check_sizes(s->bias, "bias", 1, &b->shape[1]);
  tide_dtype dtype = s->into ? s->into->dtype : s->dtype >= 0 ? (tide_dtype)s->dtype : TIDE_BF16;
  if (!tide_is_half(dtype) && dtype != TIDE_F32)
    tide_fail("the result's dtype must be f32, f16 or bf16, got %s", tide_dtype_names[dtype]);
  if (s->into) tide_check_buffer(s->into, "into", dtype, TIDE_SHAPE(a->shape[0], b->shape[1]));
  const tide_tensor *others[] = {s->a_scale, s->b_scale, s->bias};
  for (int i = 0; i < 3 && s->into; i++)
    if (others[i] && tide_may_overlap(s->into, others[i])) tide_fail("into overlaps an input");
  if (a->device == TIDE_CUDA && tide_gpu()->architecture < FIRST_ARCHITECTURE)
    tide_fail("FP8 products need a GPU of sm_%d or later, and this one is sm_%d; use bf16", FIRST_ARCHITECTURE,
              tide_gpu()->architecture);
  tide_tensor c = s->into ? *s->into : tide_empty(a->device, dtype, TIDE_SHAPE(a->shape[0], b->shape[1]));
  if (!s->into) results[0] = c;
  if (tide_count(&c) == 0) return;
  (a->device == TIDE_CUDA && a->shape[1] > 0 ? multiply_gpu : multiply_widened)(s, &c, s->into && !s->overwrite);
}
TIDE_OP(scaled_matmul, scaled_args, TIDE_ARG(a), TIDE_ARG(b), TIDE_OPTION(a_scale), TIDE_OPTION(b_scale),
        TIDE_OPTION(bias), TIDE_OPTION(dtype, TIDE_DTYPES), TIDE_OPTION(fast), TIDE_OPTION(into),
        TIDE_OPTION(overwrite))
