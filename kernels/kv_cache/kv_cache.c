// Appends keys and values to a cache in place. If any batch entry has no room, nothing changes.
#include "kernels/common/host.h"
#include "kernels/kv_cache/params.h"

enum { MAX_FUSED_VECTORS = 2 * KV_RESERVE_THREADS }; // more are worth a second launch

typedef struct {
  tide_tensor *cache_k, *cache_v, *cache_lengths;
  const tide_tensor *k, *v, *lengths;
} append_args;

static void check_cache(const append_args *a) {
  const tide_tensor *k = a->cache_k, *v = a->cache_v;
  if (k->rank != 4 || v->rank != 4 || memcmp(k->shape, v->shape, 3 * sizeof *k->shape) != 0 || k->shape[2] == 0 ||
      k->shape[3] == 0 || v->shape[3] == 0)
    tide_fail("cache.k %s and cache.v %s must be [B,capacity,Hkv,D] and [B,capacity,Hkv,Dv], with no empty heads",
              TIDE_SHAPE_TEXT(k), TIDE_SHAPE_TEXT(v));
  if (k->shape[1] > INT32_MAX) tide_fail("the capacity must be below 2^31, got %" PRId64, k->shape[1]);
  tide_check_floating(k, "cache.k");
  tide_check_same_dtype(k, "cache.k", v, "cache.v");
  tide_check_dtype(a->cache_lengths, "cache.lengths", TIDE_I32);
  tide_check_sizes(a->cache_lengths, "cache.lengths", 1, k->shape);
}

static void check_chunk(const append_args *a) {
  const int64_t *shape = a->cache_k->shape;
  tide_check_same_dtype(a->k, "k", a->cache_k, "the cache");
  tide_check_same_dtype(a->v, "v", a->cache_v, "the cache");
  if (a->k->rank != 4) tide_fail("k must be [B,L,Hkv,D], got %s", TIDE_SHAPE_TEXT(a->k));
  tide_check_sizes(a->k, "k", TIDE_SHAPE(shape[0], a->k->shape[1], shape[2], shape[3]));
  tide_check_sizes(a->v, "v", TIDE_SHAPE(shape[0], a->k->shape[1], shape[2], a->cache_v->shape[3]));
  if (!a->lengths) return;
  tide_check_dtype(a->lengths, "lengths", TIDE_I32);
  tide_check_sizes(a->lengths, "lengths", 1, shape);
}

// x, or a copy if writing to the cache could change it.
static tide_tensor apart_from_cache(const append_args *a, const tide_tensor *x) {
  bool overlaps = tide_may_overlap(x, a->cache_k) || tide_may_overlap(x, a->cache_v);
  return overlaps ? tide_clone(x, x->dtype) : *x;
}

static kv_rows rows_of(const tide_tensor *x) {
  return (kv_rows){x->data, {x->stride[0], x->stride[1], x->stride[2], x->stride[3]}};
}

static void copy_span(const tide_tensor *cache, const tide_tensor *chunk, int64_t entry, kv_span span) {
  tide_tensor to = tide_select(cache, 0, entry), from = tide_select(chunk, 0, entry);
  to = tide_narrow(&to, 0, span.first, span.count), from = tide_narrow(&from, 0, 0, span.count);
  tide_copy(&to, &from);
}

static void append_cpu(const append_args *a, const tide_tensor *k, const tide_tensor *v, const kv_params *p) {
  for (int64_t entry = 0; entry < p->batch; entry++)
    if (!kv_find_span(p, entry)) return;
  for (int64_t entry = 0; entry < p->batch; entry++) {
    kv_span span = p->spans[entry];
    copy_span(a->cache_k, k, entry, span);
    copy_span(a->cache_v, v, entry, span);
    *kv_length(p, entry) = span.first + span.count;
  }
}

static void append_gpu(const append_args *a, const tide_tensor *k, const tide_tensor *v, const kv_params *p) {
  const tide_tensor *moved[] = {k, v, a->cache_k, a->cache_v};
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(k->dtype);
  for (int i = 0; i < 4; i++)
    while (width > 1 && !tide_moves_in_vectors(moved[i], width)) width /= 2;
  int64_t vectors = (tide_count(k) + tide_count(v)) / width;
  bool fused = vectors <= MAX_FUSED_VECTORS;
  tide_kernel kernel = {"kernels/kv_cache/kv_cache.cu",
                        "reserve",
                        {TIDE_TYPE("T", k->dtype), TIDE_INT("HEADS", k->shape[2]), TIDE_INT("D", k->shape[3]),
                         TIDE_INT("DV", v->shape[3]), TIDE_INT("WIDTH", width), TIDE_INT("FUSED", fused)},
                        .blocks = 1,
                        .threads = KV_RESERVE_THREADS};
  tide_launch(&kernel, p);
  if (fused) return;
  kernel.entry = "copy", kernel.blocks = tide_ceil_div(vectors, KV_COPY_THREADS), kernel.threads = KV_COPY_THREADS;
  tide_launch(&kernel, p);
}

static void kv_cache_append(const append_args *a, tide_tensor *results) {
  (void)results;
  check_cache(a);
  check_chunk(a);
  int64_t batch = a->k->shape[0];
  if (batch == 0) return;
  tide_device device = a->k->device;
  tide_tensor k = apart_from_cache(a, a->k), v = apart_from_cache(a, a->v);
  kv_params p = {
      .k = rows_of(&k),
      .v = rows_of(&v),
      .cache_k = rows_of(a->cache_k),
      .cache_v = rows_of(a->cache_v),
      .lengths = tide_strided_of(a->cache_lengths),
      .used = tide_strided_of(a->lengths),
      .spans = (kv_span *)tide_empty(device, TIDE_I32, TIDE_SHAPE(batch, 2)).data,
      .batch = batch,
      .rows = k.shape[1],
      .capacity = a->cache_k->shape[1],
      .bad_length = tide_fault_site_for(device, "cache.lengths holds %lld, out of range for a capacity of %lld"),
      .bad_used = tide_fault_site_for(device, "lengths holds %lld, out of range for a chunk of %lld rows"),
      .full = tide_fault_site_for(device, "a batch entry needs %lld rows, but the cache's capacity is %lld; nothing "
                                          "was appended")};
  (device == TIDE_CUDA ? append_gpu : append_cpu)(a, &k, &v, &p);
}
TIDE_OP(kv_cache_append, append_args, TIDE_PARAMETER("cache.k", cache_k), TIDE_PARAMETER("cache.v", cache_v),
        TIDE_PARAMETER("cache.lengths", cache_lengths), TIDE_ARG(k), TIDE_ARG(v), TIDE_OPTION(lengths))
