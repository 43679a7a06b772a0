// The scan of scan.cu for Hopper, through wgmma. The copy engine fills a ring of k and v, and another of q.
//
// Tasks   Blocks stay resident and draw tasks in order. A task is SLICE columns of v, for one part of one head.
// Warps   WARPS of them hold the state and make the output, as in chunk.cuh. The output takes v's place in its stage.
//         One warpgroup makes scores ahead of them. Of the last one, two warps load, one sums decays and one stores.
// Parts   With SPLIT, a task first finds what its part adds to the state, and publishes that. It then looks back over
//         the earlier parts for the state that it starts from. Every `relay`th part publishes the whole state instead,
//         and the look stops there. A part that fits the ring stays in it meanwhile, and so is read only once.
// Invariants
//   - A task waits only for earlier ones, which running blocks have drawn, so there is no deadlock.
//   - How far it looks back does not depend on timing, so results repeat bit for bit.
//   - Rows past the sequence lie outside the maps: they arrive as zeros, and are not stored.
#include "kernels/common/wgmma.cuh"
#include "kernels/linear_attention/decay_grad.cuh"

constexpr int GROUPS = SLICE / PANEL, TASKS = 4;
constexpr int CALLED_AHEAD = 2; // chunks of q in the cache beyond its ring; more were slower
static_assert(CHUNK == GROUP_ROWS);

struct Task {
  linear_sequence s;
  i64 slot; // of its published state
  int sequence, head, left, part, start;
  int chunks;  // -1 when the work has run out
  int rereads; // chunks that pass through the ring beforehand, if the part does not fit
  bool last;

  TIDE_INLINE int row(int step) const {
    if (step < 0) step += chunks;
    return start + (REVERSE ? chunks - 1 - step : step) * CHUNK;
  }
};

struct Stage {
  Panels<CHUNK, D> k;
  Panels<CHUNK, SLICE> v;
};

struct Shared {
  Stage stages[STAGES];
  Panels<CHUNK, D> queries[QUERY_STAGES];
#if FOR_DECAY
  Panels<CHUNK, SLICE> partners[QUERY_STAGES];
#endif
  Panels<CHUNK, CHUNK> scores[2];
  Decays decays[WEIGHTED ? STAGES : 1];
  Shares shares[FOR_DECAY ? STAGES : 1];
  Task tasks[TASKS];
  Ring<STAGES> chunk_ring;
  Ring<QUERY_STAGES> query_ring;
  Ring<2> score_ring;
  Ring<TASKS> task_ring;
  Barrier computed[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE Source place_of(const linear_scan_params &p, const Task &task, int row, int head) {
  return source_in(p.sequences.rows, task.s.start, task.s.length, row, head, task.s.batch);
}

// Every block's last draw finds nothing, so the count wraps to 0 for the next launch.
__device__ unsigned tasks_drawn;

template <class Visit> TIDE_INLINE void draw_tasks(const linear_hopper_params &h, Visit visit) {
  const linear_scan_params &p = h.scan;
  unsigned lanes = p.heads * p.slices, count = p.sequences.count, most_parts = 1;
  auto parts_of = [&](const linear_sequence &s) { return SPLIT ? max(s.length - 1, 0) / h.span + 1 : 1; };
  for (unsigned i = 0; i < count && SPLIT; i++)
    most_parts = max(most_parts, unsigned(parts_of(linear_sequence_at(&p.sequences, i))));
  unsigned total = most_parts * count * lanes, given = SPLIT ? 0 : gridDim.x;
  auto draw = [&] { return given + atomicInc(&tasks_drawn, total + gridDim.x - given - 1); };
  for (unsigned index = SPLIT ? draw() : blockIdx.x; index < total; index = draw()) {
    Task task;
    task.part = index / lanes / count, task.sequence = index / lanes % count;
    task.head = index % lanes / p.slices, task.left = index % p.slices * SLICE;
    task.s = linear_sequence_at(&p.sequences, task.sequence);
    int parts = parts_of(task.s);
    if (task.part >= parts) continue;
    task.slot =
        (tide_first_tile(&p.sequences, task.sequence, task.s.start, h.span) + task.part) * lanes + index % lanes;
    task.last = task.part == parts - 1, task.start = (REVERSE ? parts - 1 - task.part : task.part) * h.span;
    task.chunks = (min(h.span, task.s.length - task.start) + CHUNK - 1) / CHUNK;
    task.rereads = !task.last && task.chunks > STAGES ? task.chunks : 0;
    visit(task);
  }
}

TIDE_INLINE void load_chunks(Shared &shared, const linear_hopper_params &h) {
  const linear_scan_params &p = h.scan;
  unsigned number = 0, use = 0;
  auto announce = [&](const Task &task) {
    Barrier &announced = shared.task_ring.await_free(number);
    shared.tasks[number++ % TASKS] = task;
    announced.arrive();
  };
  draw_tasks(h, [&](const Task &task) {
    announce(task);
    int key_head = task.head / p.k.group, value_head = task.head / p.v.group;
    for (int step = -task.rereads; step < task.chunks; step++, use++) {
      Stage &stage = shared.stages[use % STAGES];
      Barrier &loaded = shared.chunk_ring.await_free(use);
      loaded.arrive_expecting(sizeof stage);
      int row = task.row(step);
      stage.k.fetch(h.k, place_of(p, task, row, key_head), loaded);
      UNROLL for (int panel = 0; panel < GROUPS; panel++)
          fetch_box(stage.v.bytes[panel], h.v, place_of(p, task, row, value_head), task.left + panel * PANEL, loaded);
    }
    // Blocks must draw in the order that they finish, or an early part would wait behind a late one.
    if (SPLIT && task.chunks > 0 && task.chunks <= STAGES) shared.chunk_ring.await_free(use - task.chunks + STAGES);
  });
  Task none = {};
  none.chunks = -1;
  announce(none);
}

template <class Visit> TIDE_INLINE void each_task(Shared &shared, Visit visit) {
  for (unsigned number = 0;; number++) {
    shared.task_ring.await_loaded(number);
    const Task &task = shared.tasks[number % TASKS];
    int chunks = uniform(task.chunks), rereads = SPLIT ? uniform(task.rereads) : 0;
    if (chunks < 0) return;
    visit(task, rereads, chunks);
    shared.task_ring.release(number);
  }
}

TIDE_INLINE void load_queries(Shared &shared, const linear_hopper_params &h) {
  const linear_scan_params &p = h.scan;
  unsigned made = 0;
  each_task(shared, [&](const Task &task, int, int chunks) {
    int query_head = task.head / p.q.group, partner_head = task.head / p.partner.group;
    for (int step = 0; step < chunks && threadIdx.x % WARP == 0; step++, made++) {
      Barrier &loaded = shared.query_ring.await_free(made);
      loaded.arrive_expecting(sizeof shared.queries[0] + FOR_DECAY * sizeof shared.stages[0].v);
      shared.queries[made % QUERY_STAGES].fetch(h.q, place_of(p, task, task.row(step), query_head), loaded);
#if FOR_DECAY
      shared.partners[made % QUERY_STAGES].fetch(h.partner, place_of(p, task, task.row(step), partner_head), loaded);
#endif
      // A short ring cannot hide the wait for memory, so once it is full the next chunks are called into the cache.
      int end = QUERY_STAGES < STAGES && step >= QUERY_STAGES - 1 ? min(step + 1 + CALLED_AHEAD, chunks) : 0;
      for (int ahead = step + (step < QUERY_STAGES ? 1 : CALLED_AHEAD); ahead < end; ahead++) {
        prefetch_box(h.q, place_of(p, task, task.row(ahead), query_head), 0);
        if (FOR_DECAY) prefetch_box(h.partner, place_of(p, task, task.row(ahead), partner_head), 0);
      }
    }
  });
}

TIDE_INLINE void sum_all_decays(Shared &shared, const linear_scan_params &p) {
  constexpr int AHEAD = 4; // chunks whose loads overlap
  unsigned use = 0;
  each_task(shared, [&](const Task &task, int rereads, int chunks) {
    Task own = task; // in registers, so that what the addresses share is worked out once
    float2 next[AHEAD] = {};
    for (int first = -rereads - AHEAD; first < chunks; first += AHEAD) {
      float2 decays[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++) {
        int step = first + AHEAD + i;
        decays[i] = next[i];
        if (p.decay.data && step < chunks) next[i] = load_tokens(p.decay, own.s, own.head, own.row(step));
      }
      if (first < -rereads) continue;
      UNROLL for (int i = 0; i < AHEAD; i++) {
        if (first + i >= chunks) break;
        Barrier &loaded = shared.chunk_ring.await_free(use);
        sum_decays<REVERSE>(shared.decays[use++ % STAGES], decays[i], p.read_scale, p.write_scale);
        loaded.arrive_as_warp();
      }
    }
  });
}

TIDE_INLINE void store_chunks(Shared &shared, const linear_hopper_params &h) {
  const linear_scan_params &p = h.scan;
  bool leads = threadIdx.x % WARP == 0;
  unsigned use = 0;
  float later = 0;
  each_task(shared, [&](const Task &task, int rereads, int chunks) {
    float2 terms = FOR_DECAY && chunks > 0 ? earlier_terms(p, task.s, task.head, task.row(0)) : float2{};
    for (int step = -rereads; step < chunks; step++, use++) {
      int row = task.row(step);
      shared.computed[use % STAGES].await(use / STAGES % 2);
      if (leads && step >= 0) shared.stages[use % STAGES].v.send(h.out, place_of(p, task, row, task.head), task.left);
      if (FOR_DECAY && step >= 0) {
        join_terms(shared.shares[use % STAGES], terms, later, p, task.s, task.head, row);
        if (step + 1 < chunks) terms = earlier_terms(p, task.s, task.head, task.row(step + 1));
      }
      if (leads) await_stores();
      shared.chunk_ring.release(use);
    }
  });
  if (leads) await_stores<true>();
}

TIDE_INLINE void make_all_scores(Shared &shared, float scale) {
  unsigned use = 0, made = 0;
  int strip = strip_in_group();
  each_task(shared, [&](const Task &, int rereads, int chunks) {
    for (int step = -rereads; step < chunks; step++, use++) {
      shared.chunk_ring.await_loaded(use);
      if (step >= 0) {
        const Stage &stage = shared.stages[use % STAGES];
        float sums[CHUNK / 8][4];
        shared.query_ring.await_loaded(made);
        begin_products(), multiply_rows(sums, shared.queries[made % QUERY_STAGES], 0, stage.k);
        await_products<0>(), pin(sums);
        UNROLL for (int i = 0; i < CHUNK / 2; i++) {
          int row = strip + lane_row() + i / 2 % 2 * 8, column = i / 4 * 8 + lane_column() + i % 2;
          int from = REVERSE ? row : column, to = REVERSE ? column : row;
          float weight = WEIGHTED ? scale * decay_between(shared.decays[use % STAGES], from, to) : scale;
          sums[i / 4][i % 4] = from <= to ? sums[i / 4][i % 4] * weight : 0;
        }
        Fragments<CHUNK> scores;
        scores.take(sums);
        Barrier &scored = shared.score_ring.await_free(made);
        shared.scores[made++ % 2].put_strip<CHUNK>(strip, [&](int i, int j) { return scores.at[i][j]; });
        scored.arrive_as_warp();
      }
      shared.computed[use % STAGES].arrive_as_warp();
    }
  });
}

// A lane's row of the square of its warp's columns that starts at `token`.
TIDE_INLINE uint32_t square_row(const Panels<CHUNK, SLICE> &tile, int token) {
  int lane = threadIdx.x % WARP, piece = (strip_in_group() / 8 + lane / 8 % 2) ^ lane % 8;
  return shared_address(&tile.bytes[threadIdx.x / WARPGROUP][token + lane / 16 * 8 + lane % 8][16 * piece]);
}

TIDE_INLINE void load_operand(Operand &to, const Panels<CHUNK, SLICE> &tile) {
  UNROLL for (int i = 0; i < CHUNK / 16; i++) load_matrices<true>(to[i], square_row(tile, 16 * i));
}

// Starts sums += a b^T, or without `adds` sums = a b^T.
template <int INNER>
TIDE_INLINE void multiply_by_rows(Output &sums, const Fragments<INNER> &a, const Panels<CHUNK, INNER> &b, bool adds) {
  begin_products();
  UNROLL for (int step = 0; step < INNER / 16; step++) {
    const uint32_t *x = a.at[step];
    wgmma<CHUNK, Operands::REGISTERS_BY_ROWS>(sums, moved_to<CHUNK>(describe(b), 0, 16 * step), adds || step > 0, x[0],
                                              x[1], x[2], x[3]);
  }
  commit_products();
}

TIDE_INLINE void decay_state(State &state, const Decays &decays) {
  if (WEIGHTED) scale_rows(state, {decays.kept, decays.kept});
}

TIDE_INLINE void start_adding(State &state, Fragments<CHUNK> values, const Stage &stage, const Decays &decays) {
  UNROLL for (int i = 0; i < CHUNK / 4 && WEIGHTED; i++) {
    uint32_t &bits = values.at[i / 4][i % 4];
    float2 pair = unpack<T>(bits),
           weights = *reinterpret_cast<const float2 *>(decays.writing + i / 2 * 8 + lane_column());
    bits = pack<T>(pair.x * weights.x, pair.y * weights.y);
    asm volatile("" : "+r"(bits)::"memory"); // as `pin` does
  }
  pin(state), begin_products(), multiply_scores(state, values, stage.k, true);
}

// Each warp has its own flag, which is the negated factor that its part applies to the state, and so never all zeros.
TIDE_INLINE void publish_state(const State &state, float kept, const linear_hopper_params &h, i64 slot) {
  UNROLL for (int i = 0; i < D / 8; i++) store<f32>(h.scan.part_states, register_offset<4>(slot, 4 * i), state[i]);
  __syncwarp();
  if (threadIdx.x % WARP == 0)
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(h.flags + slot * WARPS + threadIdx.x / WARP),
                 "r"(__float_as_uint(kept) | 1U << 31)
                 : "memory");
}

// Adds up the published states from the task's predecessor back to the last relay.
TIDE_INLINE void look_back(State &state, const linear_hopper_params &h, const Task &task, bool relays) {
  constexpr int BATCH = D == 64 && GROUPS == 1 ? 4 : 1; // states whose loads overlap
  int lane = threadIdx.x % WARP, lanes = h.scan.heads * h.scan.slices;
  int since_relay = task.part % h.relay, count = since_relay + (task.part >= h.relay);
  const uint32_t *watched = h.flags + (task.slot - i64(lane + 1) * lanes) * WARPS + threadIdx.x / WARP;
  uint32_t flag = lane >= count;
  float factor = 1;
  for (int first = 0, end; first < count; first = end) {
    // Relays wait on one another, so each does all that it can before it waits for the one before.
    end = min(first + BATCH, relays && first < since_relay ? since_relay : count);
    while (__any_sync(ALL_LANES, !flag && lane < end)) {
      if (!flag) asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(flag) : "l"(watched) : "memory");
    }
    __syncwarp();
    State added[BATCH] = {};
    UNROLL for (int j = 0; j < BATCH; j++) {
      i64 slot = task.slot - i64(first + j + 1) * lanes;
      UNROLL for (int i = 0; i < D / 8; i++) {
        if (j == 0 || first + j < end) load<f32>(added[j][i], h.scan.part_states, register_offset<4>(slot, 4 * i));
      }
    }
    UNROLL for (int j = 0; j < BATCH; j++) {
      UNROLL for (int i = 0; i < D / 2; i++) state[i / 4][i % 4] += factor * added[j][i / 4][i % 4];
      float kept = -__uint_as_float(__shfl_sync(ALL_LANES, flag, first + j));
      if (first + j < end) factor *= kept;
    }
  }
}

// Adds a part's chunks to the state, with no output. Gives the factor that they apply.
TIDE_INLINE float survey_part(State &state, Shared &shared, unsigned first, int chunks, bool releases) {
  float kept = 1;
  for (unsigned use = first; use != first + chunks; use++) {
    const Stage &stage = shared.stages[use % STAGES];
    const Decays &decays = shared.decays[WEIGHTED ? use % STAGES : 0];
    Fragments<CHUNK> values;
    shared.chunk_ring.await_loaded(use);
    load_operand(values.at, stage.v), decay_state(state, decays), start_adding(state, values, stage, decays);
    if (WEIGHTED) kept *= decays.kept;
    await_products<0>(), pin(state);
    if (releases) shared.computed[use % STAGES].arrive_as_warp();
  }
  return kept;
}

// `use` counts the chunks that have passed through the ring of k and v, and `made` those with an output.
TIDE_INLINE void scan_chunk(State &state, Shared &shared, const linear_scan_params &p, const Task &task, int step,
                            unsigned use, unsigned made) {
  const Stage &stage = shared.stages[use % STAGES];
  const Decays &decays = shared.decays[WEIGHTED ? use % STAGES : 0];
  [[maybe_unused]] float edge = FOR_DECAY && REVERSE ? meet_checkpoint(state, p, task.s, task.head, task.row(step)) : 0;
  Fragments<D> rounded;
  Fragments<CHUNK> values, result;
  Output out;
  rounded.take(state);
  shared.score_ring.await_loaded(made); // so the chunk has landed too
  multiply_by_rows(out, rounded, shared.queries[made % QUERY_STAGES], false);
  load_operand(values.at, stage.v), decay_state(state, decays);
  await_products<0>(), pin(out);
  UNROLL for (int i = 0; i < CHUNK / 2; i++) out[i / 4][i % 4] *=
      WEIGHTED ? decays.reading[i / 4 * 8 + lane_column() + i % 2] : p.read_scale;
  pin(out);
  multiply_by_rows(out, values, shared.scores[made % 2], true);
  start_adding(state, values, stage, decays);
  await_products<1>(), pin(out);
  shared.score_ring.release(made);
#if FOR_DECAY
  Operand partner;
  load_operand(partner, shared.partners[made % QUERY_STAGES]);
  share_terms(shared.shares[use % STAGES][threadIdx.x / WARP], out, partner, edge);
#endif
  shared.query_ring.release(made);
  result.take(out);
  UNROLL for (int i = 0; i < CHUNK / 16; i++) {
    const uint32_t *x = result.at[i];
    store_matrices<true>(square_row(stage.v, 16 * i), x[0], x[1], x[2], x[3]);
  }
  publish_shared();
  await_products<0>(), pin(state);
  shared.computed[use % STAGES].arrive_as_warp();
  if (FOR_DECAY && !REVERSE) meet_checkpoint(state, p, task.s, task.head, task.row(step));
}

TIDE_INLINE void scan_tasks(Shared &shared, const linear_hopper_params &h) {
  const linear_scan_params &p = h.scan;
  int strip = 16 * uniform(threadIdx.x / WARP);
  unsigned use = 0, made = 0;
  each_task(shared, [&](const Task &task, int rereads, int chunks) {
    auto start_state = [&](State &state) {
      if (task.part == 0) move_state<false>(state, p, p.initial, task.sequence, task.head, task.left + strip);
    };
    State state = {};
    if (SPLIT) {
      State own = {};
      bool last = uniform(task.last), relays = !last && (task.part + 1) % h.relay == 0;
      if (!last) start_state(own);
      float kept = survey_part(own, shared, use, last ? 0 : chunks, rereads > 0);
      use += rereads;
      if (!last && !relays) publish_state(own, kept, h, task.slot);
      look_back(state, h, task, relays);
      if (relays) {
        UNROLL for (int i = 0; i < D / 2; i++) own[i / 4][i % 4] += kept * state[i / 4][i % 4];
        publish_state(own, 0, h, task.slot);
      }
    }
    start_state(state);
    for (int step = 0; step < chunks; step++) scan_chunk(state, shared, p, task, step, use++, made++);
    if (task.last) move_state<true>(state, p, p.final, task.sequence, task.head, task.left + strip);
  });
}

KERNEL(linear_scan, linear_hopper_params, (GROUPS + 2) * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    constexpr int COMPUTING = WARPS + WARPGROUP / WARP;
    shared->chunk_ring.start(1, 1 + WEIGHTED), shared->score_ring.start(WARPS, WARPGROUP / WARP);
    shared->query_ring.start(WARPS), shared->task_ring.start(COMPUTING + 2 + WEIGHTED);
    for (int i = 0; i < STAGES; i++) shared->computed[i].start(COMPUTING);
    publish_shared();
  }
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP), warp = uniform(threadIdx.x % WARPGROUP / WARP);
  if (group < GROUPS) {
    keep_registers<GROUPS == 1 ? 256 : 192, GROUPS + 2>();
    scan_tasks(*shared, p);
  } else if (group == GROUPS) {
    keep_registers<GROUPS == 1 ? 128 : 72, GROUPS + 2>();
    make_all_scores(*shared, p.scan.read_scale * p.scan.write_scale);
  } else {
    keep_registers<GROUPS == 1 ? 96 : 56, GROUPS + 2>();
    if (threadIdx.x % WARPGROUP == 0) load_chunks(*shared, p);
    if (warp == 1) store_chunks(*shared, p);
    if (warp == 3) load_queries(*shared, p);
    if (warp == 2 && WEIGHTED) sum_all_decays(*shared, p.scan);
  }
}
