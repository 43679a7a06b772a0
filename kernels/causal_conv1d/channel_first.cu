// Causal conv1d where tokens are dense. A warp owns a chunk of one channel, and a thread takes runs of RUN tokens,
// loading BURST runs before it uses any. It also loads the MARGIN tokens beside a run, which a neighbour brings into
// the cache, so threads exchange nothing but the weight's gradient. WIDTH is RUN, or 1 if rows are not aligned.
#include "kernels/causal_conv1d/taps.cuh"

constexpr int RUN = is_half<X> ? 8 : 4, MARGIN = 4, BURST = WIDTH == 1 ? 1 : BACKWARD ? 2 : 4;
constexpr int RESIDENT = is_same<X, f64> ? 2 : MARKED ? 3 : 4;
static_assert(HALO <= MARGIN && (WIDTH == 1 || WIDTH == RUN));

// Tokens outside the row are replaced by some inside it, for the caller to ignore.
template <int N, class Item> TIDE_INLINE Vector<Item, N> fetch_within(const Item *row, i64 first, i64 length) {
  if constexpr (WIDTH > 1) {
    return fetch_whole<Item, N>(row, tide_max(0, tide_min(first, length - N)));
  } else {
    Vector<Item, N> items;
    UNROLL for (int i = 0; i < N; i++) items.at[i] = row[tide_max(0, tide_min(first + i, length - 1))];
    return items;
  }
}

template <int N> TIDE_INLINE void widen_into(Real *to, const Vector<X, N> &from, bool real = true) {
  Real values[N];
  widen(values, from);
  UNROLL for (int i = 0; i < N; i++) to[i] = real ? values[i] : 0;
}

TIDE_INLINE void store_within(X *row, i64 first, i64 length, const Real (&values)[RUN]) {
  if constexpr (WIDTH > 1) {
    store_whole(row, first, values);
  } else {
    UNROLL for (int i = 0; i < RUN; i++) {
      if (first + i < length) store_one<X>(row, first + i, values[i]);
    }
  }
}

// What a run reads. Forward uses neither the gradients nor what comes after.
struct Run {
  Vector<X, RUN> x, grad;
  Vector<X, MARGIN> x_before, x_after, grad_after;
  Vector<u8, RUN> seen;
  Vector<u8, MARGIN> seen_after;

  TIDE_INLINE int seen_at(int i) const { return !MARKED ? TAPS : i < RUN ? seen.at[i] : seen_after.at[i - RUN]; }
};

TIDE_INLINE void forward(Real (&out)[RUN], const Filter &filter, const Run &run, const Real *windows) {
  UNROLL for (int i = 0; i < RUN; i++) out[i] = filter.output(windows + i, run.seen_at(i));
}

// `left` counts the row's tokens from the run's first on.
TIDE_INLINE void backward(Real (&out)[RUN], Filter &sums, const Filter &filter, const Run &run, const Real *windows,
                          int left) {
  Real grad[RUN + MARGIN];
  widen_into(grad, run.grad), widen_into(grad + RUN, run.grad_after);
  UNROLL for (int i = 0; i < RUN + HALO; i++) {
    bool inside = i < WIDTH || i / WIDTH * WIDTH < left;
    int seen = inside ? run.seen_at(i) : 0;
    Real slope = filter.slope(windows + i, seen, grad[i]);
    if (i < RUN && inside) sums.accumulate(windows + i, seen, slope);
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      int input = i - HALO + tap;
      if (input >= 0 && input < RUN && applies(tap, seen)) out[input] += filter.taps[tap] * slope;
    }
  }
}

KERNEL(causal_conv1d, conv_params, THREADS, RESIDENT) {
  i64 warp = global_thread() / WARP, line = warp / p.chunks, chunk = warp % p.chunks;
  i64 row = line / p.channels, channel = line % p.channels;
  if (row >= p.batch) return;
  Filter filter[1], sums = {};
  load_filters(filter, p, channel);
  X *x = address(p.x, row, 0, channel), *grad = address(p.grad, row, 0, channel);
  X *out = address(p.out, row, 0, channel);
  const u8 *seen = p.seen + row * p.length;

  i64 end = tide_min((chunk + 1) * p.chunk, p.length);
  for (i64 first = chunk * p.chunk + threadIdx.x % WARP * RUN; first < end; first += BURST * WARP * RUN) {
    Run runs[BURST];
    UNROLL for (int i = 0; i < BURST; i++) {
      i64 token = first + i * WARP * RUN;
      runs[i].x = fetch_within<RUN>(x, token, p.length);
      if (BACKWARD) runs[i].grad = fetch_within<RUN>(grad, token, p.length);
      if (MARKED) runs[i].seen = fetch_within<RUN>(seen, token, p.length);
      runs[i].x_before = fetch_within<MARGIN>(x, token - MARGIN, p.length);
      if (!BACKWARD) continue;
      runs[i].x_after = fetch_within<MARGIN>(x, token + RUN, p.length);
      runs[i].grad_after = fetch_within<MARGIN>(grad, token + RUN, p.length);
      if (MARKED) runs[i].seen_after = fetch_within<MARGIN>(seen, token + RUN, p.length);
    }
    UNROLL for (int i = 0; i < BURST; i++) {
      i64 token = first + i * WARP * RUN;
      Real inputs[MARGIN + RUN + MARGIN], results[RUN] = {}, *windows = inputs + MARGIN - HALO;
      widen_into(inputs, runs[i].x_before, token > 0), widen_into(inputs + MARGIN, runs[i].x);
      if constexpr (BACKWARD) {
        widen_into(inputs + MARGIN + RUN, runs[i].x_after);
        if (token < end) backward(results, sums, filter[0], runs[i], windows, tide_min(p.length - token, 2 * RUN));
      } else {
        forward(results, filter[0], runs[i], windows);
      }
      if (token < end) store_within(out, token, p.length, results);
    }
  }

  if constexpr (BACKWARD) {
    team_sums<WARP>(sums.taps), sums.bias = team_sum<WARP>(sums.bias);
    if (threadIdx.x % WARP == 0) sums.store_part(p, row * p.chunks + chunk, channel);
  }
}
