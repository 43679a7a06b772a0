// Element types, and their conversion on the host.
#pragma once
#include "runtime/dtype_table.h"
#include "runtime/tide.h"

typedef struct {
  int bytes;
  tide_dtype_kind kind;
  int digits;
  double least;
  tide_dtype accumulator;
  int cublas, nccl, dlpack;
  const char *safetensors, *torch;
} tide_dtype_traits;

// Static, so that the MPI plug-in has it without linking to tide.
#define TIDE_TRAITS_OF(id, name, bytes, kind, digits, least, accumulator, ...)                                         \
  [TIDE_##id] = {bytes, kind, digits, least, TIDE_##accumulator, __VA_ARGS__},
static const tide_dtype_traits tide_traits[] = {TIDE_DTYPE_TABLE(TIDE_TRAITS_OF)};
enum { TIDE_DTYPE_COUNT = sizeof tide_traits / sizeof *tide_traits };

static inline int64_t tide_dtype_size(tide_dtype dtype) { return tide_traits[dtype].bytes; }
static inline bool tide_is_floating(tide_dtype dtype) { return tide_traits[dtype].kind == TIDE_FLOATING; }
static inline bool tide_is_half(tide_dtype dtype) { return dtype == TIDE_F16 || dtype == TIDE_BF16; }
static inline bool tide_is_float8(tide_dtype dtype) { return dtype == TIDE_F8E4M3 || dtype == TIDE_F8E5M2; }
static inline tide_dtype tide_accumulator(tide_dtype dtype) { return tide_traits[dtype].accumulator; }

// The one of the higher kind; or, within a kind, the smallest dtype with the precision and the range of both.
tide_dtype tide_promote(tide_dtype a, tide_dtype b);
// Whether a number is one of an integer dtype's values. Floating point holds any, by rounding.
bool tide_holds(tide_dtype dtype, double value);

// CPU kernels convert runs of elements to double or int64_t, so that one loop serves every dtype. Strides are in
// elements. A float becomes an integer by truncation, saturating at 64 bits with NaN as 0; narrower integers wrap.
void tide_load(double *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count);
void tide_store(void *to, tide_dtype dtype, int64_t stride, const double *from, int64_t count);
void tide_load_integers(int64_t *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count);
void tide_store_integers(void *to, tide_dtype dtype, int64_t stride, const int64_t *from, int64_t count);
double tide_round_to(tide_dtype dtype, double value); // leaves it as it is for an integer dtype
