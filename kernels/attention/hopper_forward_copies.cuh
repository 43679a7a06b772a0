// The shared memory of Hopper's forward kernel, and the four warps that fill and empty it.
#pragma once
#include "kernels/attention/hopper_forward_tiles.cuh"
#include "kernels/attention/softmax.cuh"

constexpr int whole_panels(int columns) { return (columns + PANEL - 1) / PANEL * PANEL; }

// Nobody releases these slots. They are safe because the rings keep the warps fewer tiles apart.
constexpr int TILE_SLOTS = 16, PLAN_SLOTS = 4;
static_assert(TILE_SLOTS >= STAGES + GROUPS + 5 && PLAN_SLOTS >= Q_STAGES + 2);

struct Shared {
  Panels<GROUP_ROWS, whole_panels(D)> q[GROUPS][Q_STAGES];
  Panels<KEYS, whole_panels(D)> k[STAGES];
  Panels<KEYS, whole_panels(DV)> v[STAGES];
#if STAGED
  Panels<GROUP_ROWS, whole_panels(DV)> out[GROUPS];
#endif
  float2 statistics[GROUPS][GROUP_ROWS];
  QueryTile tiles[TILE_SLOTS];
  Plan plans[GROUPS][PLAN_SLOTS]; // each arrives with its queries
  Barrier found[TILE_SLOTS], wanted;
  Ring<Q_STAGES> q_ring[GROUPS];
  Ring<STAGES> k_ring, v_ring;
  Ring<1> out_ring[GROUPS];

  // One thread of each of four warps starts some.
  TIDE_INLINE void start_barriers(int warp) {
    UNROLL for (int slot = 0; slot < TILE_SLOTS / 4; slot++) found[4 * slot + warp].start(1);
    if (warp < GROUPS) q_ring[warp].start(4), out_ring[warp].start(1, 4);
    if (warp == 1) k_ring.start(4 * GROUPS);
    if (warp == 2) v_ring.start(4 * GROUPS);
    if (warp == 3) wanted.start(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TIDE_INLINE void find_next_tile(const forward_params &h, unsigned &round, QueryTile &tile) {
  for (unsigned place; (place = next_place(h.list, round++)) < h.list.tiles;)
    if (find_query_tile(h.attention, h.list, place, tile)) return;
  tile.steps = 0;
}

// The first was found while the barriers were started. Each other is drawn only shortly before it is needed, as the
// later the draw, the more evenly the blocks end.
TIDE_INLINE void find_tiles(const forward_params &h, Shared &shared, unsigned round) {
  for (unsigned count = 0;; count++) {
    shared.found[count % TILE_SLOTS].arrive();
    if (shared.tiles[count % TILE_SLOTS].steps == 0) return;
    shared.wanted.await(count % 2);
    find_next_tile(h, round, shared.tiles[(count + 1) % TILE_SLOTS]);
  }
}

// The last that it visits has no steps.
template <class Visit> TIDE_INLINE void each_tile(Shared &shared, Visit visit) {
  for (unsigned count = 0;; count++) {
    if (count > 0) shared.found[count % TILE_SLOTS].await(count / TILE_SLOTS % 2);
    const QueryTile &tile = shared.tiles[count % TILE_SLOTS];
    visit(tile, count);
    if (tile.steps == 0) return;
  }
}

TIDE_INLINE void load_queries(const forward_params &h, Shared &shared) {
  each_tile(shared, [&](const QueryTile &tile, unsigned count) {
    auto source = [&](int group) {
      return source_of(h.attention, tile.s, false, tile.first_of(group), tile.head_of(group));
    };
    // One buffer that the products read is free only at the last moment, so the queries wait in the cache.
#pragma unroll 1
    for (int group = 0; group < GROUPS && Q_STAGES == 1 && !Q_REGISTERS && count > 0; group++) {
      UNROLL for (int column = 0; column < D && tile.has_rows_for(group); column += PANEL)
          prefetch_box(h.q, source(group), column);
    }
#pragma unroll 1
    for (int group = 0; group < GROUPS; group++) {
      Barrier &loaded = shared.q_ring[group].await_free(count);
      if (tile.has_rows_for(group)) shared.q[group][count % Q_STAGES].fetch(h.q, source(group), loaded);
      make_plan(h.attention, tile, group, shared.plans[group][count % PLAN_SLOTS]);
      loaded.arrive_expecting(tile.has_rows_for(group) ? sizeof shared.q[0][0] : 0);
    }
  });
}

TIDE_INLINE void load_keys_and_values(const forward_params &h, Shared &shared) {
  unsigned step = 0;
  each_tile(shared, [&](const QueryTile &tile, unsigned) {
#pragma unroll 1
    for (int left = tile.steps; left > 0; left--, step++) {
      if (left == min(tile.steps, 2)) shared.wanted.arrive();
      int key = step_of(tile.entry(h.attention, left - 1)).first;
      Source from = source_of(h.attention, tile.s, true, key, tile.kv_head);
      auto load = [&](Ring<STAGES> &ring, auto &buffer, const tile_map &map) {
        Barrier &loaded = ring.await_free(step);
        loaded.arrive_expecting(sizeof buffer);
        buffer.fetch(map, from, loaded);
      };
      load(shared.k_ring, shared.k[step % STAGES], h.k), load(shared.v_ring, shared.v[step % STAGES], h.v);
    }
  });
}

// A whole warp sends on what the warpgroups leave, which spares them the fence and the addresses.
TIDE_INLINE void store_results(const forward_params &h, Shared &shared) {
  const attention_params &p = h.attention;
  unsigned parities = 0, lane = threadIdx.x % WARP;
  each_tile(shared, [&](const QueryTile &tile, unsigned) {
#pragma unroll 1
    for (int group = 0; group < GROUPS; group++) {
      if (!tile.has_rows_for(group)) continue;
      int first = tile.first_of(group);
      shared.out_ring[group].await_loaded(parities >> group & 1), parities ^= 1 << group;
#if STAGED
      if (lane == 0)
        publish_shared(), shared.out[group].send(h.out, target_of(p, tile.s, false, first, tile.head_of(group)));
#endif
      i64 origin = attention_statistic_offset(&p, &tile.s, tile.head_of(group), first);
#pragma unroll 1
      for (int row = lane; row < min(GROUP_ROWS, tile.s.q.owned - first); row += WARP) {
        auto [row_max, sum] = shared.statistics[group][row];
        store_statistics(p, origin + row, SPLIT ? tile.part * statistics_per_part(p) : 0, row_max, sum);
      }
      await_stores();
      shared.out_ring[group].release(0);
    }
  });
}
