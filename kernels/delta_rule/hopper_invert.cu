// Inverts each chunk's triangular system, and works out its tokens' factors.
//
// Tile    A warp takes one chunk of one key head, and then each value head that shares it. Warps never meet.
// Steps   k k^T comes straight from memory into registers, as the order of the channels does not matter. The matrix is
//         4 x 4 squares of 16. Lanes invert those on the diagonal in f32, two columns each, and the tensor cores do the
//         rest, all by substitution.
// Invariants
//   - Operands are sums of two bf16. With like keys and a beta near 2, the errors of one f16 grow far past the final
//     rounding's.
//   - Rows past the end have a key, a beta and a log decay of 0.
#include "kernels/delta_rule/hopper.cuh"

constexpr int SQUARES = CHUNK / 16;
constexpr float LEAST_LEVEL = -128; // leaves nothing in f32, and keeps the differences of sums precise

// Padded so that neither the lanes of a fragment nor the four squares meet in a bank.
struct Diagonal {
  alignas(16) float at[16][24], padding[4];
};

struct Shared {
  Square inverse;
  Diagonal diagonals[SQUARES];
  float squares[CHUNK], level[CHUNK], write[CHUNK];
};
static_assert(sizeof(Shared) * HOPPER_INVERT_WARPS == SHARED_BYTES);

using Quarters = uint32_t[4]; // of a square: down, then across
using SquareSums = float[2][4];

// sums += a b^T
template <class Half> TIDE_INLINE void add_product(SquareSums &sums, const Quarters &a, const Quarters &b) {
#define ADD_PRODUCT(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "     \
      "{%0, %1, %2, %3};"                                                                                              \
      : "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n]), "r"(b[n + 2]))
  UNROLL for (int n = 0; n < 2; n++) {
    if constexpr (is_same<Half, f16>) ADD_PRODUCT("f16");
    if constexpr (is_same<Half, bf16>) ADD_PRODUCT("bf16");
  }
}

template <class Half> TIDE_INLINE void round_square(Quarters &to, const SquareSums &sums) {
  UNROLL for (int i = 0; i < 4; i++) to[i] = pack<Half>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

struct Parts {
  Quarters high, low;

  TIDE_INLINE void take(const SquareSums &sums) {
    round_square<bf16>(high, sums);
    UNROLL for (int i = 0; i < 4; i++) {
      float2 kept = unpack<bf16>(high[i]);
      low[i] = pack<bf16>(sums[i / 2][i % 2 * 2] - kept.x, sums[i / 2][i % 2 * 2 + 1] - kept.y);
    }
  }

  TIDE_INLINE Parts upper_transposed() const {
    return {{transposed(high[0]), transposed(high[2]), 0, transposed(high[3])},
            {transposed(low[0]), transposed(low[2]), 0, transposed(low[3])}};
  }
};

TIDE_INLINE void add_product(SquareSums &sums, const Parts &a, const Parts &b) {
  add_product<bf16>(sums, a.low, b.high), add_product<bf16>(sums, a.high, b.low),
      add_product<bf16>(sums, a.high, b.high);
}

TIDE_INLINE hopper_chunk find_chunk(const tide_sequences &all, i64 number) {
  i64 index = all.offsets ? tide_bisect(all.offsets, all.count, number, CHUNK, 1)
                          : unsigned(number) / unsigned(tide_ceil_div(all.rows, CHUNK));
  tide_sequence s = tide_sequence_at(&all, index);
  i64 first = (number - tide_first_tile(&all, index, s.start, CHUNK)) * CHUNK;
  if (first < 0 || first >= s.used) return {};
  return {int(tide_batch_entry(&all, index)), int(s.start + first), min(CHUNK, int(s.used - first))};
}

// Also brings the rest of the row into the cache, since the registers cannot wait for all of it at once.
TIDE_INLINE uint4 load_ahead(const T *from) {
  uint4 x;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

TIDE_INLINE void multiply_keys(SquareSums (&gram)[SQUARES][SQUARES], const hopper_invert_params &p, hopper_chunk chunk,
                               int key_head) {
  const T *first = static_cast<const T *>(p.k.data) + offset_of(p.k, chunk, lane_row(), key_head) + 4 * lane_column();
  UNROLL for (int left = 0; left < SIZE; left += 32) {
    uint4 rows[CHUNK / 8];
    UNROLL for (int r = 0; r < CHUNK / 8; r++) {
      bool real = 8 * r + lane_row() < chunk.rows && left + 4 * lane_column() < p.size;
      rows[r] = real ? load_ahead(first + 8 * r * p.k.stride[1] + left) : uint4{};
    }
    UNROLL for (int step = 0; step < 2; step++) {
      Quarters keys[SQUARES];
      UNROLL for (int i = 0; i < SQUARES; i++) {
        uint4 top = rows[2 * i], bottom = rows[2 * i + 1];
        keys[i][0] = step ? top.z : top.x, keys[i][1] = step ? bottom.z : bottom.x;
        keys[i][2] = step ? top.w : top.y, keys[i][3] = step ? bottom.w : bottom.y;
        UNROLL for (int j = 0; j <= i; j++) add_product<T>(gram[i][j], keys[i], keys[j]);
      }
    }
  }
}

// A lane has two neighbouring tokens.
struct Gates {
  float beta[2], decay[2];

  TIDE_INLINE void load(const hopper_invert_params &p, hopper_chunk chunk, int head) {
    UNROLL for (int c = 0; c < 2; c++) {
      int row = 2 * lane_id() + c;
      bool real = row < chunk.rows;
      beta[c] = real && p.beta.data ? load_one<BETA, float>(p.beta.data, offset_of(p.beta, chunk, row, head)) : real;
      decay[c] = real && p.decay.data ? load_one<DECAY, float>(p.decay.data, offset_of(p.decay, chunk, row, head)) : 0;
    }
  }
};

TIDE_INLINE void find_factors(Shared &shared, const Gates &gates, hopper_system &system, hopper_factors *factors) {
  int lane = lane_id();
  float level[2], beta[2], read[2], write[2], keep[2], key_scale[2];
  UNROLL for (int c = 0; c < 2; c++) {
    float own = gates.decay[c] * LOG2E;
    level[c] = own < LEAST_LEVEL ? LEAST_LEVEL : own;
  }
  float through = level[0] + level[1];
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    float earlier = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane >= distance) through += earlier;
  }
  float before = __shfl_up_sync(ALL_LANES, through, 1), last = __shfl_sync(ALL_LANES, through, WARP - 1);
  level[0] += lane > 0 ? before : 0, level[1] = through;
  UNROLL for (int c = 0; c < 2; c++) {
    float squares = shared.squares[2 * lane + c], scale = scale_if_any(squares);
    key_scale[c] = unit_scale(squares), read[c] = -fast_exp2(level[c]) * scale;
    beta[c] = __fdividef(gates.beta[c], stretch_of(2 * lane + c));
    write[c] = beta[c] * scale, keep[c] = fast_exp2(last - level[c]) * write[c];
  }
  auto put = [&](float *to, const float(&pair)[2]) { store<float>(to, 2 * lane, pair); };
  put(shared.level, level), put(shared.write, write);
  put(system.level, level), put(system.read, read), put(system.write, write), put(system.keep, keep);
  if (factors) put(factors->level, level), put(factors->beta, beta), put(factors->key_scale, key_scale);
}

TIDE_INLINE void put_square(Square &tile, int row, int column, const Quarters &x) {
  int lane = lane_id();
  store_matrices(shared_address(tile.bytes[0][16 * row + lane % 16]) + (((2 * column + lane / 16) ^ lane % 8) << 4),
                 x[0], x[1], x[2], x[3]);
}

// Square (i, j) of -F * k W^T, whose entries mean something only below the diagonal.
TIDE_INLINE void weigh(SquareSums &to, const Shared &shared, const SquareSums &gram, int i, int j) {
  UNROLL for (int r = 0; r < 2; r++) {
    int row = 16 * i + 8 * r + lane_row();
    float level = shared.level[row], scale = -unit_scale(shared.squares[row]);
    UNROLL for (int n = 0; n < 2; n++) {
      float2 earlier = of_columns(shared.level, 2 * j + n), write = of_columns(shared.write, 2 * j + n);
      to[n][2 * r] = gram[n][2 * r] * scale * write.x * fast_exp2(level - earlier.x);
      to[n][2 * r + 1] = gram[n][2 * r + 1] * scale * write.y * fast_exp2(level - earlier.y);
    }
  }
}

TIDE_INLINE float2 &pair_in(Diagonal &square, int quarter) {
  return *reinterpret_cast<float2 *>(&square.at[quarter % 2 * 8 + lane_row()][quarter / 2 * 8 + lane_column()]);
}

// Leaves the transposes of their inverses.
TIDE_INLINE void invert_diagonals(Shared &shared, const SquareSums (&gram)[SQUARES][SQUARES]) {
  UNROLL for (int i = 0; i < SQUARES; i++) {
    SquareSums x;
    weigh(x, shared, gram[i][i], i, i);
    UNROLL for (int e = 0; e < 4; e++) {
      if (e != 2) pair_in(shared.diagonals[i], e) = {x[e / 2][e % 2 * 2], x[e / 2][e % 2 * 2 + 1]};
    }
  }
  __syncwarp();
  Diagonal &own = shared.diagonals[lane_id() / 8];
  int column = lane_id() % 8;
  float left[16], right[8]; // that column, and the lower half of the one 8 further on
  UNROLL for (int i = 0; i < 16; i++) {
    float row[16], stretch = stretch_of(lane_id() / 8 * 16) + (stretch_of(i) - 1);
    load<float>(row, own.at[i], 0);
    left[i] = i < 8 && i == column;
    UNROLL for (int j = 0; j < i; j++) left[i] = fmaf(row[j], left[j], left[i]);
    left[i] *= stretch;
    if (i < 8) continue;
    right[i - 8] = i - 8 == column;
    UNROLL for (int j = 8; j < i; j++) right[i - 8] = fmaf(row[j], right[j - 8], right[i - 8]);
    right[i - 8] *= stretch;
  }
  __syncwarp();
  store<float>(own.at[column], 0, left), store<float>(own.at[column + 8], 8, right);
  __syncwarp();
}

TIDE_INLINE void substitute(Shared &shared, const SquareSums (&gram)[SQUARES][SQUARES]) {
  Parts turned[SQUARES][SQUARES]; // the inverse's transpose
  auto keep = [&](int row, int column, const SquareSums &sums) {
    Quarters rounded;
    turned[row][column].take(sums), round_square<T>(rounded, sums);
    put_square(shared.inverse, row, column, rounded);
  };
  UNROLL for (int i = 0; i < SQUARES; i++) {
    SquareSums x, reached[SQUARES] = {};
    UNROLL for (int m = 0; m < i; m++) {
      Parts lower;
      weigh(x, shared, gram[i][m], i, m), lower.take(x);
      UNROLL for (int j = 0; j <= m; j++) add_product(reached[j], turned[j][m], lower);
    }
    UNROLL for (int e = 0; e < 4; e++) {
      float2 pair = e == 1 ? float2{} : pair_in(shared.diagonals[i], e);
      x[e / 2][e % 2 * 2] = pair.x, x[e / 2][e % 2 * 2 + 1] = pair.y;
    }
    keep(i, i, x);
    Parts diagonal = i > 0 ? turned[i][i].upper_transposed() : Parts{}, parts;
    UNROLL for (int j = 0; j < i; j++) {
      SquareSums solved = {};
      parts.take(reached[j]), add_product(solved, parts, diagonal), keep(j, i, solved);
    }
  }
}

KERNEL(delta_invert, hopper_invert_params, HOPPER_INVERT_WARPS *WARP, 2) {
  extern __shared__ Shared of_warp[];
  Shared &shared = of_warp[threadIdx.x / WARP];
  unsigned task = uniform(global_thread() / WARP), number = task / p.key_heads;
  if (number >= p.chunk_count) return;
  int key_head = task % p.key_heads, head = key_head * p.group;
  hopper_chunk chunk = find_chunk(p.sequences, number);
  if (key_head == 0 && lane_id() == 0) p.chunks[number] = chunk;
  if (chunk.rows == 0) return;

  Gates gates;
  gates.load(p, chunk, head);
  SquareSums gram[SQUARES][SQUARES] = {};
  multiply_keys(gram, p, chunk, key_head);
  UNROLL for (int i = 0; i < SQUARES; i++) {
    UNROLL for (int r = 0; r < 2; r++) {
      float own = lane_row() % 2 ? gram[i][i][r][2 * r + 1] : gram[i][i][r][2 * r];
      if (lane_row() / 2 == lane_column() / 2) shared.squares[16 * i + 8 * r + lane_row()] = own;
    }
    UNROLL for (int j = 0; j < i; j++) put_square(shared.inverse, i, j, {});
  }
  __syncwarp();
  for (int end = head + p.group; head < end; head++) {
    i64 at = i64(number) * p.key_heads * p.group + head;
    find_factors(shared, gates, p.systems[at], p.factors ? p.factors + at : nullptr);
    if (head + 1 < end) gates.load(p, chunk, head + 1);
    __syncwarp();
    invert_diagonals(shared, gram);
    await_stores();
    __syncwarp();
    substitute(shared, gram);
    publish_shared();
    __syncwarp();
    if (lane_id() == 0) send_bytes(p.systems[at].inverse, &shared.inverse, sizeof(Square));
  }
  await_stores();
}
