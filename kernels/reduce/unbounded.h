// The CPU's sums and products with an exponent of their own, which cannot leave the range on the way. They are slow, so
// a column is reduced this way only after the usual way has left the range.
#pragma once
#include "kernels/reduce/reduce.h"

// Whether a total may have overflowed, or lost its digits. Products and squares are always totalled in f64, which has
// room for the square of any narrower number.
static inline bool left_range(int kind, bool entries_are_f64, double total) {
  if (kind == REDUCE_SUM) return !(fabs(total) < INFINITY);
  bool may_leave = kind == REDUCE_PROD || (kind == REDUCE_SQUARES && entries_are_f64);
  return may_leave && !(fabs(total) > 0x1p-900 && fabs(total) < INFINITY);
}

typedef struct {
  double fraction; // times 2^exponent
  int64_t exponent;
} unbounded;

static inline double times_power_of_two(double x, int64_t exponent) {
  return ldexp(x, (int)tide_max(-4096, tide_min(exponent, 4096))); // further out, every result is 0 or infinite
}

// False for an infinity or NaN. The first total was then right to be one too, and there is no need to go on.
static inline bool unbounded_include(unbounded *total, int kind, double x, double centre) {
  if (!(fabs(x) < INFINITY)) return false;
  int halved = fabs(x - centre) == INFINITY, exponent = 0, carry = 0;
  double fraction = frexp(halved ? x / 2 - centre / 2 : x - centre, &exponent);
  exponent += halved;
  if (kind == REDUCE_SQUARES) fraction *= fraction, exponent *= 2;
  if (kind == REDUCE_PROD) {
    total->fraction = frexp(total->fraction * fraction, &carry);
    total->exponent += exponent + carry;
  } else if (fraction != 0) {
    int64_t top = total->fraction == 0 ? exponent : tide_max(total->exponent, exponent);
    total->fraction =
        times_power_of_two(total->fraction, total->exponent - top) + times_power_of_two(fraction, exponent - top);
    total->exponent = top;
  }
  return true;
}

// Only squares have a root taken, and their exponent is even.
static inline double unbounded_result(unbounded total, double divisor, bool root) {
  double fraction = total.fraction / divisor;
  return root ? times_power_of_two(sqrt(fraction), total.exponent / 2) : times_power_of_two(fraction, total.exponent);
}
