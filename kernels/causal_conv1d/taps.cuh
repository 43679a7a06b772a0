// What the tuned kernels share. They know nothing of states. With MARKED, `seen` says how many taps apply to a token;
// the others are skipped and not multiplied by 0, so that a NaN stays in its own sequence.
#pragma once
#include "kernels/causal_conv1d/params.h"
#include "kernels/common/device.cuh"

using Real = Choose<is_same<X, f64>, f64, f32>;
constexpr int HALO = TAPS - 1, THREADS = CONV_WARPS * WARP;
static_assert(TAPS >= 2 && TAPS <= CONV_MAX_TUNED_WIDTH);

TIDE_INLINE bool applies(int tap, int seen) { return !MARKED || HALO - tap < seen; }

TIDE_INLINE Real sigmoid(Real x) {
  Real divisor = 1 + exp_for<X>(-x);
  if constexpr (!is_half<X>) return 1 / divisor;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(divisor)));
  return inverse;
}

// One channel's weights, or their gradients. A `window` is TAPS inputs, which end with the current token's.
struct Filter {
  Real taps[TAPS], bias;

  TIDE_INLINE Real sum(const Real *window, int seen) const {
    Real total = bias;
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      if (applies(tap, seen)) total += taps[tap] * window[tap];
    }
    return total;
  }

  TIDE_INLINE Real output(const Real *window, int seen) const {
    Real total = sum(window, seen);
    return MARKED && !seen ? 0 : SILU ? total * sigmoid(total) : total;
  }

  // The gradient before the activation.
  TIDE_INLINE Real slope(const Real *window, int seen, Real grad) const {
    if constexpr (SILU) {
      Real total = sum(window, seen), gate = sigmoid(total);
      grad *= gate + gate * (total - total * gate);
    }
    return seen ? grad : 0;
  }

  TIDE_INLINE void accumulate(const Real *window, int seen, Real slope) {
    bias += slope;
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      if (applies(tap, seen)) taps[tap] += slope * window[tap];
    }
  }

  TIDE_INLINE void store_part(const conv_params &p, i64 part, i64 channel) const {
    i64 column = part * p.channels + channel;
    store_one<Real>(p.bias_parts, column, bias);
    UNROLL for (int tap = 0; tap < TAPS; tap++) store_one<Real>(p.weight_parts, column * TAPS + tap, taps[tap]);
  }
};

// Of N neighbouring channels, the first a multiple of N.
template <int N> TIDE_INLINE void load_filters(Filter (&filters)[N], const conv_params &p, i64 channel) {
  Real values[N] = {};
  if (p.bias) load<Real>(values, p.bias, channel);
  UNROLL for (int i = 0; i < N; i++) filters[i].bias = values[i];
  UNROLL for (int piece = 0; piece < TAPS; piece++) {
    load<Real>(values, p.weight, channel * TAPS + piece * N);
    UNROLL for (int i = 0; i < N; i++) filters[(piece * N + i) / TAPS].taps[(piece * N + i) % TAPS] = values[i];
  }
}

// As fetch and store, whose 16-byte accesses the compiler would split in two here.
template <class Item, int N> TIDE_INLINE Vector<Item, N> fetch_whole(const Item *base, i64 offset) {
  if constexpr (is_half<Item> && N == 8) {
    Vector<Item, N> items;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(items.pairs[0]), "=r"(items.pairs[1]), "=r"(items.pairs[2]), "=r"(items.pairs[3])
                 : "l"(base + offset));
    return items;
  } else {
    return fetch<Item, N>(base, offset);
  }
}

template <int N> TIDE_INLINE void store_whole(X *base, i64 offset, const Real (&values)[N]) {
  if constexpr (sizeof(X) * N == 16) {
    Vector<X, N> items = narrow<X>(values);
    uint4 bits;
    memcpy(&bits, &items, sizeof bits);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(base + offset), "r"(bits.x), "r"(bits.y), "r"(bits.z),
                 "r"(bits.w));
  } else {
    store<X>(base, offset, values);
  }
}

TIDE_INLINE X *address(const tide_strided &x, i64 row, i64 token, i64 channel) {
  return static_cast<X *>(x.data) + row * x.stride[0] + token * x.stride[1] + channel * x.stride[2];
}
