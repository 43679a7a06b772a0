// Carries the state through a sequence's chunks. PASS says what for:
//
//   SCAN_OUTPUT   gives the output
//   SCAN_STATES   gives the errors Z, and the state before each chunk
//   SCAN_REVERSE  carries the state's gradient back, and gives v's gradient and the state's after each chunk
//
// Tile    A block takes one head of one sequence, and GROUPS slices of 64 value channels.
// Warps   A warpgroup carries each slice. All its matrices are transposed, with the slice's channels as their rows, so
//         each product's sums are the next one's left side, and the chain from state to state never leaves registers.
//         One more warpgroup runs ahead with the scores F * q W^T, and two threads of the last issue the copies.
// Invariants
//   - A chunk's result takes the place of its values, and leaves before the stage is refilled.
//   - A stage is released after its scores were used, and so after they were made.
#include "kernels/delta_rule/hopper.cuh"

constexpr bool REVERSE = PASS == SCAN_REVERSE, SCORED = PASS != SCAN_STATES, KEEPS_STATES = PASS != SCAN_OUTPUT;
constexpr int ONWARD = REVERSE ? -1 : 1, STAGES = GROUPS == 1 || SIZE == PANEL || !SCORED ? 4 : 3;
constexpr int SCORE_STAGES = PASS == SCAN_OUTPUT ? 2 : 1; // in reverse they are done with early in a step

struct Stage {
  Keys k_and_q[1 + SCORED];
  Square values[GROUPS];
  union {
    hopper_system system;
    Square inverse;
  };
};

struct Work {
  Source source; // of the first step's values
  i64 record;    // of the first step
  int sequence, key_head, slice, steps;
};

struct Shared {
  Stage stages[STAGES];
  Square scores[SCORE_STAGES + KEEPS_STATES * GROUPS * SIZE / PANEL]; // and then each group's state on its way out
  float recall[SCORE_STAGES][CHUNK];                                  // scale exp(G) / |q|
  Ring<STAGES> ring;
  Ring<SCORE_STAGES> score_ring;
  Work work;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE Work find_work(const hopper_scan_params &p) {
  unsigned blocks = p.slices / GROUPS, unit = blockIdx.x / blocks;
  int sequence = unit / p.heads, head = unit % p.heads, batch = tide_batch_entry(&p.sequences, sequence);
  tide_sequence rows = tide_sequence_at(&p.sequences, sequence);
  int steps = (unsigned(rows.used) + CHUNK - 1) / CHUNK, first = REVERSE ? steps - 1 : 0;
  Source source = source_of({batch, rows.start, rows.used}, p.sequences.rows, head);
  source.row += first * CHUNK;
  i64 chunk = tide_first_tile(&p.sequences, sequence, rows.start, CHUNK) + first;
  return {source, chunk * p.heads + head, sequence, head / p.group, int(blockIdx.x % blocks * GROUPS), steps};
}

TIDE_INLINE void send_box(const void *from, const tile_map &map, Source to, int column) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(
                   shared_address(from)),
               "l"(map.shifted), "r"(column), "r"(to.row), "r"(to.head), "r"(to.end), "r"(to.batch)
               : "memory");
  commit_stores();
}

TIDE_INLINE void copy_keys(const hopper_scan_params &p, Shared &shared, const Work &work) {
  Source from = work.source;
  from.head = work.key_head;
  const hopper_system *system = p.systems + work.record;
#pragma unroll 1
  for (unsigned step = 0; step < work.steps; step++, from.row += ONWARD * CHUNK, system += ONWARD * p.heads) {
    Barrier &loaded = shared.ring.await_free(step);
    Stage &stage = shared.stages[step % STAGES];
    loaded.arrive_expecting(sizeof stage.k_and_q + sizeof stage.system);
    stage.k_and_q[0].fetch(p.k, from, loaded);
    if (SCORED) stage.k_and_q[SCORED].fetch(p.q, from, loaded);
    fetch_bytes(&stage.system, system, sizeof stage.system, loaded);
  }
}

TIDE_INLINE void copy_values(const hopper_scan_params &p, Shared &shared, const Work &work) {
  Source from = work.source;
#pragma unroll 1
  for (unsigned step = 0; step < work.steps + STAGES; step++, from.row += ONWARD * CHUNK) {
    Barrier &loaded = shared.ring.await_free(step);
    Square *values = shared.stages[step % STAGES].values;
    Source to = from;
    to.row -= ONWARD * CHUNK * STAGES;
    UNROLL for (int group = 0; group < GROUPS; group++) {
      if (step >= STAGES) send_box(values + group, p.out, to, (work.slice + group) * SLICE);
    }
    await_stores();
    if (step >= work.steps) continue;
    loaded.arrive_expecting(GROUPS * sizeof *values);
    UNROLL for (int group = 0; group < GROUPS; group++)
        fetch_box(values + group, p.v, from, (work.slice + group) * SLICE, loaded);
  }
}

TIDE_INLINE void make_scores(const hopper_scan_params &p, Shared &shared, const Work &work) {
  int row = strip_in_group() + lane_row();
  for (unsigned step = 0, steps = uniform(work.steps); step < steps; step++) {
    const Stage &stage = shared.stages[step % STAGES];
    const Keys &q = stage.k_and_q[SCORED];
    Sums scores;
    shared.ring.await_loaded(step);
    begin_products();
    multiply_rows(scores, q, 0, stage.k_and_q[0]);
    float squares[2][2] = {}, level[2], scale[2], norm[2];
    UNROLL for (int i = 0; i < SIZE / 16 && UNIT; i++) {
      uint32_t square[4];
      load_rows(square, q, i / 4, i % 4);
      UNROLL for (int j = 0; j < 4; j++) {
        float2 pair = unpack<T>(square[j]);
        squares[j % 2][j / 2] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[j % 2][j / 2]));
      }
    }
    UNROLL for (int r = 0; r < 2; r++) {
      float total = UNIT ? row_sum(squares[r][0] + squares[r][1]) : 0;
      level[r] = stage.system.level[row + 8 * r], scale[r] = p.scale * scale_if_any(total), norm[r] = unit_scale(total);
    }
    await_products<0>();
    pin(scores);
    UNROLL for (int block = 0; block < CHUNK / 8; block++) {
      float2 earlier = of_columns(stage.system.level, block), write = of_columns(stage.system.write, block);
      UNROLL for (int e = 0; e < 4; e++) {
        int r = e / 2, c = e % 2;
        float score =
            scores[block][e] * scale[r] * (c ? write.y : write.x) * fast_exp2(level[r] - (c ? earlier.y : earlier.x));
        scores[block][e] = 8 * (block - r) + c <= row - lane_column() ? score : 0;
      }
    }
    Fragments<CHUNK> rounded;
    rounded.take(scores);
    Barrier &made = shared.score_ring.await_free(step);
    shared.scores[step % SCORE_STAGES].put_strip<CHUNK>(strip_in_group(),
                                                        [&](int i, int j) { return rounded.at[i][j]; });
    UNROLL for (int r = 0; r < 2; r++) {
      if (lane_column() == 0) shared.recall[step % SCORE_STAGES][row + 8 * r] = scale[r] * fast_exp2(level[r]);
      if (!REVERSE && p.factors && lane_column() == 0 && work.slice == 0)
        p.factors[work.record + i64(step) * p.heads].query_norm[row + 8 * r] = norm[r];
    }
    made.arrive_as_warp();
  }
}

// A warp's 16 channels of a tile of tokens, as the rows of sums.
struct Channels {
  uint32_t address;

  TIDE_INLINE Channels(const Square &tile) {
    int lane = lane_id();
    address = shared_address(tile.bytes[0][lane / 16 * 8 + lane % 8]) +
              (((strip_in_group() / 8 + lane / 8 % 2) ^ lane % 8) << 4);
  }
  TIDE_INLINE void load(Fragments<CHUNK> &to) const {
    UNROLL for (int i = 0; i < CHUNK / 16; i++) load_matrices<true>(to.at[i], address + 16 * i * PANEL_ROW_BYTES);
  }
  TIDE_INLINE void store(const Fragments<CHUNK> &from) const {
    UNROLL for (int i = 0; i < CHUNK / 16; i++) {
      const uint32_t *x = from.at[i];
      store_matrices<true>(address + 16 * i * PANEL_ROW_BYTES, x[0], x[1], x[2], x[3]);
    }
    publish_shared();
  }
};

// Rounds value(block, e, factor, old) for each of a lane's sums, given its token's factor and what `to` held there.
template <class Value> TIDE_INLINE void combine(Fragments<CHUNK> &to, const float (&factors)[CHUNK], Value value) {
  UNROLL for (int block = 0; block < CHUNK / 8; block++) {
    float2 factor = of_columns(factors, block);
    UNROLL for (int r = 0; r < 2; r++) {
      uint32_t &pair = to.at[block / 2][block % 2 * 2 + r];
      float2 old = unpack<T>(pair);
      pair = pack<T>(value(block, 2 * r, factor.x, old.x), value(block, 2 * r + 1, factor.y, old.y));
      asm volatile("" : "+r"(pair)::"memory"); // as `pin` does
    }
  }
}

// A warpgroup's slice of the state, or of its gradient.
struct Carried {
  float sums[SIZE / 8][4];
  Fragments<SIZE> rounded;

  template <class Visit>
  TIDE_INLINE void each_in(const tide_heads &x, const hopper_scan_params &p, const Work &work, int slice, Visit visit) {
    int channel = slice * SLICE + strip_in_group() + lane_row();
    float *row = static_cast<float *>(x.data) + work.sequence * x.stride[0] + work.source.head * x.stride[1] +
                 lane_column() * x.stride[2] + channel * x.stride[3];
    UNROLL for (int i = 0; i < SIZE / 4; i++) {
      int block = i / 2, c = i % 2;
      UNROLL for (int r = 0; r < 2; r++) {
        if (8 * block < p.size && channel + 8 * r < p.value_size)
          visit(sums[block][2 * r + c], row[8 * r * x.stride[3]]);
      }
      row += (c ? 7 : 1) * x.stride[2];
      asm volatile("" : "+l"(row)); // or each address is worked out afresh
    }
  }

  TIDE_INLINE void fade(const hopper_system &system) {
    float factor = fast_exp2(system.level[CHUNK - 1]);
    if (uniform(factor != 1)) scale_rows(sums, {factor, factor}); // the branch keeps it here, beside the products
    pin(sums);
  }

  TIDE_INLINE void send(State &through, char *to) const {
    int strip = strip_in_group();
    await_stores();
    __syncwarp();
    through.put_strip<SIZE>(strip, [&](int i, int j) { return rounded.at[i][j]; });
    __syncwarp();
    int panel = lane_id();
    if (panel < SIZE / PANEL)
      send_bytes(to + (panel * SLICE + strip) * PANEL_ROW_BYTES, through.bytes[panel][strip], 16 * PANEL_ROW_BYTES);
  }
};

// Products are ordered so that one which the chain does not need runs during each of its roundings.
template <class Send>
TIDE_INLINE void step_forward(Shared &shared, unsigned step, int group, Carried &state, Send send_state) {
  Stage &stage = shared.stages[step % STAGES];
  const hopper_system &system = stage.system;
  Sums x, out;
  Fragments<CHUNK> errors, kept = {};
  Channels values(stage.values[group]);
  begin_products();
  multiply_fragments<true>(x, state.rounded, stage.k_and_q[0], false), commit_products();
  if (SCORED) multiply_fragments<true>(out, state.rounded, stage.k_and_q[SCORED], false), commit_products();
  values.load(errors);
  send_state();
  state.fade(system);
  await_products<SCORED>();
  pin(x);
  combine(errors, system.read, [&](int block, int e, float read, float v) { return fmaf(read, x[block][e], v); });
  begin_products();
  multiply_fragments<false>(x, errors, stage.inverse, false), commit_products();
  if (SCORED) {
    shared.score_ring.await_loaded(step);
    await_products<1>();
    pin(out);
    UNROLL for (int block = 0; block < CHUNK / 8; block++) {
      float2 recall = of_columns(shared.recall[step % SCORE_STAGES], block);
      UNROLL for (int e = 0; e < 4; e++) out[block][e] *= e % 2 ? recall.y : recall.x;
    }
    pin(out);
  }
  await_products<0>();
  pin(x);
  if (SCORED) {
    errors.take(x);
    begin_products();
    multiply_fragments<true>(out, errors, shared.scores[step % SCORE_STAGES], true), commit_products();
  }
  combine(kept, system.keep, [&](int block, int e, float keep, float) { return keep * x[block][e]; });
  begin_products();
  multiply_scores(state.sums, kept, stage.k_and_q[0], true);
  if (SCORED) {
    await_products<1>();
    pin(out);
    shared.score_ring.release(step);
  }
  errors.take(SCORED ? out : x);
  values.store(errors);
}

template <class Send>
TIDE_INLINE void step_back(Shared &shared, unsigned step, int group, Carried &state, Send send_state) {
  Stage &stage = shared.stages[step % STAGES];
  const hopper_system &system = stage.system;
  Sums x, within;
  Fragments<CHUNK> grad, errors = {};
  Channels values(stage.values[group]);
  begin_products();
  multiply_fragments<true>(x, state.rounded, stage.k_and_q[0], false), commit_products();
  shared.score_ring.await_loaded(step);
  begin_products();
  multiply_columns(within, stage.values[group], 0, shared.scores[0], 0);
  send_state();
  state.fade(system);
  values.load(grad);
  combine(grad, shared.recall[0], [](int, int, float recall, float old) { return recall * old; });
  await_products<0>();
  pin(x), pin(within);
  begin_products();
  multiply_scores(state.sums, grad, stage.k_and_q[SCORED], true);
  shared.score_ring.release(step);
  combine(errors, system.keep,
          [&](int block, int e, float keep, float) { return fmaf(keep, x[block][e], within[block][e]); });
  begin_products();
  multiply_fragments<true>(x, errors, stage.inverse, false), commit_products();
  await_products<0>();
  pin(x);
  combine(grad, system.read, [&](int block, int e, float read, float) { return read * x[block][e]; });
  begin_products();
  multiply_scores(state.sums, grad, stage.k_and_q[0], true);
  errors.take(x);
  values.store(errors);
}

TIDE_INLINE void carry(const hopper_scan_params &p, Shared &shared, const Work &work, int group) {
  Carried state = {};
  if (p.initial.data) state.each_in(p.initial, p, work, work.slice + group, [](float &sum, float x) { sum = x; });
  i64 kept_at = (work.record * p.slices + work.slice + group) * sizeof(State);
  for (unsigned step = 0, steps = uniform(work.steps); step < steps; step++) {
    auto send_state = [&] {
      if (!KEEPS_STATES) return;
      state.send(reinterpret_cast<State *>(shared.scores + SCORE_STAGES)[group], p.states + kept_at);
      kept_at += i64(p.heads) * p.slices * ONWARD * int(sizeof(State));
    };
    state.rounded.take(state.sums);
    shared.ring.await_loaded(step);
    if constexpr (REVERSE) step_back(shared, step, group, state, send_state);
    if constexpr (!REVERSE) step_forward(shared, step, group, state, send_state);
    await_products<0>();
    pin(state.sums);
    shared.ring.release(step);
  }
  if (p.final.data) state.each_in(p.final, p, work, work.slice + group, [](float sum, float &x) { x = sum; });
  await_stores();
}

KERNEL(delta_carry, hopper_scan_params, (GROUPS + 2) * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->ring.start(GROUPS * GROUP_WARPS, 2), shared->score_ring.start(GROUPS * GROUP_WARPS, GROUP_WARPS);
    publish_shared();
    shared->work = find_work(p);
  }
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group < GROUPS) {
    keep_registers<GROUPS == 1 ? 232 : 208, GROUPS + 2>();
    carry(p, *shared, shared->work, group);
  } else if (group == GROUPS) {
    keep_registers<GROUPS == 1 ? 160 : 72, GROUPS + 2>();
    if (SCORED) make_scores(p, *shared, shared->work);
  } else {
    keep_registers<GROUPS == 1 ? 64 : 24, GROUPS + 2>();
    if (threadIdx.x % WARPGROUP == 0) copy_keys(p, *shared, shared->work);
    if (threadIdx.x % WARPGROUP == WARP) copy_values(p, *shared, shared->work);
  }
}
