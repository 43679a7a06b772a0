// A step of decoding on Hopper: turns one token's q and k, appends its k and v to the pages, and attends to them all.
//
// Block   A CLUSTER of blocks has one sequence and one head of keys, with the GROUP heads of q that share it.
// Warps   Each takes whole pages in turn, and has the copy engine refill its keys while it sums the values, and the
//         other way round. Their sums meet at the end: in each block, and then in the cluster's first.
// Early   A warp asks for its first page before the kernels ahead of this one end. Which page that is does not depend
//         on the length, unless there is a window. The new token goes into the page after it arrives.
// Invariant: values outside the sequence or the window are zeroed, because 0 * NaN is NaN.
#include "kernels/common/hopper.cuh"
#include "kernels/common/mma.cuh"
#include "kernels/kv_cache/paged_step.h"
#include "kernels/rotary/turn.cuh"

constexpr int PANELS = (D + PANEL - 1) / PANEL, COLUMNS = PANELS * PANEL, THREADS = WARPS * WARP, PAGE = STEP_PAGE;
constexpr int HALVES = GROUP > 8 ? 2 : 1; // of the 16 rows of a product, that have heads
enum { KEYS, VALUES };

// The sums over some of the keys. A statistic is the largest score, to base 2, and the sum of the weights.
struct alignas(16) Part {
  float sums[GROUP][COLUMNS];
  float2 statistics[GROUP];
};

union alignas(1024) WarpTiles {
  SharedTile<PAGE, PANEL, true> page[2][PANELS];
  Part part;
};

struct Shared {
  WarpTiles of_warp[WARPS];
  SharedTile<STEP_TOKEN_ROWS, PANEL> token[PANELS]; // the heads of q, then k and v
  Part of_block;
  Barrier loaded[WARPS][2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A thread has a pair of columns that turn together, or two that stay, in some of the heads.
TIDE_INLINE void load_token(const paged_step_params &p, Shared &shared, int sequence, int head, int position) {
  constexpr int ACROSS = COLUMNS / 2, TEAMS = THREADS > ACROSS ? THREADS / ACROSS : 1, EACH = (GROUP + 1) / TEAMS + 1;
  for (int at = threadIdx.x; at < TEAMS * ACROSS; at += THREADS) {
    int pair = at % ACROSS, team = at / ACROSS;
    bool turns = pair < PAIRS;
    int columns[] = {turns ? pair : 2 * pair, turns ? pair + PAIRS : 2 * pair + 1};
    float values[EACH][2] = {};
    UNROLL for (int i = 0; i < 2 * EACH; i++) {
      int row = team + i / 2 * TEAMS, column = columns[i % 2];
      const tide_heads &x = p.token[(row >= GROUP) + (row > GROUP)];
      i64 start = sequence * x.stride[0] + (row < GROUP ? head * GROUP + row : head) * x.stride[2];
      if (row < GROUP + 2 && column < D)
        values[i / 2][i % 2] = load_one<T, float>(x.data, start + column * x.stride[3]);
    }
    Turn<float> turn(position, turns ? p.frequencies[pair] : 0);
    UNROLL for (int i = 0; i < 2 * EACH; i++) {
      int row = team + i / 2 * TEAMS, column = columns[i % 2];
      float own = values[i / 2][i % 2], other = values[i / 2][1 - i % 2];
      if (row < GROUP + 2)
        shared.token[column / PANEL].at[row][column % PANEL] =
            convert<T>(turns && row <= GROUP ? turn.of(own, other, i % 2 == 0) : own);
    }
  }
}

// One warp's way through its pages.
struct Walker {
  const paged_step_params &p;
  Shared &shared;
  int sequence, head, warp;
  float largest[2] = {-INFINITY, -INFINITY}, total[2] = {}, sums[PANELS][1][PANEL / 8][4] = {};

  TIDE_INLINE auto &tile(int which, int panel) const { return shared.of_warp[warp].page[which][panel]; }

  TIDE_INLINE int page_at(int index) const {
    return min(unsigned(__ldcg(p.pages.table + sequence * p.pages.stride + index)), unsigned(p.pages.count - 1));
  }

  TIDE_INLINE void fetch(int which, int page) const {
    publish_shared(), __syncwarp();
    if (threadIdx.x % WARP > 0) return;
    Barrier &loaded = shared.loaded[warp][which];
    loaded.arrive_expecting(PANELS * sizeof tile(0, 0));
    UNROLL for (int panel = 0; panel < PANELS; panel++)
        fetch_box<Fetch::ONCE>(&tile(which, panel), p.maps[which], {0, head, 0, page}, panel * PANEL, loaded);
  }

  TIDE_INLINE void append(int which, int page, int row) const {
    const tide_heads &pool = p.pools[which];
    int column = threadIdx.x % WARP * VECTOR;
    if (column < D) {
      uint4 vector = *reinterpret_cast<uint4 *>(shared.token[column / PANEL].place(GROUP + which, column % PANEL));
      T *stored = static_cast<T *>(pool.data) + page * pool.stride[0] + row * pool.stride[1] + head * pool.stride[2];
      *reinterpret_cast<uint4 *>(tile(which, column / PANEL).place(row, column % PANEL)) = vector;
      *reinterpret_cast<uint4 *>(stored + column) = vector;
    }
    __syncwarp();
  }

  TIDE_INLINE void keep_values(int low, int high) const {
    for (int at = threadIdx.x % WARP; at < PAGE * COLUMNS / VECTOR; at += WARP) {
      int row = at / (PANEL / VECTOR) % PAGE;
      if (row < low || row >= high) reinterpret_cast<uint4 *>(&tile(VALUES, 0))[at] = {};
    }
    __syncwarp();
  }

  // Turns the scores of the keys from `low` up to `high` into weights, and the others into 0.
  TIDE_INLINE void weigh(float (&scores)[PAGE / 8][4], int low, int high) {
    UNROLL for (int r = 0; r < HALVES; r++) {
      float before = largest[r];
      UNROLL for (int i = 0; i < PAGE / 4; i++) {
        int key = i / 2 * 8 + lane_column() + i % 2;
        float &score = scores[i / 2][2 * r + i % 2];
        score = key >= low && key < high ? score * p.scale_log2 : -INFINITY;
        largest[r] = fmaxf(largest[r], score);
      }
      largest[r] = across_row(largest[r], [](float a, float b) { return fmaxf(a, b); });
      float base = largest[r] == -INFINITY ? 0 : largest[r], factor = fast_exp2(before - base);
      total[r] *= factor;
      UNROLL for (int i = 0; i < PAGE / 4; i++) {
        float &score = scores[i / 2][2 * r + i % 2];
        total[r] += score = fast_exp2(score - base);
      }
      UNROLL for (int i = 0; i < COLUMNS / 4; i++) sums[i / 16][0][i / 2 % 8][2 * r + i % 2] *= factor;
    }
  }

  // The keys are those from `first` up to `end`, of which the last is new. The page at `index` is on its way.
  TIDE_INLINE void walk(int index, int page, int first, int end) {
    for (int parity = 0;; index += CLUSTER * WARPS, parity ^= 1) {
      int low = first - index * PAGE, high = end - index * PAGE;
      bool goes_on = high > CLUSTER * WARPS * PAGE;
      int next = goes_on ? page_at(index + CLUSTER * WARPS) : 0;
      float scores[1][PAGE / 8][4] = {};
      shared.loaded[warp][KEYS].await(parity);
      if (high <= PAGE) append(KEYS, page, high - 1);
      UNROLL for (int panel = 0; panel < PANELS; panel++)
          multiply_rows(scores, shared.token[panel], 0, tile(KEYS, panel), 0);
      if (goes_on) fetch(KEYS, next);
      weigh(scores[0], low, high);
      shared.loaded[warp][VALUES].await(parity);
      if (high <= PAGE) append(VALUES, page, high - 1);
      if (low > 0 || high < PAGE) keep_values(low, high);
      UNROLL for (int panel = 0; panel < PANELS; panel++)
          multiply_scores(sums[panel], scores, tile(VALUES, panel), 0, 0);
      if (!goes_on) return;
      fetch(VALUES, page = next);
    }
  }

  TIDE_INLINE void leave_part() const {
    Part &part = shared.of_warp[warp].part;
    __syncwarp();
    UNROLL for (int r = 0; r < HALVES; r++) {
      int row = 8 * r + lane_row();
      float2 statistics = {largest[r], row_sum(total[r])};
      if (row >= GROUP) continue;
      if (lane_column() == 0) part.statistics[row] = statistics;
      UNROLL for (int block = 0; block < COLUMNS / 8; block++) {
        const float *pair = sums[block / 8][0][block % 8] + 2 * r;
        *reinterpret_cast<float2 *>(&part.sums[row][8 * block + lane_column()]) = {pair[0], pair[1]};
      }
    }
  }
};

// Calls take(row, column, sums, statistics) for each four columns of the sum of COUNT parts.
template <int COUNT, class PartAt, class Take> TIDE_INLINE void merge(PartAt part_at, Take take) {
  for (int at = 4 * threadIdx.x; at < GROUP * D; at += 4 * THREADS) {
    int row = at / D, column = at % D;
    float2 statistics[COUNT], whole = {-INFINITY, 0};
    float sums[4] = {}, four[COUNT][4];
    UNROLL for (int i = 0; i < COUNT; i++) {
      statistics[i] = part_at(i).statistics[row], load<f32>(four[i], part_at(i).sums[row], column);
      whole.x = fmaxf(whole.x, statistics[i].x);
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
      float factor = fast_exp2(statistics[i].x - (whole.x == -INFINITY ? 0 : whole.x));
      whole.y += factor * statistics[i].y;
      UNROLL for (int c = 0; c < 4; c++) sums[c] += factor * four[i][c];
    }
    take(row, column, sums, whole);
  }
}

TIDE_INLINE void write_output(const paged_step_params &p, Shared &shared) {
  auto write = [&](int row, int column, float(&sums)[4], float2 statistics) {
    UNROLL for (float &sum : sums) sum = statistics.y == 0 ? 0 : __fdividef(sum, statistics.y);
    store<T>(p.out, (i64(blockIdx.x / CLUSTER) * GROUP + row) * D + column, sums);
  };
  auto of_warp = [&](int warp) -> const Part & { return shared.of_warp[warp].part; };
  __syncthreads();
  if (CLUSTER == 1) return merge<WARPS>(of_warp, write);
  merge<WARPS>(of_warp, [&](int row, int column, float(&sums)[4], float2 statistics) {
    store<f32>(shared.of_block.sums[row], column, sums);
    if (column == 0) shared.of_block.statistics[row] = statistics;
  });
  meet_cluster<CLUSTER>();
  if (blockIdx.x % CLUSTER == 0)
    merge<CLUSTER>([&](int block) -> const Part & { return in_block(block, shared.of_block); }, write);
  leave_cluster<CLUSTER>();
}

CLUSTER_KERNEL(paged_step, paged_step_params, THREADS, RESIDENT) {
  extern __shared__ Shared shared[];
  int warp = uniform(threadIdx.x / WARP), sequence = blockIdx.x / CLUSTER / p.kv_heads;
  int head = blockIdx.x / CLUSTER % p.kv_heads, index = warp * CLUSTER + blockIdx.x % CLUSTER, page = 0;
  Walker walker = {p, *shared, sequence, head, warp};
  if (threadIdx.x % WARP == 0) shared->loaded[warp][KEYS].start(1), shared->loaded[warp][VALUES].start(1);

  bool is_early = p.is_settled && index < p.pages.width;
  if (is_early) { // the start may be stale, which only wastes a page or delays it
    page = walker.page_at(index);
    is_early = index * PAGE <= uniform(__ldcg(p.starts + sequence));
  }
  if (is_early) walker.fetch(KEYS, page), walker.fetch(VALUES, page);
  await_earlier_kernels();

  int position = p.starts[sequence], count = p.counts[sequence];
  load_token(p, *shared, sequence, head, position);
  int end = count > 0 && position >= 0 && position < p.pages.width * PAGE ? position + 1 : 0;
  int first = max(end - 1 - p.left, 0);
  index += first / PAGE;
  bool has_keys = index * PAGE < end;
  if (has_keys && !is_early) page = walker.page_at(index), walker.fetch(KEYS, page), walker.fetch(VALUES, page);
  __syncthreads();
  if (has_keys) walker.walk(index, page, first, end);
  if (is_early && !has_keys) shared->loaded[warp][KEYS].await(0), shared->loaded[warp][VALUES].await(0);
  walker.leave_part();
  write_output(p, *shared);
}
