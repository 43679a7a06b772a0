// Attention forward for sm_90a: out = softmax(scores) v, and each row's statistics.
//
// Tile    A block stays resident, and takes GROUPS * 64 queries at a time: of one head, or the same 64 of as many HEADS
//         that share keys. It walks the keys KEYS at a time from the last, so that the step that must find the rows'
//         maxima is also the one on the diagonal.
// Warps   Each of GROUPS warpgroups computes 64 queries. One more gives up its registers, and its warps find the tiles,
//         load the queries, load the keys and values, and store the results.
// Steps   In its turn, a warpgroup multiplies for this step's scores and for the last step's output. It does its
//         softmax in the others' turns. Steps run on across tiles: a tile's output leaves while the next one's scores
//         are made.
// Edges   A warpgroup sits out the first steps if they show it nothing, and weighs only the front of a step whose back
//         does not.
// Splits  With SPLIT, a tile has one part of the keys and writes f32 results, which attention_combine merges.
// Invariants
//   - A buffer is read only after its `loaded` barrier, and refilled only after every warp has released it.
//   - Every warpgroup takes a turn for each step of the block, and one more at the end.
//   - Rows that are not used arrive as zeros. A tile with no keys to see takes one step with all of them hidden.
//
// The assembler runs every product by itself (and warns of it) if the sums of one are in flight where two branches that
// both started it meet, or if products of two widths write the same registers. The shapes of the loops avoid that.
#include "kernels/attention/hopper_forward_copies.cuh"
#include "kernels/attention/hopper_forward_softmax.cuh"

constexpr bool NARROWS = !PRESCALED && !VISIBLE; // otherwise a second copy of the softmax is too much code

// Scores stay as they are until the weights are known to be good, so new weights need the old ones' registers. With
// registers to spare, the front of the output is summed first, and the softmax of the front runs beside the back.
constexpr int EARLY_KEYS = INTERLEAVED ? FRONT : 0;

// Hides where a value comes from, so that the compiler neither keeps what follows from it nor joins branches on it.
TIDE_INLINE int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <int COLUMNS> TIDE_INLINE void pin(Fragments<COLUMNS> &x, int columns = COLUMNS) {
  UNROLL for (int i = 0; i < columns / 4; i++) asm volatile("" : "+r"(x.at[i / 4][i % 4])::"memory");
}

// For buffers that only the tensor cores read, so that the warp need not meet first.
TIDE_INLINE void release(Ring<STAGES> &ring, unsigned step) {
  if (threadIdx.x % WARP == 0) ring.released[step % STAGES].arrive();
}

struct Warpgroup {
  const attention_params &p;
  Shared &shared;
  int group, strip;
  ExpandedKey dropout_key;

  unsigned count = ~0U, step = 0, stored = 0; // of tiles, of steps, and of outputs
  int left, own, entry, narrow;               // as in Plan, but `left` and `entry` follow the steps
  attention_range inner;
  bool ready = false; // the next step's buffers have loaded
  // What `score` needs first stays in registers, as nothing else can run while a step waits for it.
  int first_row, shift;
  Hoisted hoisted = {};

  OptimisticSoftmax softmax;
  Fragments<D> queries;
  Fragments<KEYS> weights;
  float scores[KEYS / 8][4], out[DV / 8][4];

  TIDE_INLINE Warpgroup(const attention_params &p, Shared &shared, unsigned warp)
      : p(p), shared(shared), group(warp / 4), strip(warp % 4 * 16),
        dropout_key(DROPOUT ? *p.dropout.key : tide_key{}) {}

  TIDE_INLINE const QueryTile &tile(unsigned back = 0) const { return shared.tiles[(count - back) % TILE_SLOTS]; }
  TIDE_INLINE const Plan &plan(unsigned back = 0) const { return shared.plans[group][(count - back) % PLAN_SLOTS]; }
  TIDE_INLINE bool has_part(int steps_left) const { return steps_left > 0 && steps_left <= own; }
  template <int WIDTH> TIDE_INLINE auto &front() { return *reinterpret_cast<float(*)[WIDTH / 8][4]>(scores); }

  TIDE_INLINE void take_turn() {
    if (GROUPS > 1) await_turn(group);
  }
  TIDE_INLINE void pass_turn() {
    if (GROUPS > 1) pass_turn_to(group == GROUPS - 1 ? 0 : group + 1);
  }

  // Waits for the next tile's queries and first keys.
  TIDE_INLINE void begin_tile() {
    shared.q_ring[group].await_loaded(++count);
    const Plan &next = plan();
    left = uniform(next.steps), own = uniform(next.own), entry = uniform(next.entry);
    narrow = NARROWS ? uniform(next.narrow) : 0, inner = {uniform(next.inner.first), uniform(next.inner.end)};
    first_row = uniform(next.first) + strip;
    if (Q_REGISTERS) queries.load(shared.q[group][count % Q_STAGES], afresh(strip));
    if (SCORE && own > 0) {
      shift = uniform(tile().s.shift);
      Reader reader = {p.functions, {Hoisted::SAVING}};
      change_score(reader, 0, {tile().s.index, next.head});
      hoisted = reader.hoisted;
    }
    if (left > 0) shared.k_ring.await_loaded(step);
  }

  TIDE_INLINE void release_unneeded_queries() {
    if (Q_REGISTERS || own == 0) shared.q_ring[group].release(count);
  }

  TIDE_INLINE void start_scores() {
    uint32_t a = describe(shared.q[group][count % Q_STAGES]), b = describe(shared.k[step % STAGES]);
    UNROLL for (int depth = 0; depth < D; depth += 16) {
      const uint32_t *x = queries.at[depth / 16];
      uint32_t keys = moved_to<KEYS>(b, 0, depth);
      if constexpr (Q_REGISTERS)
        wgmma<KEYS, Operands::REGISTERS_BY_ROWS>(scores, keys, depth > 0, x[0], x[1], x[2], x[3]);
      else
        wgmma<KEYS, Operands::ROWS_BY_ROWS>(scores, keys, depth > 0, moved_to<GROUP_ROWS>(a, 0, depth));
    }
    commit_products();
  }

  // Adds the values of the last step's keys FIRST up to END.
  template <int FIRST, int END> TIDE_INLINE void start_output() {
    uint32_t b = describe(shared.v[(step - 1) % STAGES]);
    UNROLL for (int key = FIRST; key < END; key += 16) {
      const uint32_t *x = weights.at[key / 16];
      bool adds = key > 0 || left + 1 < own;
      wgmma<DV, Operands::REGISTERS_BY_COLUMNS>(out, moved_to<KEYS>(b, key, 0), adds, x[0], x[1], x[2], x[3]);
    }
  }

  TIDE_INLINE void finish_output() { await_products<0>(), pin(out), release(shared.v_ring, step - 1); }

  // The turn of a step within a tile, whose last step left WIDTH weights. It ends when the scores are there.
  template <int WIDTH> TIDE_INLINE void multiply() {
    begin_products();
    start_output<0, EARLY_KEYS>(), start_scores(), start_output<EARLY_KEYS, WIDTH>();
    if (EARLY_KEYS < WIDTH) commit_products();
    pass_turn();
    await_products<(EARLY_KEYS < WIDTH)>();
    pin(scores);
    if (EARLY_KEYS == WIDTH) pin(out);
  }

  // Makes the first WIDTH products into scores, and gives the key of the first.
  template <int WIDTH> TIDE_INLINE int take_scores() {
    pin(front<WIDTH>());
    release(shared.k_ring, step);
    if (!Q_REGISTERS && left == 1) shared.q_ring[group].release(count);
    auto [key, hides] = VISIBLE ? step_of(entry) : Step{entry, entry < inner.first || entry + WIDTH > inner.end};
    entry = VISIBLE ? tile().entry(p, max(left - 2, 0)) : entry - KEYS;
    Rows rows = strip_rows(first_row, plan().head);
    attention_sequence shifted = tile().s;
    shifted.shift = shift, hoisted.mode = Hoisted::REUSING;
    const attention_sequence &s = SCORE ? shifted : tile().s;
    float slopes[WIDTH / 8][4];
    if (change_scores<false>(front<WIDTH>(), slopes, p, s, rows, key, hoisted))
      report_bad_indices<WIDTH / 8>(p, s, rows, key);
    if (hides) hide_unreached<false, VISIBLE_AT_ONCE>(front<WIDTH>(), p, s, rows, key);
    return key;
  }

  template <int FIRST, int END> TIDE_INLINE void weigh(int key, float (&added)[2]) {
    UNROLL for (int at = FIRST; at < END; at += 16) {
      float square[8];
      softmax.weigh(square, scores + at / 8, score_to_log2(p), added);
      if (DROPOUT)
        each_dropout_choice<false>(p, dropout_key, tile().s, strip_rows(first_row, plan().head), key + at,
                                   [&](int i, bool kept) { square[i] = kept ? square[i] : 0; });
      UNROLL for (int i = 0; i < 4; i++) weights.at[at / 16][i] = pack<T>(square[2 * i], square[2 * i + 1]);
    }
  }

  // A barrier is slow to answer, so this asks while there are still weights to make.
  TIDE_INLINE void ask_for_next_step() { ready = shared.v_ring.has_loaded(step) & shared.k_ring.has_loaded(step + 1); }

  template <int WIDTH> TIDE_INLINE void first_softmax() {
    int key = take_scores<WIDTH>();
    float rescale[2], added[2] = {-0.0F, -0.0F};
    static_cast<Softmax &>(softmax) = {};
    softmax.move(front<WIDTH>(), score_to_log2(p), rescale);
    ask_for_next_step();
    weigh<0, WIDTH>(key, added);
    softmax.sum[0] = added[0], softmax.sum[1] = added[1];
    UNROLL for (int i = WIDTH / 4; i < KEYS / 4; i++) weights.at[i / 4][i % 4] = 0;
    pin(weights);
  }

  TIDE_INLINE void later_softmax() {
    int key = take_scores<KEYS>();
    float added[2] = {-0.0F, -0.0F};
    bool moves = softmax.wary;
    if (!INTERLEAVED) finish_output();
    if (!moves) {
      weigh<0, FRONT>(key, added);
      if (INTERLEAVED) pin(weights, FRONT), keep_order(), finish_output();
      ask_for_next_step();
      weigh<FRONT, KEYS>(key, added);
      pin(weights);
      moves = softmax.overshot(added);
    } else if (INTERLEAVED) {
      finish_output();
    }
    if (moves) {
      float rescale[2];
      softmax.move(scores, score_to_log2(p), rescale);
      scale_rows(out, rescale);
      added[0] = added[1] = -0.0F, ready = false;
      weigh<0, KEYS>(key, added);
    }
    softmax.sum[0] += added[0], softmax.sum[1] += added[1];
    pin(weights), pin(out);
  }

  // Of the tile before this one.
  TIDE_INLINE void store_output() {
    const QueryTile &done = tile(1);
    int top = afresh(strip), part = SPLIT ? done.part : 0;
    Rows rows = strip_rows(plan(1).first + top, plan(1).head);
    float factor[2];
    softmax.total(p, done.s, rows, part, factor);
    Barrier &filled = shared.out_ring[group].await_free(stored++);
    UNROLL for (int r = 0; r < 2 && lane_column() == 0; r++)
        shared.statistics[group][top + lane_row() + 8 * r] = {softmax.row_max[r], softmax.sum[r]};
#if STAGED
    uint32_t kept[] = {factor[0] == 0 ? 0 : ~0U, factor[1] == 0 ? 0 : ~0U}; // zeros, even from NaN
    shared.out[group].write_strip<DV>(top, [&](int i, int j) {
      const float *pair = out[2 * i + j / 2] + j % 2 * 2;
      return pack<T>(pair[0] * factor[j % 2], pair[1] * factor[j % 2]) & kept[j % 2];
    });
#else
    UNROLL for (int r = 0; r < 2; r++) {
      auto *row = row_at<Choose<SPLIT, f32, T>>(p.out, done.s, done.s.q.start + rows.position[r], rows.head[r]) +
                  part * statistics_per_part(p) * p.value_size;
      store_row(rows.position[r] < done.s.q.owned ? row : nullptr, p.value_size, out, r, factor[r]);
    }
#endif
    filled.arrive_as_warp();
  }

  // The rest of the turn between two tiles.
  template <bool GOES_ON> TIDE_INLINE void change_tiles() {
    if (GOES_ON) begin_products(), start_scores();
    pass_turn();
    release_unneeded_queries();
    await_products<GOES_ON>(), pin(out), release(shared.v_ring, step - 1);
    store_output();
    await_products<0>();
    if (GOES_ON) pin(scores);
  }

  // Starts with the turn, and goes on through tiles until a step in which these rows have no part, whose turn it takes.
  TIDE_INLINE void work() {
    begin_products(), start_scores(), pass_turn(), await_products<0>(), pin(scores);
    do {
      narrow ? first_softmax<FRONT>() : first_softmax<KEYS>();
      for (; step++, --left > 0; narrow = 0) {
        if (!ready) shared.k_ring.await_loaded(step), shared.v_ring.await_loaded(step - 1);
        take_turn();
        narrow ? multiply<FRONT>() : multiply<KEYS>();
        later_softmax();
      }
      if (!ready) shared.v_ring.await_loaded(step - 1);
      take_turn();
      begin_products(), start_output<0, KEYS>(), commit_products();
      begin_tile();
      has_part(left) ? change_tiles<true>() : change_tiles<false>();
    } while (has_part(afresh(left)));
  }

  TIDE_INLINE void run() {
    if (group == GROUPS - 1) pass_turn();
    for (left = 0;; step++, left--) {
      left == 0 ? begin_tile(), release_unneeded_queries() : shared.k_ring.await_loaded(step);
      take_turn();
      has_part(left) ? work() : pass_turn();
      if (left == 0) break;
      release(shared.k_ring, step);
      shared.v_ring.await_loaded(step), release(shared.v_ring, step);
    }
  }
};

KERNEL(attention_forward, forward_params, (GROUPS + 1) * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  unsigned warp = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP;
  unsigned round = 0;
  if (warp < 4 && lane == 0) shared->start_barriers(warp);
  if (warp == 4 * GROUPS && lane == 0) find_next_tile(p, round, shared->tiles[0]);
  if (warp == 4 * GROUPS + 1 && lane == 0) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v), prefetch_map(p.out);
  __syncthreads();
  if (warp < 4 * GROUPS) {
    if (GROUPS > 1) keep_registers<GROUPS == 2 ? 232 : 160, GROUPS + 1>();
    Warpgroup(p.attention, *shared, warp).run();
  } else {
    if (GROUPS > 1) keep_registers<GROUPS == 2 ? 40 : 32, GROUPS + 1>();
    if (warp % 4 == 0 && lane == 0) find_tiles(p, *shared, round);
    if (warp % 4 == 1 && lane == 0) load_queries(p, *shared);
    if (warp % 4 == 2 && lane == 0) load_keys_and_values(p, *shared);
    if (warp % 4 == 3) store_results(p, *shared);
  }
}
