// The functions of functions.h for device code, which traced expressions call: Math<f32, FAST>().map_exp(x).
// The type is f32, f64 or i64. FAST allows the hardware's approximations, for results bound for half precision.
#pragma once
#include "kernels/common/device.cuh"

#define FORMULA(name) FORMULA_NAMED(name)
#define FORMULA_NAMED(name) map_##name

template <class Number, bool FAST> struct Math {
  using real = decltype(Number() + 0.F);
  static constexpr bool APPROXIMATE = FAST && is_same<Number, f32>;

  // These hide the library's functions of the same names from the formulas.
  TIDE_INLINE real exp(real x) {
    if constexpr (APPROXIMATE) return fast_exp2(x * LOG2E);
    return ::exp(x);
  }

  TIDE_INLINE real log(real x) {
    if constexpr (APPROXIMATE) return __logf(x);
    return ::log(x);
  }

  TIDE_INLINE real tanh(real x) {
    if constexpr (!APPROXIMATE) return ::tanh(x);
    if constexpr (APPROXIMATE) asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

  TIDE_INLINE real sqrt(real x) {
    if constexpr (!APPROXIMATE) return ::sqrt(x);
    if constexpr (APPROXIMATE) asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

  TIDE_INLINE real pow(real x, real y) { return y == 2 ? x * x : y == 3 ? x * x * x : ::pow(x, y); }

  TIDE_INLINE real quotient(real x, real y) {
    if constexpr (!APPROXIMATE) return x / y;
    if constexpr (APPROXIMATE) asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }

  TIDE_INLINE real sigmoid(real x) {
    real sum = 1 + exp(-x);
    if constexpr (!APPROXIMATE) return 1 / sum;
    if constexpr (APPROXIMATE) asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sum));
    return sum;
  }

  // It keeps NaN.
  TIDE_INLINE real bounded(real x, real bound, bool below) {
    if constexpr (!is_same<real, f32>) return (below ? x < bound : x > bound) ? bound : x;
    if constexpr (is_same<real, f32>) {
      if (below) asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
      if (!below) asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    }
    return x;
  }

#include "kernels/elementwise/formulas.h"

#define FUNCTION(name, inputs, rule, real_expression, integer_expression, ...)                                         \
  TIDE_INLINE Number map_##name(Number x, Number y = 0, Number z = 0, Number index = 0) {                              \
    [[maybe_unused]] Number g = (inputs) == 2 ? y : z;                                                                 \
    if constexpr (is_floating<Number>)                                                                                 \
      return real_expression;                                                                                          \
    else                                                                                                               \
      return integer_expression;                                                                                       \
  }
#include "kernels/elementwise/functions.h"
#undef FUNCTION
#undef CURVE
};

template <int K, class First, class... Rest> struct Nth : Nth<K - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using Type = First; };
