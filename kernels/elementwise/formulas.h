// Helpers for the expressions of functions.h. The includer defines `real`, and `sigmoid` and `quotient` for it.
#ifndef TIDE_FORMULAS_H
#define TIDE_FORMULAS_H

TIDE_SHARED real sigmoid_slope(real x) {
  real small = sigmoid(-fabs(x)); // 1 - sigmoid(|x|) would cancel
  return small * (1 - small);
}

// x times a gate that may have closed completely, where an infinite x must give 0 and not NaN.
TIDE_SHARED real gated(real x, real gate) { return gate == 0 ? 0 : x * gate; }

// The derivative of x sigmoid(u), given u and du/dx.
TIDE_SHARED real gated_slope(real x, real logit, real logit_slope) {
  real gate = sigmoid(logit);
  return gate + gated(x * logit_slope, gate * (1 - gate));
}

// GELU's (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))) / 2 is the sigmoid of this.
TIDE_SHARED real gelu_logit(real x) { return x * ((real)1.5957691216057308 + (real)0.07135481627260025 * x * x); }
TIDE_SHARED real gelu_logit_slope(real x) { return (real)1.5957691216057308 + (real)0.21406444881780076 * x * x; }

TIDE_SHARED real normal_cdf(real x) { return erfc(x * (real)-0.7071067811865476) / 2; }
TIDE_SHARED real normal_pdf(real x) { return exp(-x * x / 2) * (real)0.3989422804014327; }

// Remainders take the divisor's sign, as Lua's do.
TIDE_SHARED real real_mod(real x, real y) {
  real rest = fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

TIDE_SHARED real real_floor_divide(real x, real y) {
  real rest = fmod(x, y);
  return y == 0 ? x / y : rint((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
}

// Integer division by 0 gives 0, as in NumPy, and that by -1 must not overflow.
TIDE_SHARED int64_t integer_mod(int64_t x, int64_t y) {
  int64_t rest = y == 0 || y == -1 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

TIDE_SHARED int64_t integer_floor_divide(int64_t x, int64_t y) {
  if (y == 0 || y == -1) return x * y;
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

TIDE_SHARED int64_t integer_pow(int64_t x, int64_t y) {
  if (y < 0) return x == 1 || x == -1 ? (y % 2 ? x : 1) : 0;
  int64_t power = 1;
  for (; y > 0; y /= 2, x *= x)
    if (y % 2) power *= x;
  return power;
}

#endif
