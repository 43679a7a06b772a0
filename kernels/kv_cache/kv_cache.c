// Changes a cache's lengths, and appends keys and values in place. If any batch entry is refused, nothing changes.
#include "kernels/elementwise/copy.h"
#include "kernels/kv_cache/params.h"

enum { MAX_FUSED_VECTORS = 2 * KV_RESERVE_THREADS }; // more are worth a second launch

typedef struct {
  tide_tensor *cache_k, *cache_v, *cache_lengths, *state_lengths;
  const tide_tensor *k, *v, *offsets, *lengths, *kept, *starts, *counts;
  int64_t capacity, rows, window;
} cache_args;

static kv_params start_params(const cache_args *a, int64_t batch, int64_t rows, int64_t capacity) {
  if (capacity > INT32_MAX) tide_fail("the capacity must be below 2^31, got %" PRId64, capacity);
  if (rows < 0 || tide_max(batch, rows) > INT32_MAX) tide_fail("a chunk's batch and rows must be from 0 to 2^31 - 1");
  if (a->offsets) tide_check_sizes(a->offsets, "offsets", TIDE_SHAPE(batch + 1));
  return (kv_params){.chunk = tide_sequences_of(batch, rows, a->offsets, a->lengths), .capacity = capacity};
}

// Adds what reserving needs. The results are the starts and the counts.
static void plan_room(const cache_args *a, kv_params *p, tide_tensor *results) {
  tide_device device = a->cache_lengths->device;
  tide_check_array(a->cache_lengths, "cache.lengths", TIDE_I32, 1, &p->chunk.count);
  tide_check_array(a->state_lengths, "cache.state_lengths", TIDE_I32, 1, &p->chunk.count);
  p->lengths = tide_strided_of(a->cache_lengths), p->state_lengths = tide_strided_of(a->state_lengths);
  p->kept = tide_counts(a->kept, "lengths", p->chunk.count);
  for (int i = 0; i < 2; i++) results[i] = tide_empty_like(a->cache_lengths, TIDE_I32);
  p->starts = (int32_t *)results[0].data, p->counts = (int32_t *)results[1].data;
  p->bad_length = tide_fault_site_for(device, "cache.lengths holds %lld, out of range for a capacity of %lld");
  p->bad_kept = tide_fault_site_for(device, "lengths holds %lld for a row of %lld tokens, but must be at least 0");
  p->window = a->window;
  p->rewound = tide_fault_site_for(
      device, a->window ? "a row cannot go on from %lld tokens, as its windows have moved on to %lld; truncate the row "
                          "to 0 and feed it again, or make the cache rewindable"
                        : "a row cannot go on from %lld tokens, as its recurrent state holds %lld and cannot be "
                          "rewound; truncate the row to 0 and feed it again");
  p->full = tide_fault_site_for(device, "a batch entry needs %lld rows, but the cache's capacity is %lld; nothing "
                                        "was appended");
}

static bool reserve_cpu(const kv_params *p) {
  for (int entry = 0; entry < p->chunk.count; entry++)
    if (!kv_find_room(p, entry)) return false;
  for (int entry = 0; entry < p->chunk.count; entry++) kv_advance(p, entry);
  return true;
}

static const tide_kernel reserve_kernel = {"kernels/kv_cache/kv_cache.cu", "reserve", .blocks = 1,
                                           .threads = KV_RESERVE_THREADS};

// Advances the lengths past a chunk of `rows`, or lowers them to those kept, and gives the starts and the counts.
static void cache_reserve(const cache_args *a, tide_tensor *results) {
  kv_params p = start_params(a, tide_count(a->cache_lengths), a->rows, a->capacity);
  plan_room(a, &p, results);
  if (a->cache_lengths->device == TIDE_CUDA)
    tide_launch(&reserve_kernel, &p);
  else
    reserve_cpu(&p);
}
static void cache_truncate(const cache_args *a, tide_tensor *results) { cache_reserve(a, results); }

#define LENGTHS TIDE_PARAMETER("cache.lengths", cache_lengths)
#define CHUNK_OPTIONS TIDE_OPTION(offsets), TIDE_OPTION(lengths)
TIDE_OP(cache_reserve, cache_args, LENGTHS, TIDE_ARG(capacity), TIDE_ARG(rows), TIDE_OPTIONAL(state_lengths),
        CHUNK_OPTIONS, TIDE_OPTION(window))
TIDE_OP(cache_truncate, cache_args, LENGTHS, TIDE_ARG(capacity), TIDE_PARAMETER("lengths", kept),
        TIDE_OPTIONAL(state_lengths), TIDE_OPTION(window))

static kv_params checked_chunk(const cache_args *a) {
  const tide_tensor *k = a->cache_k, *v = a->cache_v;
  if (k->rank != 4 || v->rank != 4 || memcmp(k->shape, v->shape, 3 * sizeof *k->shape) != 0 || k->shape[2] == 0 ||
      k->shape[3] == 0 || v->shape[3] == 0)
    tide_fail("cache.k %s and cache.v %s must be [B,capacity,Hkv,D] and [B,capacity,Hkv,Dv], with no empty heads",
              TIDE_SHAPE_TEXT(k), TIDE_SHAPE_TEXT(v));
  tide_check_floating(k, "cache.k");
  tide_check_same_dtype(k, "cache.k", v, "cache.v");
  tide_check_same_dtype(a->k, "k", k, "the cache");
  tide_check_same_dtype(a->v, "v", v, "the cache");
  int packed = a->offsets != NULL;
  if (a->k->rank != 4 - packed)
    tide_fail("k must be [B,L,Hkv,D], or [total,Hkv,D] with offsets, got %s", TIDE_SHAPE_TEXT(a->k));
  int64_t shape[] = {k->shape[0], a->k->shape[1 - packed], k->shape[2], k->shape[3]};
  tide_check_sizes(a->k, "k", 4 - packed, shape + packed);
  shape[3] = v->shape[3];
  tide_check_sizes(a->v, "v", 4 - packed, shape + packed);
  return start_params(a, shape[0], shape[1], k->shape[1]);
}

// x as [B,L,H,D]; a copy if writing to the cache could change it.
static tide_tensor apart_from_cache(const cache_args *a, const tide_tensor *x) {
  tide_tensor view = tide_with_batch(x);
  return tide_may_overlap(x, a->cache_k) || tide_may_overlap(x, a->cache_v) ? tide_clone(&view, x->dtype) : view;
}

static void copy_cpu(const tide_tensor *cache, const tide_tensor *chunk, kv_params *p) {
  p->chunk.lengths = NULL; // they may be the cache's own, which have advanced
  for (int entry = 0; entry < p->chunk.count; entry++) {
    tide_sequence s = tide_sequence_at(&p->chunk, entry);
    int64_t count = tide_min(kv_rows_to_copy(p, entry), s.owned);
    if (count == 0) continue;
    tide_tensor to = tide_select(cache, 0, entry), from = tide_select(chunk, 0, tide_batch_entry(&p->chunk, entry));
    to = tide_narrow(&to, 0, p->starts[entry], count), from = tide_narrow(&from, 0, s.start, count);
    tide_copy(&to, &from);
  }
}

// Copies k and v in, after reserving room for them if the call is to.
static void write_chunk(const cache_args *a, kv_params *p, bool reserves) {
  if (p->chunk.count == 0) return;
  tide_tensor k = apart_from_cache(a, a->k), v = apart_from_cache(a, a->v);
  if (k.device == TIDE_CPU) {
    if (!reserves || reserve_cpu(p)) copy_cpu(a->cache_k, &k, p), copy_cpu(a->cache_v, &v, p);
    return;
  }
  p->k = tide_heads_of(&k), p->v = tide_heads_of(&v);
  p->cache_k = tide_heads_of(a->cache_k), p->cache_v = tide_heads_of(a->cache_v);
  const tide_tensor *moved[] = {&k, &v, a->cache_k, a->cache_v};
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(k.dtype);
  for (int i = 0; i < 4; i++)
    while (width > 1 && !tide_moves_in_vectors(moved[i], width)) width /= 2;
  int64_t vectors = (tide_count(&k) + tide_count(&v)) / width;
  bool fused = reserves && vectors <= MAX_FUSED_VECTORS;
  tide_kernel kernel = reserve_kernel;
  TIDE_DEFINE(&kernel, TIDE_TYPE("T", k.dtype), TIDE_INT("HEADS", k.shape[2]), TIDE_INT("D", k.shape[3]),
              TIDE_INT("DV", v.shape[3]), TIDE_INT("WIDTH", width), TIDE_INT("PACKED", a->offsets != NULL),
              TIDE_INT("FUSED", fused));
  if (reserves) tide_launch(&kernel, p);
  kernel.entry = "copy", kernel.blocks = tide_ceil_div(vectors, KV_COPY_THREADS), kernel.threads = KV_COPY_THREADS;
  if (!fused) tide_launch(&kernel, p);
}

static void kv_cache_append(const cache_args *a, tide_tensor *results) {
  kv_params p = checked_chunk(a);
  plan_room(a, &p, results);
  write_chunk(a, &p, true);
}

// Appends into room that cache_reserve gave.
static void kv_cache_write(const cache_args *a, tide_tensor *results) {
  (void)results;
  kv_params p = checked_chunk(a);
  p.starts = (int32_t *)tide_counts(a->starts, "starts", p.chunk.count);
  p.counts = (int32_t *)tide_counts(a->counts, "counts", p.chunk.count);
  write_chunk(a, &p, false);
}

#define CACHE TIDE_PARAMETER("cache.k", cache_k), TIDE_PARAMETER("cache.v", cache_v)
TIDE_OP(kv_cache_append, cache_args, CACHE, LENGTHS, TIDE_ARG(k), TIDE_ARG(v), CHUNK_OPTIONS)
TIDE_OP(kv_cache_write, cache_args, CACHE, TIDE_ARG(starts), TIDE_ARG(counts), TIDE_ARG(k), TIDE_ARG(v), CHUNK_OPTIONS)
