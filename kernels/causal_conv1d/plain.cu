// Runs the plain passes, with a thread for each item.
#include "kernels/causal_conv1d/params.h"
#include "kernels/common/device.cuh"

using conv_real = Choose<is_same<X, f64>, f64, f32>;

TIDE_INLINE conv_real conv_load(const conv_params *, const void *data, i64 offset) {
  return load_one<X, conv_real>(data, offset);
}

TIDE_INLINE void conv_store(const conv_params *, void *data, i64 offset, conv_real value) {
  store_one<X>(data, offset, value);
}

TIDE_INLINE void conv_raise(i64 *bound, i64 value) { atomicMax(bound, value); }

#include "kernels/causal_conv1d/plain.h"

KERNEL(causal_conv1d_plain, conv_params, CONV_PLAIN_THREADS) {
  if (global_thread() < p.items) PASS(&p, global_thread());
}
