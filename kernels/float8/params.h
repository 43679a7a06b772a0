#ifndef TIDE_FLOAT8_PARAMS_H
#define TIDE_FLOAT8_PARAMS_H

#include "kernels/elementwise/params.h"
#include "runtime/float8.h"

enum { QUANTIZE_TILE = 128, QUANTIZE_THREADS = 256, QUANTIZE_WIDTH = 8 };
enum { QUANTIZE_MAX_INPUTS = 6, QUANTIZE_MAX_PARTS = 2, QUANTIZE_MAX_NUMBERS = 128 };
enum { FLOAT8_UNIT = 16 }; // the tensor cores take rows of whole 16-byte vectors

TIDE_INLINE int64_t float8_padded(int64_t size) { return tide_ceil_div(size, FLOAT8_UNIT) * FLOAT8_UNIT; }

// What one place in a program keeps from call to call. The last two are 0 between calls.
typedef struct {
  uint32_t scale, peak; // the bits of floats
  uint32_t arrivals;
} quantize_history;

typedef struct {
  tide_strided input[QUANTIZE_MAX_INPUTS]; // [rows,columns]
  map_number number[QUANTIZE_MAX_NUMBERS];
  uint8_t *by_rows, *by_columns; // either may be NULL
  float *scale;
  quantize_history *history;
  int64_t row_pitch, column_pitch; // of the two results
  tide_divisor tiles_across;
  uint32_t tiles;
  int rows, columns; // of one part
  int is_second;
} quantize_params;

// The least power of two by which a peak must be divided to fit the format, and NaN for one that is not finite. Both
// are given as bits. f8e5m2 has range to spare, and takes powers of 16, which change less often.
TIDE_INLINE uint32_t scale_for_peak(uint32_t peak, int format) {
  if (peak >= 0x7f800000) return 0x7fffffff;
  // Each format's largest value is 1.75 times a power of two.
  int exponent = (int)((peak + 0x1fffff) >> 23) - (format == TIDE_E4M3 ? 8 : 15);
  exponent = exponent < 3 ? 3 : exponent; // which keeps the reciprocal finite
  return (uint32_t)(format == TIDE_E4M3 ? exponent : exponent | 3) << 23;
}

#endif
