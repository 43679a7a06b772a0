// paged_write and then paged_attention, for one token of each sequence, in one kernel for Hopper. A sequence whose
// count is 0 writes nothing, and gets zeros.
#include "kernels/kv_cache/paged_step.h"

#include "kernels/common/hopper.h"
#include "kernels/elementwise/copy.h"

enum { WIDTH = TIDE_VECTOR_BYTES / ELEMENT_BYTES, MOST_SIZE = 256, NO_WINDOW = 1 << 30 };
enum { MOST_SPLITS = 12 };      // more were slower
enum { PORTABLE_CLUSTER = 8 };  // multiprocessors, which every card can give to one cluster
enum { TILE_BYTES = 96 << 10 }; // of a block, which leaves room for a second, or for one of a product of few rows
enum { CROWD = 8, CROWD_BYTES = 64 << 10 }; // with that many blocks for each multiprocessor, smaller ones are faster
enum { LONG_BYTES = 2 << 20 };              // of keys and values: a block with more may finish long after the others

typedef struct {
  tide_tensor *cache_k, *cache_v;
  const tide_tensor *pages, *starts, *counts, *q, *k, *v, *frequencies;
  double scale;
  tide_integers window;
  int64_t splits;
} paged_step_args;

static void check_tensors(const paged_step_args *a) {
  const tide_tensor *q = a->q, *pool = a->cache_k;
  int64_t count = a->pages->shape[0], heads = pool->shape[2], size = pool->shape[3];
  if (q->device != TIDE_CUDA || !tide_on_hopper()) tide_fail("the tensors must be on a Hopper card");
  for (int i = 0; i < 2; i++, pool = a->cache_v)
    if (!tide_is_half(pool->dtype) || pool->shape[1] != STEP_PAGE || size > MOST_SIZE ||
        !tide_moves_in_vectors(pool, WIDTH) || !tide_has_plain_strides(pool))
      tide_fail("the cache must be bf16 or f16, with pages of 32 tokens and heads of at most 256 in aligned vectors of "
                "8, got %s %s",
                tide_dtype_names[pool->dtype], TIDE_SHAPE_TEXT(pool));
  int64_t group = q->rank == 4 ? tide_min(tide_max(q->shape[2] / heads, 1), STEP_MOST_GROUP) : 1;
  tide_check_sizes(q, "q", TIDE_SHAPE(count, 1, group * heads, size));
  tide_check_sizes(a->k, "k", TIDE_SHAPE(count, 1, heads, size));
  tide_check_sizes(a->v, "v", TIDE_SHAPE(count, 1, heads, size));
  tide_check_same_dtype(q, "q", pool, "the cache");
  tide_check_same_dtype(a->k, "k", pool, "the cache");
  tide_check_same_dtype(a->v, "v", pool, "the cache");
}

static void read_options(const paged_step_args *a, paged_step_params *p) {
  double scale = a->scale == -INFINITY ? 1 / sqrt((double)a->q->shape[3]) : a->scale;
  p->scale_log2 = (float)(scale * M_LOG2E);
  if (!isfinite(p->scale_log2)) tide_fail("scale must be finite, got %g", scale);
  tide_integers window = tide_window_of(a->window);
  p->left = (int)(window.at[0] < 0 ? NO_WINDOW : tide_min(window.at[0], NO_WINDOW));
  if (a->splits < 0 || a->splits > MOST_SPLITS) tide_fail("splits must be from 0 to 12, got %" PRId64, a->splits);
}

static void launch(const paged_step_args *a, const paged_step_params *p, int64_t pairs) {
  int64_t size = a->q->shape[3], group = a->q->shape[2] / p->kv_heads, clusters = a->q->shape[0] * p->kv_heads;
  int64_t columns = tide_ceil_div(size, PANEL) * PANEL, page_bytes = columns * 2 * STEP_PAGE * ELEMENT_BYTES;
  int64_t bytes = tide_min(p->pages.width, p->left / STEP_PAGE + 2) * page_bytes, sms = tide_gpu()->multiprocessors;
  int64_t filling = tide_min(tide_ceil_div(sms * 3 / 4, clusters), tide_ceil_div(bytes, 2L * TILE_BYTES));
  int64_t splits = a->splits ? a->splits : tide_min(tide_max(filling, tide_ceil_div(bytes, LONG_BYTES)), MOST_SPLITS);
  int64_t warps = tide_max((clusters * splits > CROWD * sms ? CROWD_BYTES : TILE_BYTES) / page_bytes, 2);
  int64_t others = columns / PANEL * STEP_TOKEN_ROWS * (PANEL + WIDTH) * ELEMENT_BYTES + // the token
                   (group * (columns + 2) + 2) * (int64_t)sizeof(float) + warps * 2 * (int64_t)sizeof(uint64_t);
  int64_t shared_bytes = warps * page_bytes + tide_ceil_div(others, 1024) * 1024;
  int64_t resident = tide_gpu()->shared_bytes / (shared_bytes + 1024);
  splits = resident > 1 ? splits : tide_min(splits, PORTABLE_CLUSTER);
  tide_kernel kernel = {"kernels/kv_cache/paged_step.cu",
                        "paged_step",
                        {TIDE_TYPE("T", a->q->dtype), TIDE_INT("D", size), TIDE_INT("PAIRS", pairs),
                         TIDE_INT("GROUP", group), TIDE_INT("WARPS", warps), TIDE_INT("CLUSTER", splits),
                         TIDE_INT("RESIDENT", resident)},
                        .blocks = clusters * splits,
                        .threads = (int)warps * TIDE_WARP,
                        .starts_early = true,
                        .wide_clusters = splits > PORTABLE_CLUSTER,
                        .tuned = true};
  tide_give_shared(&kernel, shared_bytes);
  tide_launch(&kernel, p);
}

static void paged_step(const paged_step_args *a, tide_tensor *results) {
  paged_step_params p = {.pages = tide_pages_of(a->pages, a->cache_k, a->cache_v),
                         .pools = {tide_heads_of(a->cache_k), tide_heads_of(a->cache_v)},
                         .kv_heads = (int)a->cache_k->shape[2]};
  check_tensors(a);
  read_options(a, &p);
  int64_t count = a->pages->shape[0], pairs = tide_pairs_of(a->frequencies, a->cache_k, &p.frequencies);
  p.starts = tide_counts(a->starts, "starts", count), p.counts = tide_counts(a->counts, "counts", count);
  p.token[0] = tide_heads_of(a->q), p.token[1] = tide_heads_of(a->k), p.token[2] = tide_heads_of(a->v);
  results[0] = tide_empty_like(a->q, a->q->dtype), p.out = results[0].data;
  tide_map_pages(&p.maps[0], a->cache_k), tide_map_pages(&p.maps[1], a->cache_v);
  p.is_settled = p.left >= p.pages.width * STEP_PAGE && (const char *)p.pages.table == a->pages->data &&
                 tide_graph_writes(a->pages->storage) == 0 && tide_graph_writes(a->cache_k->storage) == 1 &&
                 tide_graph_writes(a->cache_v->storage) == 1; // which is this op's
  launch(a, &p, pairs);
}
TIDE_OP(paged_step, paged_step_args, TIDE_PARAMETER("cache.k", cache_k), TIDE_PARAMETER("cache.v", cache_v),
        TIDE_ARG(pages), TIDE_ARG(starts), TIDE_ARG(counts), TIDE_ARG(q), TIDE_ARG(k), TIDE_ARG(v),
        TIDE_OPTION(frequencies), TIDE_OPTION(scale, .fallback = -INFINITY), TIDE_OPTION(window), TIDE_OPTION(splits))
