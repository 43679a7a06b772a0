// What a thread keeps while it reduces its share of a row. Each starts as the total of nothing, can `add` a vector
// whose first element is at `column`, and can `merge` the total of other elements.
#pragma once
#include "kernels/common/device.cuh"

// NaN beats every number.
template <bool LARGEST, class Number> TIDE_INLINE Number extreme(Number a, Number b) {
  if constexpr (is_same<Number, f32> && LARGEST) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  if constexpr (is_same<Number, f32> && !LARGEST) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return is_same<Number, f32> || a != a || (LARGEST ? a > b : a < b) ? a : b;
}

template <bool LARGEST, class Number> TIDE_INLINE Number beaten_by_all() {
  if constexpr (is_floating<Number>) return LARGEST ? -INFINITY : INFINITY;
  return Number(LARGEST ? INT64_MIN : INT64_MAX);
}

// A second sum, scaled down, stands in if the first overflows on the way.
template <class Number> struct Sum {
  using Value = Number;
  static constexpr Number SHRINK = is_floating<Number> ? 0x1p-40 : 0;
  Number plain = 0, shrunk = 0;

  template <int N> TIDE_INLINE void add(const Number (&x)[N], i64) {
    Sum vector = {x[0], x[0] * SHRINK};
    UNROLL for (int i = 1; i < N; i++) vector.merge({x[i], x[i] * SHRINK});
    merge(vector);
  }
  TIDE_INLINE void merge(Sum other) { plain += other.plain, shrunk += other.shrunk; }
  TIDE_INLINE Number over(Number divisor) const {
    if constexpr (is_floating<Number>) {
      bool fits = fabs(plain) < INFINITY;
      return (fits ? plain : shrunk) / divisor * (fits ? 1 : 1 / SHRINK);
    } else {
      return plain;
    }
  }
};

// A product of reals has an exponent of its own, so it cannot leave the range on the way.
template <class Number> struct Product {
  using Value = Number;
  Number fraction = 1;
  i64 exponent = 0;

  TIDE_INLINE Number take_exponent(Number x) {
    int own = 0;
    if constexpr (is_floating<Number>) x = frexp(x, &own);
    exponent += own;
    return x;
  }
  template <int N> TIDE_INLINE void add(const Number (&x)[N], i64) {
    UNROLL for (int i = 0; i < N; i++) fraction *= take_exponent(x[i]);
    fraction = take_exponent(fraction);
  }
  TIDE_INLINE void merge(Product other) {
    exponent += other.exponent;
    fraction = take_exponent(fraction * other.fraction);
  }
  TIDE_INLINE Number value() const {
    if constexpr (is_floating<Number>) return ldexp(fraction, int(tide_max(-4096, tide_min(exponent, 4096))));
    return fraction;
  }
};

template <class Number, bool LARGEST> struct Extreme {
  using Value = Number;
  Number best = beaten_by_all<LARGEST, Number>();

  template <int N> TIDE_INLINE void add(const Number (&x)[N], i64) { UNROLL for (int i = 0; i < N; i++) merge({x[i]}); }
  TIDE_INLINE void merge(Extreme other) { best = extreme<LARGEST>(best, other.best); }
};

// The extreme and its first place. A thread must add its vectors in order.
template <class Number, bool LARGEST> struct PlacedExtreme {
  using Value = Number;
  Number best = beaten_by_all<LARGEST, Number>();
  i64 place = 0;

  static TIDE_INLINE bool beats(Number a, Number b) { return !(LARGEST ? a <= b : a >= b) && b == b; }
  template <int N> TIDE_INLINE void add(const Number (&x)[N], i64 column) {
    int found = -1;
    UNROLL for (int i = 0; i < N; i++) {
      if (beats(x[i], best)) best = x[i], found = i;
    }
    if (found >= 0) place = column + found;
  }
  TIDE_INLINE void merge(PlacedExtreme other) {
    if (beats(other.best, best) || (!beats(best, other.best) && other.place < place)) *this = other;
  }
};

// The maximum, and the sum of exp(x - maximum), which is rescaled whenever the maximum rises.
template <class Real> struct Exponentials {
  using Value = Real;
  Real best = -INFINITY, sum = 0;

  // The hardware's error grows with the distance from the maximum, so it falls on terms that hardly count.
  TIDE_INLINE Real term(Real x) const { return exp_for<f16>(x - shift()); }
  TIDE_INLINE Real shift() const { return best == -INFINITY ? 0 : best; } // -inf - -inf would be NaN
  template <int N> TIDE_INLINE void add(const Real (&x)[N], i64) {
    Real before = best, terms = 0;
    UNROLL for (int i = 0; i < N; i++) best = extreme<true>(best, x[i]);
    UNROLL for (int i = 0; i < N; i++) terms += term(x[i]);
    sum = sum * term(before) + terms;
  }
  TIDE_INLINE void merge(Exponentials other) {
    Exponentials lower = other.best > best ? *this : other, higher = other.best > best ? other : *this;
    best = extreme<true>(best, other.best);
    sum = lower.sum * term(lower.best) + higher.sum;
  }
  TIDE_INLINE Real divisor() const { return best == -INFINITY ? 1 : sum; } // a masked row has probabilities of 0
  TIDE_INLINE Real logarithm() const { return fabs(best) == INFINITY ? best : log(sum) + best; }
};

// The sum of squares: of the elements, or with CENTRED of their distances from the mean, by Welford's update. All is in
// units of 2^exponent, the size of the largest element so far, so no square overflows or vanishes. The mean is kept as
// a distance from the first element, so a large offset costs no digits, and equal elements have no spread.
template <class Real, bool CENTRED> struct Squares {
  using Value = Real;
  static constexpr int BIAS = is_same<Real, f32> ? 127 : 1023;
  Real sum = 0, count = 0, first = 0, mean = 0;
  int exponent = 1 - BIAS;

  static TIDE_INLINE Real two_to(int power) { // 0 below the normal numbers
    if constexpr (is_same<Real, f32>) return __int_as_float(max(power + BIAS, 0) << 23);
    return __longlong_as_double(i64(max(power + BIAS, 0)) << 52);
  }
  static TIDE_INLINE Real share(Real part, Real whole) {
    if constexpr (is_same<Real, f32>) return __fdividef(part, whole);
    return part / whole;
  }
  TIDE_INLINE void raise_to(int least) {
    Real ratio = two_to(min(exponent - least, 0));
    sum = sum * ratio * ratio, first *= ratio, mean *= ratio, exponent = max(exponent, least);
  }
  template <int N> TIDE_INLINE void add(const Real (&x)[N], i64) {
    Real top = 0, distances = 0, squares = 0;
    UNROLL for (int i = 0; i < N; i++) top = fmax(top, fabs(x[i]));
    int biased = is_same<Real, f32> ? __float_as_int(top) >> 23 : int(__double_as_longlong(top) >> 52);
    raise_to(min(biased - BIAS, BIAS - 1));
    Real scale = two_to(-exponent);
    if (CENTRED && count == 0) first = x[0] * scale;
    UNROLL for (int i = 0; i < N; i++) {
      Real distance = CENTRED ? x[i] * scale - first - mean : x[i] * scale;
      distances += distance, squares += distance * distance;
    }
    if constexpr (CENTRED) {
      Real step = share(distances, count += N);
      mean += step, squares -= distances * step;
    }
    sum += squares;
  }
  TIDE_INLINE void merge(Squares other) {
    raise_to(other.exponent), other.raise_to(exponent);
    sum += other.sum;
    if constexpr (CENTRED) {
      if (count == 0) first = other.first;
      Real gap = (other.first - first) + (other.mean - mean);
      Real step = count == 0 ? gap : gap * share(other.count, count + other.count);
      mean += step, sum += gap * step * count, count += other.count;
    }
  }
  TIDE_INLINE Real centre() const { return (first + mean) * two_to(exponent); }
  TIDE_INLINE Real over(Real divisor) const { return sum / divisor * two_to(exponent) * two_to(exponent); }
  TIDE_INLINE Real root_over(Real divisor) const { return sqrt(sum / divisor) * two_to(exponent); }
};
