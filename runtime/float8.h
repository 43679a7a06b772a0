// The two 8-bit floats, for host and device code alike. Both round to nearest, with ties to even. f8e5m2 is the upper
// byte of an f16, and overflows to infinity as that does. f8e4m3 has no infinity: all that is beyond 448 becomes 448.
#pragma once
#include "runtime/fault.h"

enum { TIDE_E4M3 = 3, TIDE_E5M2 = 2 }; // each format is known here by the bits of its fraction
enum { TIDE_FLOAT8_NAN = 0x7f, TIDE_E4M3_MOST = 0x7e, TIDE_E5M2_INFINITY = 0x7c };

typedef union {
  float value;
  unsigned bits;
} tide_float_bits;

TIDE_INLINE unsigned tide_bits_of_float(float value) {
  tide_float_bits both = {value};
  return both.bits;
}

TIDE_INLINE float tide_float_of_bits(unsigned bits) {
  tide_float_bits both;
  both.bits = bits;
  return both.value;
}

// By how much f32's bias of the exponent is larger, in the place of f32's exponent.
TIDE_INLINE unsigned tide_float8_rebias(int format) { return (format == TIDE_E4M3 ? 127U - 7 : 127U - 15) << 23; }

TIDE_INLINE float tide_from_float8(unsigned code, int format) {
  unsigned size = code & 0x7f, sign = (code & 0x80) << 24, one = 127U << 23;
  if (size > (format == TIDE_E4M3 ? TIDE_E4M3_MOST : TIDE_E5M2_INFINITY)) return tide_float_of_bits(0x7fffffff);
  if (format == TIDE_E5M2 && size == TIDE_E5M2_INFINITY) return tide_float_of_bits(sign | 0x7f800000);
  return tide_float_of_bits(sign | size << (23 - format)) * tide_float_of_bits(one + tide_float8_rebias(format));
}

TIDE_INLINE unsigned char tide_to_float8(float value, int format) {
  unsigned bits = tide_bits_of_float(value), size = bits & 0x7fffffff, dropped = 23U - (unsigned)format;
  unsigned least_normal = tide_float8_rebias(format) + (1U << 23), code = 0;
  unsigned most = format == TIDE_E4M3 ? TIDE_E4M3_MOST : TIDE_E5M2_INFINITY;
  if (size < least_normal) { // rounded by adding a number whose last place is the least subnormal
    unsigned anchor = least_normal + (dropped << 23);
    code = tide_bits_of_float(tide_float_of_bits(size) + tide_float_of_bits(anchor)) - anchor;
  } else {
    code = (size - tide_float8_rebias(format) + (1U << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  }
  return (unsigned char)(size > 0x7f800000 ? TIDE_FLOAT8_NAN : (bits >> 24 & 0x80) | (code < most ? code : most));
}
