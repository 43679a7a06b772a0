// Interval arithmetic on the integers and booleans (0 and 1) of `visible`, to judge a whole tile at once.
#pragma once
#include "kernels/attention/functions.cuh"

struct Bounds {
  double low = -INFINITY, high = INFINITY; // by default, nothing is known
};

TIDE_INLINE Bounds between(double low, double high) {
  return low > -0x1p52 && high < 0x1p52 ? Bounds{low, high} : Bounds{}; // past that, doubles are not exact
}
TIDE_INLINE Bounds exactly(double value) { return between(value, value); }
TIDE_INLINE Bounds truth(bool always, bool ever) { return {double(always), double(ever)}; }

TIDE_INLINE Bounds bound_neg(Bounds a) { return {-a.high, -a.low}; }
TIDE_INLINE Bounds bound_add(Bounds a, Bounds b) { return between(a.low + b.low, a.high + b.high); }
TIDE_INLINE Bounds bound_sub(Bounds a, Bounds b) { return bound_add(a, bound_neg(b)); }
TIDE_INLINE Bounds bound_minimum(Bounds a, Bounds b) { return {fmin(a.low, b.low), fmin(a.high, b.high)}; }
TIDE_INLINE Bounds bound_maximum(Bounds a, Bounds b) { return {fmax(a.low, b.low), fmax(a.high, b.high)}; }
TIDE_INLINE Bounds bound_abs(Bounds a) { return bound_maximum(bound_maximum(a, bound_neg(a)), exactly(0)); }

TIDE_INLINE Bounds bound_mul(Bounds a, Bounds b) {
  double w = a.low * b.low, x = a.low * b.high, y = a.high * b.low, z = a.high * b.high;
  return between(fmin(fmin(w, x), fmin(y, z)), fmax(fmax(w, x), fmax(y, z)));
}

TIDE_INLINE Bounds bound_floor_divide(Bounds a, Bounds b) {
  return b.low == b.high && b.low > 0 ? between(floor(a.low / b.low), floor(a.high / b.low)) : Bounds{};
}

TIDE_INLINE Bounds bound_mod(Bounds a, Bounds b) {
  Bounds whole = bound_floor_divide(a, b);
  if (whole.low == whole.high) return bound_sub(a, bound_mul(whole, b));
  return b.low > 0 ? Bounds{0, b.high - 1} : Bounds{};
}

TIDE_INLINE Bounds bound_lt(Bounds a, Bounds b) { return truth(a.high < b.low, a.low < b.high); }
TIDE_INLINE Bounds bound_le(Bounds a, Bounds b) { return truth(a.high <= b.low, a.low <= b.high); }
TIDE_INLINE Bounds bound_gt(Bounds a, Bounds b) { return bound_lt(b, a); }
TIDE_INLINE Bounds bound_ge(Bounds a, Bounds b) { return bound_le(b, a); }
TIDE_INLINE Bounds bound_eq(Bounds a, Bounds b) { return bound_minimum(bound_le(a, b), bound_le(b, a)); }
TIDE_INLINE Bounds bound_ne(Bounds a, Bounds b) { return bound_maximum(bound_lt(a, b), bound_lt(b, a)); }

TIDE_INLINE Bounds is_true(Bounds a) { return bound_ne(a, exactly(0)); }
TIDE_INLINE Bounds bound_not(Bounds a) { return bound_eq(a, exactly(0)); }
TIDE_INLINE Bounds bound_and(Bounds a, Bounds b) { return bound_minimum(is_true(a), is_true(b)); }
TIDE_INLINE Bounds bound_or(Bounds a, Bounds b) { return bound_maximum(is_true(a), is_true(b)); }
TIDE_INLINE Bounds bound_xor(Bounds a, Bounds b) { return bound_ne(is_true(a), is_true(b)); }

// Narrow integers wrap, and reals are not followed.
template <class Item> TIDE_INLINE Bounds held_as(Bounds a) {
  if (is_same<Item, bool>) return is_true(a);
  Bounds range = is_same<Item, u8> ? Bounds{0, 255} : is_same<Item, i32> ? Bounds{-0x1p31, 0x1p31 - 1} : Bounds{};
  return !is_floating<Item> && a.low >= range.low && a.high <= range.high ? a : range;
}

TIDE_INLINE Bounds bound_where(Bounds condition, Bounds a, Bounds b) {
  Bounds chosen = is_true(condition);
  return chosen.low ? a : !chosen.high ? b : Bounds{fmin(a.low, b.low), fmax(a.high, b.high)};
}

// Looks through the elements that the indices may reach, if those are few.
template <class Item, class... Index> TIDE_INLINE Bounds bound_read(Reader &reader, int tensor, Index... indices) {
  constexpr unsigned MOST_ELEMENTS = 256;
  const attention_capture &x = reader.functions.captures[tensor];
  unsigned first = 0, last = 0, axis = 0;
  for (Bounds all[] = {indices...}; Bounds index : all) {
    unsigned size = x.sizes[axis++];
    if (index.low < 0 || index.high >= size) return reader.out_of_range = true, Bounds{};
    first = first * size + unsigned(index.low), last = last * size + unsigned(index.high);
  }
  if (is_floating<Item> || last - first >= MOST_ELEMENTS) return {};
  i64 low = INT64_MAX, high = INT64_MIN;
#pragma unroll 16
  for (unsigned offset = first; offset <= last; offset++) {
    i64 value = load_one<Item, i64>(x.data, offset);
    low = min(low, value), high = max(high, value);
  }
  return between(low, high);
}
