// Causal conv1d where channels are dense. A thread owns WIDTH channels and slides a window along a chunk of tokens,
// loading BURST tokens before it uses any. The warps of a block take the same channels of consecutive chunks.
// Loads past the end repeat the last token, which is never stored or summed.
#include "kernels/causal_conv1d/taps.cuh"

constexpr bool HOPPER = __CUDA_ARCH__ == 900; // the code for other cards needs a few more registers
constexpr int BURST = (BACKWARD ? !is_half<X> : WIDTH == 8 && (MARKED || !HOPPER)) ? 4 : 8;
constexpr int RESIDENT = is_same<X, f64> ? 2 : MARKED || WIDTH == 8 || !HOPPER ? 3 : 4; // blocks; more would spill
using Items = Vector<X, WIDTH>;

struct Chunk {
  i64 part, channel, row, start;
  int count; // 0 for a thread with no work

  TIDE_INLINE explicit Chunk(const conv_params &p) {
    unsigned across = tide_ceil_div(p.channels, WARP * WIDTH);
    part = blockIdx.x / across;
    channel = (i64(blockIdx.x % across) * WARP + threadIdx.x % WARP) * WIDTH;
    i64 index = part * CONV_WARPS + threadIdx.x / WARP;
    row = index / p.chunks, start = index % p.chunks * p.chunk;
    count = row < p.batch && channel < p.channels ? tide_min(p.chunk, p.length - start) : 0;
  }

  TIDE_INLINE X *first_in(const tide_strided &x) const { return address(x, row, start, channel); }
  TIDE_INLINE int seen(const conv_params &p, int token) const {
    return MARKED ? p.seen[row * p.length + start + token] : TAPS;
  }
};

struct Windows {
  Real of[WIDTH][TAPS] = {};

  // Ready for the chunk's first token.
  TIDE_INLINE Windows(const conv_params &p, const Chunk &chunk) {
    Items before[HALO];
    UNROLL for (int i = 0; i < HALO; i++) {
      before[i] = fetch_whole<X, WIDTH>(chunk.first_in(p.x), (chunk.start ? i - HALO : 0) * p.x.stride[1]);
    }
    UNROLL for (int i = 0; i < HALO; i++) push(before[i], chunk.start > 0);
  }

  TIDE_INLINE void push(const Items &items, bool real = true) {
    Real values[WIDTH];
    widen(values, items);
    UNROLL for (int c = 0; c < WIDTH; c++) {
      UNROLL for (int tap = 0; tap < HALO; tap++) of[c][tap] = of[c][tap + 1];
      of[c][HALO] = real ? values[c] : 0;
    }
  }
};

TIDE_INLINE void forward(const conv_params &p, const Chunk &chunk) {
  Filter filters[WIDTH];
  load_filters(filters, p, chunk.channel);
  Windows windows(p, chunk);
  X *x = chunk.first_in(p.x), *y = chunk.first_in(p.out);
  for (int first = 0; first < chunk.count; first += BURST) {
    Items inputs[BURST];
    int seen[BURST];
    // All the loads come first, clamped and not branched around: memory is the limit, so they must overlap.
    UNROLL for (int i = 0; i < BURST; i++) {
      int token = min(first + i, chunk.count - 1);
      inputs[i] = fetch_whole<X, WIDTH>(x, token * p.x.stride[1]), seen[i] = chunk.seen(p, token);
    }
    UNROLL for (int i = 0; i < BURST; i++) {
      windows.push(inputs[i]);
      Real outputs[WIDTH];
      UNROLL for (int c = 0; c < WIDTH; c++) outputs[c] = filters[c].output(windows.of[c], seen[i]);
      if (first + i < chunk.count) store_whole(y, (first + i) * p.out.stride[1], outputs);
    }
  }
}

// A token's gradient is complete HALO tokens later, so the walk goes that far into the next chunk.
TIDE_INLINE void backward(const conv_params &p, const Chunk &chunk, Filter (&sums)[WIDTH]) {
  Filter filters[WIDTH];
  load_filters(filters, p, chunk.channel);
  Windows windows(p, chunk);
  X *x = chunk.first_in(p.x), *y_grad = chunk.first_in(p.grad), *x_grad = chunk.first_in(p.out);
  int readable = tide_min(chunk.count + HALO, p.length - chunk.start);
  Real pending[TAPS][WIDTH] = {}; // the gradients of the window's inputs; the newest starts at 0
  for (int first = 0; first < chunk.count + HALO; first += BURST) {
    Items inputs[BURST], grads[BURST];
    int marks[BURST];
    UNROLL for (int i = 0; i < BURST; i++) {
      int token = min(first + i, readable - 1);
      inputs[i] = fetch_whole<X, WIDTH>(x, token * p.x.stride[1]);
      grads[i] = fetch_whole<X, WIDTH>(y_grad, token * p.grad.stride[1]), marks[i] = chunk.seen(p, token);
    }
    UNROLL for (int i = 0; i < BURST; i++) {
      int token = first + i, seen = token < readable ? marks[i] : 0;
      Real grad[WIDTH], done[WIDTH];
      windows.push(inputs[i]), widen(grad, grads[i]);
      UNROLL for (int c = 0; c < WIDTH; c++) {
        Real slope = filters[c].slope(windows.of[c], seen, grad[c]);
        if (token < chunk.count) sums[c].accumulate(windows.of[c], seen, slope);
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
          Real sum = applies(tap, seen) ? pending[tap][c] + filters[c].taps[tap] * slope : pending[tap][c];
          (tap == 0 ? done[c] : pending[tap - 1][c]) = sum;
        }
      }
      if (token >= HALO && token < chunk.count + HALO) store_whole(x_grad, (token - HALO) * p.out.stride[1], done);
    }
  }
}

KERNEL(causal_conv1d, conv_params, THREADS, RESIDENT) {
  Chunk chunk(p);
  if constexpr (BACKWARD) {
    __shared__ Filter shares[WIDTH][THREADS];
    Filter sums[WIDTH] = {};
    if (chunk.count) backward(p, chunk, sums);
    UNROLL for (int c = 0; c < WIDTH; c++) shares[c][threadIdx.x] = sums[c];
    __syncthreads();
    for (int c = threadIdx.x / WARP; c < WIDTH && chunk.channel < p.channels; c += CONV_WARPS) {
      Filter total = {};
      UNROLL for (int warp = 0; warp < CONV_WARPS; warp++) {
        const Filter &share = shares[c][warp * WARP + threadIdx.x % WARP];
        total.bias += share.bias;
        UNROLL for (int tap = 0; tap < TAPS; tap++) total.taps[tap] += share.taps[tap];
      }
      total.store_part(p, chunk.part, chunk.channel + c);
    }
  } else if (chunk.count) {
    forward(p, chunk);
  }
}
