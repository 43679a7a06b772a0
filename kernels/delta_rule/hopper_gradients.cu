// The gradients of q, k, beta and the decay, from what the scans left. Chunks no longer depend on one another.
//
// Given the errors Z, a chunk is linear attention with keys W = beta k and values Z, which two kinds of query read: q,
// whose output has the gradient `grad`, and k, below the diagonal, whose output has the gradient -dv. So k has one
// gradient as a reader and one as a writer. The second also gives beta's, and all three give the decay's.
//
// Tile    Resident blocks take a chunk of one key head at a time, then each of its value heads, and each slice of that.
// Warps   Each of two warpgroups has 64 of the key channels, and makes the gradient of one kind of query's scores. In
//         the third, one thread copies the slices and another the rest. With only 64 channels the second
//         repeats the first's work on them, which is dropped.
// Invariant
//   The decay's gradient is a difference of sums over the same scores, so both must round them alike. Readers need them
//   times beta and writers do not, so they are rounded with beta's mantissa, and readers apply its power of two.
#include "kernels/delta_rule/hopper.cuh"

constexpr int GROUPS = 2, PANELS = SIZE / PANEL, STAGES = 3, WARPS = GROUPS * GROUP_WARPS;

struct Stage {
  Square grads[2], errors; // `grad` and dv; Z
  State state, state_grad;
};

// Each warpgroup's part of a token's products with its gradients.
struct Dots {
  float query[CHUNK], reader[CHUNK], writer[CHUNK];
};

struct Shared {
  Stage stages[STAGES];
  Keys q, k;
  Square scores[2];
  hopper_factors factors[2];
  Dots dots[GROUPS];
  float carried[WARPS]; // each warp's part of the gradient of the chunk's whole decay
  Ring<STAGES> ring;
  Ring<2> factor_ring;
  Ring<1> key_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE void meet() { asm volatile("bar.sync 1, 256;" ::: "memory"); }
TIDE_INLINE float power_of(float x) { return __uint_as_float(__float_as_uint(x) & 0xff800000U); }
TIDE_INLINE float mantissa_of(float x) { return __uint_as_float((__float_as_uint(x) & 0x007fffffU) | 0x3f800000U); }

template <bool WHOLE_WARP = false, class Visit>
TIDE_INLINE void each_chunk(const hopper_gradient_params &p, Visit visit) {
#pragma unroll 1
  for (unsigned task = blockIdx.x; task < p.chunk_count * p.key_heads; task += gridDim.x) {
    hopper_chunk chunk = p.chunks[task / p.key_heads];
    if ((WHOLE_WARP ? uniform(chunk.rows) : chunk.rows) > 0) visit(chunk, task % p.key_heads, i64(task) * p.group);
  }
}

TIDE_INLINE void copy_slices(const hopper_gradient_params &p, Shared &shared) {
  unsigned use = 0;
  each_chunk(p, [&](hopper_chunk chunk, int key_head, i64 record) {
    Source from = source_of(chunk, p.rows, key_head * p.group);
    i64 at = record * p.slices * sizeof(State);
#pragma unroll 1
    for (int left = p.group, slice = 0; left > 0; use++, at += sizeof(State)) {
      Barrier &loaded = shared.ring.await_free(use);
      Stage &stage = shared.stages[use % STAGES];
      loaded.arrive_expecting(sizeof stage);
      fetch_box(stage.grads, p.grad, from, slice * SLICE, loaded);
      fetch_box(stage.grads + 1, p.dv, from, slice * SLICE, loaded);
      fetch_box(&stage.errors, p.errors, from, slice * SLICE, loaded);
      fetch_bytes(&stage.state, p.states + at, sizeof(State), loaded);
      fetch_bytes(&stage.state_grad, p.state_grads + at, sizeof(State), loaded);
      if (++slice == p.slices) slice = 0, from.head++, left--;
    }
  });
}

TIDE_INLINE void copy_keys(const hopper_gradient_params &p, Shared &shared) {
  unsigned chunks = 0, heads = 0;
  each_chunk(p, [&](hopper_chunk chunk, int key_head, i64 record) {
#pragma unroll 1
    for (int head = 0; head < p.group; head++, heads++) {
      Barrier &loaded = shared.factor_ring.await_free(heads);
      loaded.arrive_expecting(sizeof(hopper_factors));
      fetch_bytes(shared.factors + heads % 2, p.factors + record + head, sizeof(hopper_factors), loaded);
      if (head > 0) continue;
      Barrier &keys_loaded = shared.key_ring.await_free(chunks++);
      keys_loaded.arrive_expecting(2 * sizeof(Keys));
      shared.q.fetch(p.q, source_of(chunk, p.rows, key_head), keys_loaded);
      shared.k.fetch(p.k, source_of(chunk, p.rows, key_head), keys_loaded);
    }
  });
}

// Starts sums += a b for one square of each, which are given by their descriptors.
template <Operands FORM> TIDE_INLINE void add_squares(Sums &sums, uint32_t a, uint32_t b) {
  auto moved = [](uint32_t tile, bool rows, int depth) {
    return moved_to<CHUNK>(tile, rows ? 0 : depth, rows * depth);
  };
  UNROLL for (int depth = 0; depth < CHUNK; depth += 16)
      wgmma<CHUNK, FORM>(sums, moved(b, FORM == Operands::ROWS_BY_ROWS, depth), true,
                         moved(a, FORM != Operands::COLUMNS_BY_COLUMNS, depth));
}

template <class Tile> TIDE_INLINE uint32_t describe_panel(const Tile &tile, int panel) {
  return describe(tile) + panel * (sizeof(Square) / 16);
}

// Calls visit(sum's block, sum's place, element) for a lane's elements in one panel of q or k.
template <class Visit> TIDE_INLINE void each_element(const Keys &tile, int panel, Visit visit) {
  UNROLL for (int i = 0; i < PANEL / 16; i++) {
    uint32_t square[4];
    load_rows(square, tile, panel, i);
    UNROLL for (int j = 0; j < 4; j++) {
      float2 pair = unpack<T>(square[j]);
      visit(2 * i + j / 2, j % 2 * 2, pair.x), visit(2 * i + j / 2, j % 2 * 2 + 1, pair.y);
    }
  }
}

// A thread's part of the sum of products of one panel of the state with its gradient.
TIDE_INLINE float dot_states(const Stage &stage, int panel) {
  float totals[2] = {};
#pragma unroll 2
  for (int at = threadIdx.x % WARPGROUP * 8; at < SLICE * PANEL; at += WARPGROUP * 8) {
    float state[8], grad[8];
    load<T>(state, stage.state.bytes[panel], at), load<T>(grad, stage.state_grad.bytes[panel], at);
    UNROLL for (int i = 0; i < 8; i++) totals[i % 2] = fmaf(state[i], grad[i], totals[i % 2]);
  }
  return totals[0] + totals[1];
}

TIDE_INLINE void put_scores(Square &to, const Sums &scores, const hopper_factors &factors, const float (&scale)[2],
                            bool diagonal) {
  int row = strip_in_group() + lane_row(), reach = row - lane_column() + diagonal;
  float level[] = {factors.level[row], factors.level[row + 8]};
  to.put_strip<CHUNK>(strip_in_group(), [&](int i, int j) {
    int block = 2 * i + j / 2, r = j % 2;
    float2 earlier = of_columns(factors.level, block), beta = of_columns(factors.beta, block),
           key = of_columns(factors.key_scale, block);
    auto entry = [&](int c, float earlier, float write) {
      float score = scores[block][2 * r + c] * scale[r] * write * fast_exp2(level[r] - earlier);
      return 8 * (block - r) + c < reach ? score : 0;
    };
    return pack<T>(entry(0, earlier.x, key.x * mantissa_of(beta.x)), entry(1, earlier.y, key.y * mantissa_of(beta.y)));
  });
}

TIDE_INLINE void load_with_powers(Fragments<CHUNK> &to, const Square &scores, const hopper_factors &factors) {
  UNROLL for (int i = 0; i < CHUNK / 16; i++) {
    load_rows(to.at[i], scores, 0, i);
    UNROLL for (int j = 0; j < 4; j++) {
      float2 beta = of_columns(factors.beta, 2 * i + j / 2);
      uint32_t powers = pack<T>(power_of(beta.x), power_of(beta.y));
      if constexpr (is_same<T, f16>) asm volatile("mul.rn.f16x2 %0, %0, %1;" : "+r"(to.at[i][j]) : "r"(powers));
      if constexpr (is_same<T, bf16>) asm volatile("mul.rn.bf16x2 %0, %0, %1;" : "+r"(to.at[i][j]) : "r"(powers));
    }
  }
}

// One warp's job. A lane has two neighbouring tokens.
TIDE_INLINE void finish_gates(const hopper_gradient_params &p, const Shared &shared, const hopper_factors &factors,
                              hopper_chunk chunk, int head) {
  int lane = lane_id();
  float dbeta[2], dlevel[2], carried = 0;
  UNROLL for (int c = 0; c < 2; c++) {
    int row = 2 * lane + c;
    float read = 0, written = 0, beta = factors.beta[row];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
      const Dots &dots = shared.dots[panel];
      read += dots.query[row] + dots.reader[row], written += dots.writer[row];
    }
    dbeta[c] = __fdividef(written, mantissa_of(beta) * stretch_of(row)), dlevel[c] = read - power_of(beta) * written;
  }
  UNROLL for (int warp = 0; warp < PANELS * GROUP_WARPS; warp++) carried += shared.carried[warp];
  float onward = dlevel[0] + dlevel[1];
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    float later = __shfl_down_sync(ALL_LANES, onward, distance);
    if (lane + distance < WARP) onward += later;
  }
  UNROLL for (int c = 0; c < 2; c++) {
    int row = 2 * lane + c;
    if (row >= chunk.rows) continue;
    if (p.dbeta.data) store_one<BETA>(p.dbeta.data, offset_of(p.dbeta, chunk, row, head), dbeta[c]);
    if (p.ddecay.data)
      store_one<DECAY>(p.ddecay.data, offset_of(p.ddecay, chunk, row, head),
                       carried + (c ? onward - dlevel[0] : onward));
  }
}

// The gradient of q or of k, summed over the value heads.
struct Total {
  Sums sums;
  float along[2]; // its product with the row itself, times the square of the row's scale

  TIDE_INLINE void store(const tide_heads &to, const Keys &rows, const hopper_gradient_params &p, hopper_chunk chunk,
                         int key_head, int panel) {
    if (UNIT) each_element(rows, panel, [&](int block, int e, float x) { sums[block][e] -= along[e / 2] * x; });
    UNROLL for (int r = 0; r < 2; r++) {
      int row = strip_in_group() + lane_row() + 8 * r;
      T *first = static_cast<T *>(to.data) + offset_of(to, chunk, row, key_head) + panel * PANEL;
      store_row(row < chunk.rows ? first : nullptr, p.size - panel * PANEL, sums, r, 1);
    }
  }
};

TIDE_INLINE void compute(const hopper_gradient_params &p, Shared &shared, int group) {
  unsigned use = 0, chunks = 0, heads = 0;
  int row = strip_in_group() + lane_row(), warp = uniform(threadIdx.x / WARP), panel = group % PANELS;
  each_chunk<true>(p, [&](hopper_chunk chunk, int key_head, i64) {
    Total dq = {}, dk = {};
#pragma unroll 1
    for (int head = 0; head < p.group; head++, heads++) {
      Sums scores = {}, query = {}, reader = {}, writer = {};
      float carried = 0;
      pin(scores), pin(query), pin(reader), pin(writer);
#pragma unroll 1
      for (int slice = 0; slice < p.slices; slice++, use++) {
        const Stage &stage = shared.stages[use % STAGES];
        uint32_t state = describe_panel(stage.state, panel), errors = describe(stage.errors);
        shared.ring.await_loaded(use);
        begin_products();
        add_squares<Operands::ROWS_BY_ROWS>(scores, describe(stage.grads[group]), errors);
        add_squares<Operands::ROWS_BY_COLUMNS>(query, describe(stage.grads[0]), state);
        add_squares<Operands::ROWS_BY_COLUMNS>(reader, describe(stage.grads[1]), state);
        add_squares<Operands::ROWS_BY_COLUMNS>(writer, errors, describe_panel(stage.state_grad, panel));
        commit_products();
        if (p.ddecay.data) carried += dot_states(stage, panel);
        await_products<0>();
        pin(scores), pin(query), pin(reader), pin(writer);
        shared.ring.release(use);
      }

      const hopper_factors &factors = shared.factors[heads % 2];
      shared.factor_ring.await_loaded(heads);
      float scale[2], last = factors.level[CHUNK - 1], written[2] = {};
      UNROLL for (int r = 0; r < 2; r++) scale[r] =
          group == 0 ? p.scale * factors.query_norm[row + 8 * r] : -factors.key_scale[row + 8 * r];
      put_scores(shared.scores[group], scores, factors, scale, group == 0);
      auto scale_by = [&](Sums &sums, auto factor) { scale_rows(sums, {factor(row), factor(row + 8)}); };
      scale_by(query, [&](int i) { return p.scale * factors.query_norm[i] * fast_exp2(factors.level[i]); });
      scale_by(reader, [&](int i) { return -factors.key_scale[i] * fast_exp2(factors.level[i]); });
      scale_by(writer, [&](int i) {
        return factors.key_scale[i] * mantissa_of(factors.beta[i]) * fast_exp2(last - factors.level[i]);
      });
      shared.key_ring.await_loaded(chunks);
      each_element(shared.k, panel, [&](int block, int e, float k) { written[e / 2] += k * writer[block][e]; });
      carried *= fast_exp2(last);
      UNROLL for (int r = 0; r < 2; r++) carried += written[r] * power_of(factors.beta[row + 8 * r]);
      pin(query), pin(reader), pin(writer);
      meet();

      Fragments<CHUNK> of_query, of_reader;
      begin_products();
      add_squares<Operands::COLUMNS_BY_COLUMNS>(writer, describe(shared.scores[0]), describe_panel(shared.q, panel));
      add_squares<Operands::COLUMNS_BY_COLUMNS>(writer, describe(shared.scores[1]), describe_panel(shared.k, panel));
      commit_products();
      load_with_powers(of_query, shared.scores[0], factors), load_with_powers(of_reader, shared.scores[1], factors);
      begin_products();
      multiply_fragments<false>(query, of_query, shared.k, true, panel);
      multiply_fragments<false>(reader, of_reader, shared.k, true, panel);
      commit_products();
      carried = team_sum<WARP>(carried);
      if (lane_id() == 0) shared.carried[warp] = carried;
      await_products<0>();
      pin(query), pin(reader), pin(writer);

      float dots[3][2] = {}, power[] = {power_of(factors.beta[row]), power_of(factors.beta[row + 8])};
      each_element(shared.q, panel, [&](int block, int e, float q) {
        dots[0][e / 2] += q * query[block][e], dq.sums[block][e] += query[block][e];
      });
      each_element(shared.k, panel, [&](int block, int e, float k) {
        dots[1][e / 2] += k * reader[block][e], dots[2][e / 2] += k * writer[block][e];
        dk.sums[block][e] += fmaf(power[e / 2], writer[block][e], reader[block][e]);
      });
      UNROLL for (int r = 0; r < 2; r++) {
        Dots &own = shared.dots[group];
        int i = row + 8 * r;
        float totals[] = {row_sum(dots[0][r]), row_sum(dots[1][r]), row_sum(dots[2][r])};
        if (lane_column() == 0) own.query[i] = totals[0], own.reader[i] = totals[1], own.writer[i] = totals[2];
      }
      meet();
      UNROLL for (int r = 0; r < 2 && UNIT; r++) {
        int i = row + 8 * r;
        float q = factors.query_norm[i], k = factors.key_scale[i];
        UNROLL for (int at = 0; at < PANELS; at++) {
          const Dots &part = shared.dots[at];
          dq.along[r] += part.query[i] * q * q, dk.along[r] += (part.reader[i] + power[r] * part.writer[i]) * k * k;
        }
      }
      if (warp == 0) finish_gates(p, shared, factors, chunk, key_head * p.group + head);
      shared.factor_ring.release(heads);
    }
    if (group == panel)
      dq.store(p.dq, shared.q, p, chunk, key_head, panel), dk.store(p.dk, shared.k, p, chunk, key_head, panel);
    shared.key_ring.release(chunks++);
  });
}

KERNEL(delta_gradients, hopper_gradient_params, (GROUPS + 1) * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->ring.start(WARPS), shared->factor_ring.start(WARPS), shared->key_ring.start(WARPS);
    publish_shared();
  }
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group < GROUPS) {
    keep_registers<232, GROUPS + 1>();
    compute(p, *shared, group);
  } else {
    keep_registers<40, GROUPS + 1>();
    if (threadIdx.x % WARPGROUP == 0) copy_slices(p, *shared);
    if (threadIdx.x % WARPGROUP == WARP) copy_keys(p, *shared);
  }
}
