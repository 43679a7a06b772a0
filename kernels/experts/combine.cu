// Sums each token's rows, in the order of its choices. A thread has one vector of a token, and up to BATCH of its rows
// in flight.
#include "kernels/common/device.cuh"
#include "kernels/experts/routing.h"

constexpr int BATCH = 4;

KERNEL(combine_rows, combine_params, 256) {
  i64 first = global_thread() * WIDTH, token = first / p.width, column = first - token * p.width;
  if (token >= p.tokens) return;
  float sums[WIDTH] = {};
  for (int done = 0; done < p.top; done += BATCH) {
    int places[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) places[i] = p.places[token * p.top + min(done + i, p.top - 1)];
    Vector<T, WIDTH> rows[BATCH] = {};
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (done + i < p.top && unsigned(places[i]) < p.count)
        rows[i] = fetch<T, WIDTH>(p.rows, places[i] * p.width + column);
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (unsigned(places[i]) >= p.count) tide_report(p.bad_place, places[i], p.count);
      float values[WIDTH];
      widen(values, rows[i]);
      UNROLL for (int k = 0; k < WIDTH; k++) sums[k] += values[k];
    }
  }
  store<T>(p.out, first, sums);
}
