// The gradients of q, k, beta and the decay, from the scans' U and Z and their checkpoints (mma.cuh).
//
// A token reads the state twice, as q with the weights dO and as k with -beta Z, and writes it once, as k with U. Each
// gradient is a sum over pairs of a reader and an earlier writer, where S is one more writer and G one more reader.
// A decay's gradient is the sum of the pairs that it lies between.
//
// Tile    A block has one piece of one head, and WARPS * 32 of its key channels.
// Phases  First the tensor cores sum over the columns of v, a band at a time. Then each thread takes one channel, and
//         walks the tokens in f32, a run at a time: forwards for the readers, and backwards for the writers. Pairs
//         within a run take running products of its factors. A run then joins S in the sums of all later tokens, or G
//         in those of all earlier ones.
// Invariants
//   - No factor is above 1, and nothing is divided by one.
//   - A token's pair with itself stays out of the decay's gradient, where it would only leave a rounding error.
#include "kernels/delta_rule/mma.cuh"
#include "kernels/sequences/chunk.cuh"

static_assert(PIECE == WARP, "a lane keeps the sums of a token");
constexpr int RUN = 8, SPAN = WARPS * WARP, BAND = 8 * VECTOR, READERS = 1 + CORRECTS, STRIPS = PIECE / 16;

struct Operands {
  SharedTile<PIECE, BAND> readers[READERS], written; // dO and Z; U
  SharedTile<BAND, SPAN> state, state_grad;          // transposed
};

struct Products {
  alignas(16) float pairs[PIECE][PIECE][READERS]; // dO U^T and Z U^T
  float edges[READERS + 1][PIECE][SPAN + 8];      // dO S^T and Z S^T; U G^T
};

union Shared {
  Operands operands;
  Products products;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

alignas(16) __shared__ float scales[PIECE][4]; // of q and k, and beta
__shared__ float carried[SPAN];                // the sum of S G along each channel

using Edges = float[STRIPS][WARP / 8][4];

TIDE_INLINE void add_edges(Edges &sums, const SharedTile<PIECE, BAND> &tokens, const SharedTile<BAND, SPAN> &state,
                           int warp) {
  auto left = [&](uint32_t(&x)[4], int strip, int depth) {
    if constexpr (is_half<T>) {
      load_square<false, true>(x, tokens, 16 * strip, depth);
    } else {
      uint32_t y[4];
      load_rows(y, tokens, 16 * strip, depth);
      x[0] = y[0], x[1] = y[2], x[2] = y[1], x[3] = y[3];
    }
  };
  multiply_columns<BAND>(sums, left, state, 0, WARP * warp);
}

// It is the diagonal of a product. Each channel's is always in the same lane.
TIDE_INLINE void add_carried(const Operands &tiles, int warp, bool adds) {
  UNROLL for (int left = WARP * warp, strip = 0; strip < WARP / 16; strip++, left += 16) {
    float sums[2][4] = {};
    UNROLL for (int depth = 0; depth < BAND; depth += DEPTH) {
      uint32_t x[4], y[4];
      load_columns<true>(x, tiles.state, depth, left), load_columns<false>(y, tiles.state_grad, depth, left);
      multiply_add(sums, x, y);
    }
    UNROLL for (int lower = 0; lower < 2; lower++) {
      float &to = carried[left + 8 * lower + lane_row()];
      if (lane_column() / 2 == lane_row() / 2)
        to = (adds ? to : 0) + (lane_row() % 2 ? sums[lower][2 * lower + 1] : sums[lower][2 * lower]);
    }
  }
}

// Fills `products` and `carried`.
TIDE_INLINE void sum_over_columns(Shared &shared, const delta_mma_gradient_params &p, const linear_sequence &s,
                                  i64 checkpoint, int head, int top) {
  constexpr int OWN_STRIPS = (READERS * STRIPS + WARPS - 1) / WARPS;
  const delta_chunks &in = p.chunks;
  Operands &tiles = shared.operands;
  int warp = uniform(threadIdx.x / WARP), reader = warp * OWN_STRIPS / STRIPS, strip = warp * OWN_STRIPS % STRIPS;
  Edges edges[READERS + 1] = {};
  float pairs[OWN_STRIPS][PIECE / 8][4] = {};
  for (int left = 0; left < in.value_size; left += BAND) {
    int columns = in.value_size - left;
    auto fetch_rows = [&](SharedTile<PIECE, BAND> &to, const linear_rows &x) {
      to.fetch(row_of<T>(x, s, 0, head) + left, x.row, s.length, columns);
    };
    i64 offset = (checkpoint * in.value_size + left) * in.state_size + top;
    tiles.state.fetch(static_cast<const T *>(p.states) + offset, in.state_size, columns, SPAN);
    tiles.state_grad.fetch(static_cast<const T *>(p.state_grads) + offset, in.state_size, columns, SPAN);
    fetch_rows(tiles.readers[0], p.grad), fetch_rows(tiles.written, p.written);
    if (CORRECTS) fetch_rows(tiles.readers[READERS - 1], p.errors);
    await_copies();
    UNROLL for (int i = 0; i < READERS; i++) add_edges(edges[i], tiles.readers[i], tiles.state, warp);
    add_edges(edges[READERS], tiles.written, tiles.state_grad, warp);
    if (reader < READERS) multiply_rows(pairs, tiles.readers[reader], 16 * strip, tiles.written, 0);
    add_carried(tiles, warp, left > 0);
    __syncthreads();
  }
  Products &to = shared.products;
  UNROLL for (int i = 0; i < STRIPS * 8; i++) {
    int m = i / 8, block = i / 2 % 4, lower = i % 2, row = 16 * m + 8 * lower + lane_row();
    int column = 8 * block + lane_column();
    UNROLL for (int kind = 0; kind <= READERS; kind++) {
      const float *pair = edges[kind][m][block] + 2 * lower;
      store<f32>(to.edges[kind][row], WARP * warp + column, {pair[0], pair[1]});
    }
    UNROLL for (int c = 0; c < 2 && m < OWN_STRIPS; c++) {
      if (reader < READERS)
        to.pairs[16 * strip + row][column + c][reader] = pairs[m % OWN_STRIPS][block][2 * lower + c];
    }
  }
}

// Sums a number of each of a run's tokens over a warp's channels. Lane i is left with token i's. At each step, a lane
// gives half of its sums away.
TIDE_INLINE void keep_sums(float &kept, float (&values)[RUN], int first) {
  int lane = threadIdx.x % WARP;
  UNROLL for (int half = RUN / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; i++) {
      float low = values[i], high = values[i + half];
      values[i] = (lane & half ? high : low) + __shfl_xor_sync(ALL_LANES, lane & half ? low : high, half);
    }
  }
  UNROLL for (int apart = RUN; apart < WARP; apart *= 2) values[0] += __shfl_xor_sync(ALL_LANES, values[0], apart);
  if (lane / RUN == first / RUN) kept = values[0];
}

// A channel's place in rows of tokens.
template <class Item> struct Cursor {
  char *at;
  i64 step;
  TIDE_INLINE Item &next() {
    asm volatile("" : "+l"(at)); // or each address is worked out from the start
    Item &item = *reinterpret_cast<Item *>(at);
    at += step;
    return item;
  }
};

// One channel of a run of tokens: as it is stored, which is loaded a run ahead, and as it is used.
struct Stored {
  T q[RUN], k[RUN];
  Decay decays[RUN];
};

struct Run {
  float q[RUN], k[RUN], factors[RUN];

  TIDE_INLINE Run(const Stored &x, int first) {
    UNROLL for (int i = 0; i < RUN; i++) {
      q[i] = convert<float>(x.q[i]) * scales[first + i][0], k[i] = convert<float>(x.k[i]) * scales[first + i][1];
      factors[i] = factor_of(convert<float>(x.decays[i]));
    }
  }
};

// One channel of a piece. A thread has its own edges, and reuses a token's once it has read them: the first for what
// the token's readers add to the decay's gradient, and the second for what they add to dk.
struct Walk {
  const delta_mma_gradient_params &p;
  Products &products;
  linear_sequence s;
  int head, channel, rows; // no rows if the channel is padding
  float through;           // the sum of the pairs that lie across the walk's place, and end in G or have been passed
  float dbeta, ddecay;     // of this lane's token

  TIDE_INLINE float &edge(int kind, int token) { return products.edges[kind][token][checkpoint_place(threadIdx.x)]; }
  template <class Item>
  TIDE_INLINE Cursor<Item> cursor(const linear_rows &x, int token, int column, int direction = 1) {
    return {reinterpret_cast<char *>(row_of<Item>(x, s, token, head) + column), direction * x.row * i64(sizeof(Item))};
  }

  struct Pairs {
    float at[RUN * READERS];
  };
  TIDE_INLINE Pairs pairs_of(int reader, int first_writer) {
    Pairs pairs;
    load<f32>(pairs.at, products.pairs[reader][first_writer], 0);
    return pairs;
  }

  TIDE_INLINE Stored load_run(int first) {
    const delta_chunks &in = p.chunks;
    Cursor<T> q = cursor<T>(in.q, first, channel), k = cursor<T>(in.k, first, channel);
    Cursor<Decay> decay = cursor<Decay>(in.decay, first, CHANNELS ? channel : 0);
    Stored run = {};
    UNROLL for (int i = 0; i < RUN; i++) {
      const T &query = q.next(), &key = k.next();
      const Decay &rate = decay.next();
      if (first + i < rows) run.q[i] = query, run.k[i] = key;
      if (first + i < rows && (CHANNELS || in.decay.data)) run.decays[i] = rate;
    }
    return run;
  }

  TIDE_INLINE void read(const Run &run, int first, int end) {
    float keys[RUN], dbetas[RUN], kept = 1; // the keys are decayed as far as the current token
    Cursor<KeyGrad> dqs = cursor<KeyGrad>(p.dq, first, channel);
    UNROLL for (int i = 0; i < RUN; i++) {
      int token = first + i;
      Pairs pairs = pairs_of(token, first);
      float sums[READERS];
      kept *= run.factors[i], keys[i] = run.k[i];
      UNROLL for (int r = 0; r < READERS; r++) sums[r] = kept * edge(r, token);
      UNROLL for (int j = 0; j < i; j++) {
        keys[j] *= run.factors[i];
        UNROLL for (int r = 0; r < READERS; r++) sums[r] += pairs.at[j * READERS + r] * keys[j];
      }
      KeyGrad &dq = dqs.next();
      if (token < rows) dq = convert<KeyGrad>(p.chunks.scale * (sums[0] + pairs.at[i * READERS] * run.k[i]));
      float dk = -scales[token][2] * sums[READERS - 1];
      edge(0, token) = run.q[i] * sums[0] + (CORRECTS ? run.k[i] * dk : 0);
      if (CORRECTS) edge(1, token) = dk, dbetas[i] = -run.k[i] * sums[READERS - 1];
    }
    if (CORRECTS) keep_sums(dbeta, dbetas, first);
#pragma unroll 4
    for (int token = first + RUN; token < end; token++) {
      Pairs pairs = pairs_of(token, first);
      UNROLL for (int r = 0; r < READERS; r++) {
        float sum = kept * edge(r, token);
        UNROLL for (int j = 0; j < RUN; j++) sum += pairs.at[j * READERS + r] * keys[j];
        edge(r, token) = sum;
      }
    }
    through *= kept;
    UNROLL for (int j = 0; j < RUN; j++) through += keys[j] * edge(READERS, first + j);
  }

  TIDE_INLINE void write(const Run &run, int first) {
    float sums[RUN], readers[RUN][2], ddecays[RUN], kept = 1;
    UNROLL for (int i = 0; i < RUN; i++) {
      sums[i] = edge(READERS, first + i);
      readers[i][0] = run.q[i], readers[i][1] = -scales[first + i][2] * run.k[i];
    }
    Cursor<KeyGrad> dks = cursor<KeyGrad>(p.dk, first + RUN - 1, channel, -1);
    Cursor<Decay> rates = cursor<Decay>(p.ddecay, first + RUN - 1, channel, -1);
    UNROLL for (int i = RUN - 1; i >= 0; i--) {
      int token = first + i;
      Pairs pairs = pairs_of(token, first);
      ddecays[i] = through = through - run.k[i] * sums[i] + edge(0, token);
      KeyGrad &dk = dks.next();
      Decay &rate = rates.next();
      float read = CORRECTS ? edge(1, token) : 0;
      if (token < rows) dk = convert<KeyGrad>(sums[i] + pairs.at[i * READERS] * run.q[i] + read);
      if (CHANNELS && token < rows) rate = convert<Decay>(through);
      UNROLL for (int j = 0; j < i; j++) {
        UNROLL for (int r = 0; r < READERS; r++) sums[j] += pairs.at[j * READERS + r] * readers[i][r];
        sums[j] *= run.factors[i];
      }
    }
    if (!CHANNELS) keep_sums(ddecay, ddecays, first);
    UNROLL for (int i = 0; i < RUN; i++) kept *= run.factors[i], readers[i][0] *= kept, readers[i][1] *= kept;
#pragma unroll 1
    for (int earlier = 0; earlier < first; earlier += 4) {
      float added[4];
      UNROLL for (int j = 0; j < 4; j++) added[j] = kept * edge(READERS, earlier + j);
      UNROLL for (int i = 0; i < RUN; i++) {
        float pairs[4 * READERS];
        load<f32>(pairs, products.pairs[first + i][earlier], 0);
        UNROLL for (int n = 0; n < 4 * READERS; n++) added[n / READERS] += pairs[n] * readers[i][n % READERS];
      }
      UNROLL for (int j = 0; j < 4; j++) edge(READERS, earlier + j) = added[j];
    }
  }
};

KERNEL(delta_gradients, delta_mma_gradient_params, SPAN, 3) {
  extern __shared__ Shared shared[];
  const delta_chunks &in = p.chunks;
  unsigned spans = in.state_size / SPAN, checkpoint = blockIdx.x / spans;
  int head = checkpoint % in.heads, top = blockIdx.x % spans * SPAN, channel = top + threadIdx.x;
  int lane = threadIdx.x % WARP;
  unsigned chunk = checkpoint / in.heads * (PIECE / CHUNK);
  linear_sequence s = tokens_from(in.sequences, chunk);
  if (s.length <= 0) return;
  if (threadIdx.x < WARP) {
    const Mix &mix = static_cast<const Mix *>(in.mixes)[i64(chunk + lane / CHUNK) * in.heads + head];
    float *to = scales[lane];
    to[0] = to[1] = to[2] = 0;
    if (lane < s.length)
      to[0] = mix.q_scale[lane % CHUNK], to[1] = mix.k_scale[lane % CHUNK], to[2] = mix.beta[lane % CHUNK];
  }
  if (lane < s.length && channel - lane < in.size) {
    tide_prefetch(row_of<T>(in.q, s, lane, head) + channel - lane);
    tide_prefetch(row_of<T>(in.k, s, lane, head) + channel - lane);
    if (CHANNELS) tide_prefetch(row_of<Decay>(in.decay, s, lane, head) + channel - lane);
  }
  sum_over_columns(*shared, p, s, checkpoint, head, top);
  __syncthreads();

  Walk walk = {
      p, shared->products, s, head, channel, channel < in.size ? s.length : 0, carried[checkpoint_place(threadIdx.x)]};
  int last = (min(s.length, PIECE) - 1) / RUN * RUN;
  Stored next = walk.load_run(0);
#pragma unroll 1
  for (int first = 0; first <= last; first += RUN) {
    Run run(next, first);
    if (first < last) next = walk.load_run(first + RUN);
    walk.read(run, first, last + RUN);
  }
#pragma unroll 1
  for (int first = last; first >= 0; first -= RUN) {
    Run run(next, first);
    if (first > 0) next = walk.load_run(first - RUN);
    walk.write(run, first);
  }
  if (lane >= s.length) return;
  if (CORRECTS) row_of<float>(p.dbeta, s, lane, head)[channel / WARP] = walk.dbeta;
  if (!CHANNELS) row_of<float>(p.ddecay, s, lane, head)[channel / WARP] = walk.ddecay;
}
