// Helpers for the expressions of functions.h. The includer defines `real`, and `sigmoid`, `quotient` and `bounded` for
// it.
#pragma once
TIDE_INLINE real sigmoid_slope(real x) {
  real small = sigmoid(-fabs(x)); // 1 - sigmoid(|x|) would cancel
  return small * (1 - small);
}

// What `where` masks gets a gradient of 0, which must stay 0 although the slope there may be infinite or NaN.
TIDE_INLINE real unless_zero(real factor, real product) { return factor == 0 ? 0 : product; }

// a b / c^2. Each division goes to a factor that it brings towards 1, so no step leaves the range before the last.
TIDE_INLINE real product_over_square(real a, real b, real c) {
#ifndef __CUDACC__ // for a CPU, the choices below are branches that it cannot predict
  if (isnormal(a / c) && isnormal(b / c)) return a / c * (b / c);
#endif
  bool shrinks = fabs(c) > 1, a_first = (fabs(a) > fabs(b)) == shrinks;
  real first = quotient(a_first ? a : b, c), second = a_first ? b : a;
  bool divides_second = (fabs(second) > 1) == shrinks;
  return unless_zero(first, quotient(divides_second ? second : first, c) * (divides_second ? first : second));
}

// g y / (x^2 + y^2), and 0 at the origin and at infinity.
TIDE_INLINE real atan2_gradient(real x, real y, real g) {
  bool steep = fabs(x) > fabs(y);
  real longer = steep ? x : y, ratio = quotient(steep ? y : x, longer);
  return (x == 0 && y == 0) || fabs(longer) == INFINITY
             ? 0
             : product_over_square(quotient(g, 1 + ratio * ratio), y, longer);
}

// g y x^(y - 1). For a negative y that power can be out of range where x^y is not.
TIDE_INLINE real pow_gradient(real x, real y, real g) {
  real product = g * (y == 2 ? x : pow(x, y < 0 ? y : y - 1));
  return (y < 0 ? quotient(product, x) : product) * y;
}

// x times a gate that may have closed completely, where an infinite x must give 0 and not NaN.
TIDE_INLINE real gated(real x, real gate) { return unless_zero(gate, x * gate); }

TIDE_INLINE real silu_slope(real x) {
  real gate = sigmoid(x);
  return gate + gated(x, gate - gate * gate);
}

// GELU's (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))) / 2 is a sigmoid, which from 30 either way is exactly 0 or 1.
// Bounding x there is cheaper than guarding each product, and the value and the slope share most of their work.
TIDE_INLINE real gelu_input(real x) { return bounded(bounded(x, -30, true), 30, false); }
TIDE_INLINE real gelu_gate(real x) {
  return sigmoid(x * ((real)1.5957691216057308 + (real)0.07135481627260025 * (x * x)));
}
TIDE_INLINE real gelu_tanh_value(real x) { return bounded(x, -30, true) * gelu_gate(gelu_input(x)); }
TIDE_INLINE real gelu_tanh_slope(real x) {
  real near = gelu_input(x), gate = gelu_gate(near);
  return gate + near * ((real)1.5957691216057308 + (real)0.21406444881780076 * (near * near)) * (gate - gate * gate);
}

TIDE_INLINE real normal_cdf(real x) { return erfc(x * (real)-0.7071067811865476) / 2; }
TIDE_INLINE real normal_pdf(real x) { return exp(-x * x / 2) * (real)0.3989422804014327; }

// Remainders take the divisor's sign, as Lua's do.
TIDE_INLINE real real_mod(real x, real y) {
  real rest = fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

TIDE_INLINE real real_floor_divide(real x, real y) {
  real rest = fmod(x, y);
  return y == 0 ? x / y : rint((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
}

// Integer division by 0 gives 0, as in NumPy, and that by -1 must not overflow.
TIDE_INLINE int64_t integer_mod(int64_t x, int64_t y) {
  int64_t rest = y == 0 || y == -1 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

TIDE_INLINE int64_t integer_floor_divide(int64_t x, int64_t y) {
  if (y == 0 || y == -1) return x * y;
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

TIDE_INLINE int64_t integer_pow(int64_t x, int64_t y) {
  if (y < 0) return x == 1 || x == -1 ? (y % 2 ? x : 1) : 0;
  int64_t power = 1;
  for (; y > 0; y /= 2, x *= x)
    if (y % 2) power *= x;
  return power;
}
