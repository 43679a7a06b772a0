// Element types, and their conversion on the host.
#ifndef TIDE_DTYPE_H
#define TIDE_DTYPE_H

#include "runtime/tide.h"

static inline int64_t tide_dtype_size(tide_dtype dtype) { return (const int[]){1, 1, 4, 8, 2, 2, 4, 8}[dtype]; }
static inline bool tide_is_floating(tide_dtype dtype) { return dtype >= TIDE_F16; }
static inline bool tide_is_half(tide_dtype dtype) { return dtype == TIDE_F16 || dtype == TIDE_BF16; }

// The type that sums of this type are kept in.
static inline tide_dtype tide_accumulator(tide_dtype dtype) {
  return !tide_is_floating(dtype) ? TIDE_I64 : dtype == TIDE_F64 ? TIDE_F64 : TIDE_F32;
}

tide_dtype tide_promote(tide_dtype a, tide_dtype b);
// Whether a number is one of an integer dtype's values. Floating point holds any, by rounding.
bool tide_holds(tide_dtype dtype, double value);

// CPU kernels convert runs of elements to double or int64_t, so that one loop serves every dtype. Strides are in
// elements. A float becomes an integer by truncation, saturating at 64 bits with NaN as 0; narrower integers wrap.
void tide_load(double *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count);
void tide_store(void *to, tide_dtype dtype, int64_t stride, const double *from, int64_t count);
void tide_load_integers(int64_t *to, const void *from, tide_dtype dtype, int64_t stride, int64_t count);
void tide_store_integers(void *to, tide_dtype dtype, int64_t stride, const int64_t *from, int64_t count);
double tide_round_to(tide_dtype dtype, double value);

#endif
