// Attention forward for sm_90a: out = softmax(scores) v, and each row's statistics.
//
// Tile    A block takes GROUPS * 64 queries of one head at a time, and walks their keys KEYS at a time.
// Warps   The last warpgroup gives up its registers, and one of its threads draws tiles and issues every copy. Each of
//         the others computes 64 queries.
// Steps   A step starts the product for its own scores and that of the previous step's weights with the values, and
//         does its softmax while the second runs. Steps run on across tiles, so a tile's output is stored during the
//         first step of the next.
// Invariants
//   - A buffer is read only after its `loaded` barrier, and refilled only after every warp has released it.
//   - Rows that are not used arrive as zeros. A tile with no keys to see takes one step with all of them hidden.
#include "kernels/attention/hopper.cuh"

constexpr bool TURNS = GROUPS > 2; // two warpgroups fall into step by themselves
constexpr int ROWS = GROUPS * GROUP_ROWS, WORK_SLOTS = 4;
constexpr bool STAGED = Q_STAGES > 1 && DV <= D; // the output leaves through its queries' buffer

struct Shared {
  Panels<ROWS, D> q[Q_STAGES];
  Panels<KEYS, D> k[STAGES];
  Panels<KEYS, DV> v[STAGES];
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> k_ring, v_ring;
  Source next_values; // they are needed a step after their keys
  Work drawn;
  Work work[WORK_SLOTS]; // arrives with the queries, and outlives them by a tile
  int entries[STAGES];   // of the step list; each arrives with its keys
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WORK_SLOTS >= Q_STAGES + 2);

TIDE_INLINE void load(const hopper_params &h, Shared &shared) {
  const attention_params &p = h.attention;
  unsigned tile = 0, step = 0;
  Source &values = shared.next_values;
  auto fetch_values = [&] {
    if (step == 0) return;
    Barrier &loaded = shared.v_ring.await_free(step - 1);
    loaded.arrive_expecting(sizeof shared.v[0]);
    shared.v[(step - 1) % STAGES].fetch(h.v, values, loaded);
  };
  each_work<false, ROWS, KEYS>(h, shared.drawn, [&](const Work &work) {
    Barrier &queries_loaded = shared.q_ring.await_free(tile);
    shared.work[tile % WORK_SLOTS] = work;
    queries_loaded.arrive_expecting(sizeof shared.q[0]);
    shared.q[tile++ % Q_STAGES].fetch(h.q, source_of(p, work.s, false, work.first, work.head), queries_loaded);
    Source keys = source_of(p, work.s, true, VISIBLE ? 0 : work.start, work.head / (p.heads / p.kv_heads));
#pragma unroll 1
    for (int left = work.steps; left > 0; left--, step++, keys.row += KEYS) {
      int entry = VISIBLE ? step_list_entry(p, work.start, work.steps - left, KEYS) : 0;
      if (VISIBLE) keys.row = source_of(p, work.s, true, step_of(entry).first, 0).row;
      Barrier &loaded = shared.k_ring.await_free(step);
      if (VISIBLE) shared.entries[step % STAGES] = entry;
      loaded.arrive_expecting(sizeof shared.k[0]);
      shared.k[step % STAGES].fetch(h.k, keys, loaded);
      fetch_values();
      values = keys;
    }
  });
  fetch_values();
  Barrier &told = shared.q_ring.await_free(tile);
  shared.work[tile % WORK_SLOTS].steps = 0;
  told.arrive();
}

TIDE_INLINE void compute(const hopper_params &h, Shared &shared, int group) {
  const attention_params &p = h.attention;
  int strip = group * GROUP_ROWS + strip_in_group(), key = 0, left = 0;
  unsigned tile = ~0U, step = 0;
  attention_range inner;
  tide_key dropout_key = DROPOUT ? *p.dropout.key : tide_key{};
  float scores[KEYS / 8][4], out[DV / 8][4] = {}, rescale[2];
  Fragments<KEYS> weights;
  Softmax softmax, finished;

  bool sending = false;
  // What `score` needs first stays in registers, as nothing else can run while a step waits for it.
  int first_row = 0, shift = 0;
  Hoisted hoisted = {};

  auto finish_sending = [&] {
    if (!sending) return;
    await_stores();
    shared.q_ring.release(tile - 1);
    sending = false;
  };
  auto next_tile = [&] {
    finish_sending();
    shared.q_ring.await_loaded(++tile);
    const Work &work = shared.work[tile % WORK_SLOTS];
    key = uniform(work.start), left = uniform(work.steps), finished = softmax, softmax = {};
    if (SCORE && left > 0) {
      first_row = uniform(work.first + strip), shift = uniform(work.s.shift);
      Reader reader = {p.functions, {Hoisted::SAVING}};
      change_score(reader, 0, {work.s.index, work.head});
      hoisted = reader.hoisted;
    }
    if (VISIBLE) return left > 0;
    inner = common_reach(p, work.s, false, work.first + strip, work.first + strip + 15);
    inner = {uniform(inner.first), uniform(inner.end)};
    return left > 0;
  };
  auto start_scores = [&] {
    shared.k_ring.await_loaded(step);
    if (VISIBLE) key = uniform(shared.entries[step % STAGES]);
    if (TURNS) await_turn(group);
    begin_products();
    multiply_rows(scores, shared.q[tile % Q_STAGES], group * GROUP_ROWS, shared.k[step % STAGES]);
  };
  auto start_output = [&](bool adds) {
    shared.v_ring.await_loaded(step - 1);
    begin_products();
    multiply_scores(out, weights, shared.v[(step - 1) % STAGES], adds);
  };
  auto softmax_of_scores = [&] {
    pin(scores);
    shared.k_ring.release(step); // before the softmax, so that the next keys load during it
    if (--left == 0 && !STAGED) shared.q_ring.release(tile);
    finish_sending();
    const Work &work = shared.work[tile % WORK_SLOTS];
    auto [first, hides] = VISIBLE ? step_of(key) : Step{key, key < inner.first || key + KEYS > inner.end};
    attention_sequence own = work.s;
    own.shift = shift, hoisted.mode = Hoisted::REUSING;
    return softmax_step(scores, softmax, rescale, p, dropout_key, SCORE ? own : work.s,
                        strip_rows(SCORE ? first_row : work.first + strip, work.head), first, hides, hoisted);
  };
  auto store_output = [&] {
    const Work &work = shared.work[(tile - 1) % WORK_SLOTS];
    Rows rows = strip_rows(work.first + strip, work.head);
    float factor[2];
    finished.finish(p, work.s, rows, 0, factor);
    if (STAGED)
      shared.q[(tile - 1) % Q_STAGES].send_strip(strip, out, factor, h.out,
                                                 target_of(p, work.s, false, work.first + strip, work.head));
    sending = STAGED;
    UNROLL for (int r = 0; r < 2 && !STAGED; r++) {
      T *row = row_at<T>(p.out, work.s, work.s.q.start + rows.position[r], work.head);
      store_row(rows.position[r] < work.s.q.owned ? row : nullptr, p.value_size, out, r, factor[r]);
    }
  };

  if (!next_tile()) return;
  if (TURNS && group == GROUPS - 1) pass_turn_to(0);
  start_scores();
  if (TURNS) pass_turn_to((group + 1) % GROUPS);
  await_products<0>();
  softmax_of_scores();
  bool adds = false; // the weights are not the first of their tile
  for (;;) {
    weights.take(scores);
    pin(out);
    bool fresh = left == 0;
    step++, key += KEYS;
    if (fresh && !next_tile()) break;
    step = uniform(step), tile = uniform(tile); // in uniform registers, where the products take their addresses from
    start_scores();
    start_output(adds);
    if (TURNS) pass_turn_to((group + 1) % GROUPS);
    await_products<1>(); // the scores alone, so that the values' product keeps the tensor cores busy under the softmax
    bool moved = softmax_of_scores();
    pin(scores);
    await_products<0>();
    pin(out);
    shared.v_ring.release(step - 1);
    if (fresh)
      store_output();
    else if (moved) // rare after the first keys, and it costs a multiply for every sum
      scale_rows(out, rescale);
    adds = !fresh;
  }
  start_output(adds);
  await_products<0>();
  pin(out);
  store_output();
  await_stores<true>();
}

KERNEL(attention_forward, hopper_params, (GROUPS + 1) * WARPGROUP, 1) {
  extern __shared__ Shared shared[];
  divide_roles<GROUPS>(
      [&] { shared->q_ring.start(4 * GROUPS), shared->k_ring.start(4 * GROUPS), shared->v_ring.start(4 * GROUPS); },
      [&] { load(p, *shared); }, [&](int group) { compute(p, *shared, group); });
}
