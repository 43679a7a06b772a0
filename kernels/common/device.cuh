// Element types, vector loads and stores, and sums across threads. The types are named as the dtypes are.
#pragma once
#include "kernels/common/shared.h"
#include "runtime/dtype_table.h"
#include "runtime/float8.h"

using u8 = uint8_t;
using i32 = int32_t;
using i64 = int64_t;
using f32 = float;
using f64 = double;
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
template <int FRACTION_BITS> struct Float8 {
  static constexpr int FORMAT = FRACTION_BITS;
  uint8_t bits;
};
using f8e4m3 = Float8<TIDE_E4M3>;
using f8e5m2 = Float8<TIDE_E5M2>;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class Item> constexpr bool is_half = is_same<Item, f16> || is_same<Item, bf16>;
template <class Item> constexpr bool is_float8 = is_same<Item, f8e4m3> || is_same<Item, f8e5m2>;
template <class Item> constexpr bool is_floating = false;
#define DEVICE_TRAITS(id, name, bytes, kind, ...)                                                                      \
  static_assert(sizeof(name) == (bytes));                                                                              \
  template <> constexpr bool is_floating<name> = (kind) == TIDE_FLOATING;
TIDE_DTYPE_TABLE(DEVICE_TRAITS)
template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choose = typename Choice<FIRST, A, B>::Type;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0U;
constexpr float LOG2E = 1.4426950408889634F, LN2 = 0.6931471805599453F;

// On Hopper, a graph may start a kernel while the one before it still runs, which hides the launch. So a kernel must
// call this before it touches what they may use. KERNEL does so.
TIDE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

TIDE_INLINE void tide_prefetch(const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

#define KERNEL_ENTRY(name, params_type, ...)                                                                           \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ params_type p)
#if __CUDA_ARCH__ == 900
#define KERNEL(name, params_type, ...)                                                                                 \
  TIDE_INLINE void name##_body(const params_type &p);                                                                  \
  KERNEL_ENTRY(name, params_type, __VA_ARGS__) { await_earlier_kernels(), name##_body(p); }                            \
  TIDE_INLINE void name##_body(const params_type &p)
#else // a separate body costs later cards' compilers registers
#define KERNEL KERNEL_ENTRY
#endif
#define UNROLL _Pragma("unroll")

TIDE_INLINE i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Two floats rounded to half precision, the first in the low bits.
template <class Half> TIDE_INLINE uint32_t pack(float low, float high) {
  uint32_t bits = 0;
  if constexpr (is_same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  if constexpr (is_same<Half, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// By the rules of runtime/dtype.h.
template <class To, class From> TIDE_INLINE To convert(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<From, bf16>) {
    return convert<To>(__uint_as_float(uint32_t(value.bits) << 16));
  } else if constexpr (is_same<From, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return convert<To>(wide);
  } else if constexpr (is_float8<From>) {
    return convert<To>(tide_from_float8(value.bits, From::FORMAT));
  } else if constexpr (is_float8<To>) {
    return {tide_to_float8(float(value), To::FORMAT)};
  } else if constexpr (is_half<To>) {
    return {uint16_t(pack<To>(float(value), 0))};
  } else if constexpr (is_floating<From> && !is_floating<To> && !is_same<To, bool>) {
    return To(value == value ? i64(value) : 0);
  } else {
    return To(value);
  }
}

template <class Half> TIDE_INLINE float2 unpack(uint32_t bits) {
  if constexpr (is_same<Half, bf16>) return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  return {convert<float>(Half{uint16_t(bits)}), convert<float>(Half{uint16_t(bits >> 16)})};
}

// N neighbouring elements that move as one. Their address must be a multiple of their size, or of 16.
template <class Item, int N> union alignas(sizeof(Item) * N < 16 ? sizeof(Item) * N : 16) Vector {
  Item at[N];
  Choose<(sizeof(Item) * N < 4), Item, uint32_t> pairs[is_half<Item> ? N / 2 : 1]; // never larger than `at`
};
template <class Item> union Vector<Item, 1> { Item at[1]; };

template <class Item, int N> TIDE_INLINE Vector<Item, N> fetch(const void *base, i64 offset) {
  return *reinterpret_cast<const Vector<Item, N> *>(static_cast<const Item *>(base) + offset);
}

template <class Item, int N, class To> TIDE_INLINE void widen(To (&to)[N], const Vector<Item, N> &from) {
  if constexpr (is_half<Item> && N > 1 && !is_same<Item, To>) {
    UNROLL for (int i = 0; i < N; i += 2) {
      float2 pair = unpack<Item>(from.pairs[i / 2]);
      to[i] = convert<To>(pair.x), to[i + 1] = convert<To>(pair.y);
    }
  } else {
    UNROLL for (int i = 0; i < N; i++) to[i] = convert<To>(from.at[i]);
  }
}

template <class Item, int N, class From> TIDE_INLINE Vector<Item, N> narrow(const From (&from)[N]) {
  Vector<Item, N> to;
  if constexpr (is_half<Item> && N > 1 && !is_same<Item, From>) {
    UNROLL for (int i = 0; i < N; i += 2) to.pairs[i / 2] = pack<Item>(float(from[i]), float(from[i + 1]));
  } else {
    UNROLL for (int i = 0; i < N; i++) to.at[i] = convert<Item>(from[i]);
  }
  return to;
}

template <class Item, int N, class To> TIDE_INLINE void load(To (&to)[N], const void *base, i64 offset) {
  widen(to, fetch<Item, N>(base, offset));
}

template <class Item, int N, class From> TIDE_INLINE void store(void *base, i64 offset, const From (&from)[N]) {
  *reinterpret_cast<Vector<Item, N> *>(static_cast<Item *>(base) + offset) = narrow<Item>(from);
}

template <class Item, class To> TIDE_INLINE To load_one(const void *base, i64 offset) {
  return convert<To>(static_cast<const Item *>(base)[offset]);
}

template <class Item, class From> TIDE_INLINE void store_one(void *base, i64 offset, From value) {
  static_cast<Item *>(base)[offset] = convert<Item>(value);
}

TIDE_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's exponential is exact enough for a result that is rounded to half precision.
template <class Result, class Real> TIDE_INLINE Real exp_for(Real x) {
  if constexpr (is_half<Result> && is_same<Real, float>) return fast_exp2(x * LOG2E);
  return exp(x);
}

// Both add a vector, at an address that is a multiple of its size.
TIDE_INLINE void atomic_add(float *to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
#else
  atomicAdd(to, first), atomicAdd(to + 1, second);
#endif
}

TIDE_INLINE void atomic_add(float *to, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
#else
  UNROLL for (int i = 0; i < 4; i++) atomicAdd(to + i, values[i]);
#endif
}

// Combines each value over a team of MEMBERS neighbouring threads, and gives all of them the results. MEMBERS is a
// power of two below a warp, or whole warps. Every thread of the block must call it.
template <int MEMBERS, class Item, int N, class Combine>
TIDE_INLINE void across_team(Item (&values)[N], Combine combine) {
  UNROLL for (int distance = (MEMBERS < WARP ? MEMBERS : WARP) / 2; distance > 0; distance /= 2) {
    UNROLL for (int i = 0; i < N; i++) values[i] = combine(values[i], __shfl_xor_sync(ALL_LANES, values[i], distance));
  }
  if constexpr (MEMBERS > WARP) {
    __shared__ Item of_warp[N][WARP];
    int first = threadIdx.x / MEMBERS * (MEMBERS / WARP);
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
      if (threadIdx.x % WARP == 0) of_warp[i][threadIdx.x / WARP] = values[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
      values[i] = of_warp[i][first];
      UNROLL for (int warp = 1; warp < MEMBERS / WARP; warp++) values[i] = combine(values[i], of_warp[i][first + warp]);
    }
  }
}

template <int MEMBERS, class Item, int N> TIDE_INLINE void team_sums(Item (&values)[N]) {
  across_team<MEMBERS>(values, [](Item a, Item b) { return a + b; });
}

template <int MEMBERS, class Item> TIDE_INLINE Item team_sum(Item value) {
  Item values[] = {value};
  team_sums<MEMBERS>(values);
  return values[0];
}

template <int MEMBERS, class Item> TIDE_INLINE Item team_max(Item value) {
  Item values[] = {value};
  across_team<MEMBERS>(values, [](Item a, Item b) { return fmax(a, b); });
  return values[0];
}
