// The start of every header that both host C and device code include. NVRTC has no standard headers.
#pragma once

#ifdef __CUDACC__
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define INT64_MAX 0x7fffffffffffffffLL
#define INT64_MIN (-INT64_MAX - 1)
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#else
#include <assert.h>
#include <math.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>
#endif

#include "runtime/fault.h"

TIDE_INLINE int64_t tide_min(int64_t a, int64_t b) { return a < b ? a : b; }
TIDE_INLINE int64_t tide_max(int64_t a, int64_t b) { return a > b ? a : b; }
TIDE_INLINE int64_t tide_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A tensor of up to three dimensions, as a kernel sees it. Strides are in elements.
typedef struct {
  void *data;
  int64_t stride[3];
} tide_strided;
