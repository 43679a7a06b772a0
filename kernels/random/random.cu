// Random fills of kind VARIANT, and dropout, which moves whole groups if VARIANT is 1.
#include "kernels/common/dropout.cuh"
#include "kernels/random/params.h"

KERNEL(next_key, key_params, 256) {
  if (threadIdx.x == 0) random_advance(&p);
}

// Box and Muller's transform.
TIDE_INLINE void normal_pair(f64 (&pair)[2], tide_bits bits) {
  f64 radius = sqrt(-2 * log(1 - random_uniform(random_half(bits, 0), 53)));
  f64 half_turns = 2 * random_uniform(random_half(bits, 1), 53);
  pair[0] = radius * cospi(half_turns), pair[1] = radius * sinpi(half_turns);
}

// The same numbers by the hardware's logarithm and sine, whose errors are absolute. So the angle is kept within half a
// turn of 0, and a series gives the logarithms near 0. The uniform number and 1 less it are each rounded from all bits.
TIDE_INLINE void normal_pair(f32 (&pair)[2], tide_bits bits) {
  f32 low = f32(bits.word[0] >> 11) * 0x1p-53F;
  f32 u = f32(bits.word[1]) * 0x1p-32F + low, rest = f32(~bits.word[1]) * 0x1p-32F + (0x1p-32F - low);
  f32 series = u * (2 + u * (1 + u * (2.F / 3 + u * 0.5F))), logarithm = -2 * LN2 * __log2f(rest);
  f32 squared = u < 1.F / 32 ? series : logarithm, radius = squared * rsqrt(fmax(squared, 0x1p-60F));
  f32 angle = f32(i32(bits.word[3])) * (3.14159265F * 0x1p-31F);
  pair[0] = radius * __cosf(angle), pair[1] = radius * __sinf(angle);
}

template <class Value> TIDE_INLINE void store_pair(const fill_params &p, i64 first, const Value (&pair)[2]) {
  if (first + 1 < p.count && uint64_t(p.out) % (2 * sizeof(OUT)) == 0) return store<OUT>(p.out, first, pair);
  UNROLL for (int i = 0; i < 2; i++) {
    if (first + i < p.count) store_one<OUT>(p.out, first + i, pair[i]);
  }
}

// A thread makes FILL_DRAWS draws, of two elements each, which spreads the cost of the generator's round keys.
KERNEL(random_fill, fill_params, 256) {
  tide_key key = *p.key;
  UNROLL for (int u = 0; u < FILL_DRAWS; u++) {
    i64 draw = (i64(blockIdx.x) * FILL_DRAWS + u) * 256 + threadIdx.x;
    if (2 * draw >= p.count) return;
    tide_bits bits = tide_philox(key, draw, TIDE_PHILOX_ROUNDS);
    if (VARIANT == RANDOM_NORMAL) {
      REAL pair[2];
      normal_pair(pair, bits), store_pair(p, 2 * draw, pair);
    } else {
      Choose<VARIANT == RANDOM_UNIFORM, f64, i64> pair[2];
      UNROLL for (int i = 0; i < 2; i++) {
        if (VARIANT == RANDOM_UNIFORM) pair[i] = random_uniform(random_half(bits, i), p.precision);
        if (VARIANT == RANDOM_INTEGER) pair[i] = random_integer(&p, random_half(bits, i));
      }
      store_pair(p, 2 * draw, pair);
    }
  }
}

template <int N> TIDE_INLINE void drop_run(const dropout_params &p, i64 first) {
  REAL values[N];
  load<OUT>(values, p.x, first);
  drop(values, p.dropout, first);
  store<OUT>(p.out, first, values);
}

KERNEL(dropout, dropout_params, 256) {
  constexpr int WIDTH = VARIANT == 1 ? TIDE_DROPOUT_GROUP : 1;
  i64 first = global_thread() * WIDTH;
  if (first + WIDTH <= p.count) return drop_run<WIDTH>(p, first);
  for (; first < p.count; first++) drop_run<1>(p, first);
}

KERNEL(weighted_draw, draw_params, 256) {
  if (global_thread() < p.count) random_draw(&p, global_thread());
}
