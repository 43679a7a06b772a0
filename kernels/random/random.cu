// Random fills of kind VARIANT, and dropout, which moves whole groups if VARIANT is 1.
#include "kernels/common/dropout.cuh"
#include "kernels/random/params.h"

KERNEL(next_key, key_params, 256) {
  if (threadIdx.x == 0) random_advance(&p);
}

KERNEL(random_fill, fill_params, 256) {
  i64 first = 2 * global_thread();
  tide_bits bits = tide_philox(*p.key, first / 2, TIDE_PHILOX_ROUNDS);
  REAL normal[2] = {};
  if (VARIANT == RANDOM_NORMAL) { // Box and Muller's transform
    REAL below = random_uniform(random_half(bits, 0), 53), above = 1 - random_uniform(random_half(bits, 0), 53);
    REAL radius = sqrt(-2 * (below < above ? log1p(-below) : log(above)));
    REAL half_turns = 2 * random_uniform(random_half(bits, 1), 53);
    normal[0] = radius * cospi(half_turns), normal[1] = radius * sinpi(half_turns);
  }
  UNROLL for (int i = 0; i < 2; i++) {
    if (first + i >= p.count) return;
    if (VARIANT == RANDOM_UNIFORM) store_one<OUT>(p.out, first + i, random_uniform(random_half(bits, i), p.precision));
    if (VARIANT == RANDOM_NORMAL) store_one<OUT>(p.out, first + i, normal[i]);
    if (VARIANT == RANDOM_INTEGER) store_one<OUT>(p.out, first + i, random_integer(&p, random_half(bits, i)));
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
