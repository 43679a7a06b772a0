// Writes a chunk's keys and values into a pool of pages, in room that cache_reserve gave. With q and `frequencies`, it
// turns the keys by their positions on the way, and gives q turned likewise.
#include "kernels/kv_cache/paged_write.h"

#include "kernels/elementwise/copy.h"

enum { KEYS, VALUES, QUERIES, MAX_HEADS = 1 << 12, MAX_SIZE = 1 << 12 };

typedef struct {
  tide_tensor *cache_k, *cache_v;
  const tide_tensor *pages, *starts, *counts, *k, *v, *q, *frequencies, *offsets;
} paged_write_args;

static void turn(double *head, const double *frequencies, int64_t pairs, int64_t position) {
  for (int64_t i = 0; i < pairs; i++) {
    double angle = (double)position * frequencies[i], first = head[i], second = head[i + pairs];
    head[i] = first * cos(angle) - second * sin(angle), head[i + pairs] = first * sin(angle) + second * cos(angle);
  }
}

static void write_cpu(const paged_write_params *p, const tide_tensor *from, const tide_tensor *to, int part,
                      int64_t pairs) {
  double *values = tide_thread_buffers(from->shape[3]);
  for (int64_t number = 0; number < p->tokens; number++) {
    int batch = (int)(number / p->chunk.rows), row = (int)(number % p->chunk.rows);
    paged_token token = paged_token_at(p, batch, row);
    if (part != QUERIES && !token.enters) continue;
    int64_t start = part == QUERIES
                        ? batch * to->stride[0] + row * to->stride[1]
                        : tide_page_of(&p->pages, token.sequence, token.position, p->pages.size) * to->stride[0] +
                              token.position % p->pages.size * to->stride[1];
    for (int64_t head = 0; head < from->shape[2]; head++) {
      int64_t offset = batch * from->stride[0] + row * from->stride[1] + head * from->stride[2];
      tide_load(values, tide_element(from, offset), from->dtype, from->stride[3], from->shape[3]);
      turn(values, p->frequencies, part == VALUES ? 0 : pairs, token.position);
      tide_store(tide_element(to, start + head * to->stride[2]), to->dtype, to->stride[3], values, to->shape[3]);
    }
  }
}

static void write_gpu(paged_write_params *p, const tide_tensor *from, const tide_tensor *to, int parts, int64_t pairs) {
  const tide_tensor *k = &from[KEYS];
  int64_t width = TIDE_VECTOR_BYTES / tide_dtype_size(k->dtype) / (pairs ? 2 : 1); // angles make a thread slow
  for (int part = 0; part < parts; part++) {
    p->from[part] = tide_heads_of(&from[part]), p->to[part] = tide_heads_of(&to[part]);
    while (width > 1 && !(pairs % width == 0 && tide_moves_in_vectors(&from[part], width) &&
                          tide_moves_in_vectors(&to[part], width)))
      width /= 2;
  }
  int64_t q_heads = parts > QUERIES ? from[QUERIES].shape[2] : 0;
  int64_t threads = p->tokens * (2 * k->shape[2] + q_heads) * k->shape[3] / width;
  tide_kernel kernel = {"kernels/kv_cache/paged_write.cu",
                        "paged_write",
                        {TIDE_TYPE("T", k->dtype), TIDE_TYPE("REAL", tide_accumulator(k->dtype)),
                         TIDE_INT("HEADS", k->shape[2]), TIDE_INT("Q_HEADS", q_heads), TIDE_INT("D", k->shape[3]),
                         TIDE_INT("PAIRS", pairs), TIDE_INT("WIDTH", width), TIDE_INT("PAGE", p->pages.size)},
                        .blocks = tide_ceil_div(threads, PAGED_WRITE_THREADS),
                        .threads = PAGED_WRITE_THREADS,
                        .tuned = true};
  tide_launch(&kernel, p);
}

static void paged_write(const paged_write_args *a, tide_tensor *results) {
  static const char *const names[] = {"k", "v", "q"};
  paged_write_params p = {.pages = tide_pages_of(a->pages, a->cache_k, a->cache_v)};
  const tide_tensor *given[] = {a->k, a->v, a->q};
  tide_tensor from[3], to[3] = {*a->cache_k, *a->cache_v};
  int packed = a->offsets != NULL, parts = a->q ? 3 : 2;
  if (!a->q != !a->frequencies) tide_fail("give both q and frequencies, or neither");
  int64_t count = a->pages->shape[0], pairs = tide_pairs_of(a->frequencies, a->cache_k, &p.frequencies);
  for (int part = 0; part < parts; part++) {
    const tide_tensor *x = given[part];
    if (x->rank != 4 - packed || x->shape[x->rank - 2] > MAX_HEADS || x->shape[x->rank - 1] > MAX_SIZE)
      tide_fail("%s must be [B,L,H,D], or [total,H,D] with offsets, with H and D at most 4096, got %s", names[part],
                TIDE_SHAPE_TEXT(x));
    int64_t shape[] = {count, a->k->shape[1 - packed], part == QUERIES ? x->shape[2 - packed] : to[KEYS].shape[2],
                       to[KEYS].shape[3]};
    tide_check_sizes(x, names[part], 4 - packed, shape + packed);
    tide_check_same_dtype(x, names[part], a->cache_k, "the cache");
    from[part] = tide_with_batch(x);
  }
  p.tokens = from[KEYS].shape[0] * from[KEYS].shape[1];
  if (p.tokens > INT32_MAX) tide_fail("a chunk must have fewer than 2^31 tokens");
  if (packed) tide_check_sizes(a->offsets, "offsets", TIDE_SHAPE(count + 1));
  p.chunk = tide_sequences_of(count, from[KEYS].shape[1], a->offsets, NULL);
  p.starts = tide_counts(a->starts, "starts", count), p.counts = tide_counts(a->counts, "counts", count);
  if (a->q) results[0] = tide_empty_like(a->q, a->q->dtype), to[QUERIES] = tide_with_batch(&results[0]);
  if (p.tokens == 0) return;
  if (a->k->device == TIDE_CUDA) write_gpu(&p, from, to, parts, pairs);
  for (int part = 0; a->k->device == TIDE_CPU && part < parts; part++)
    write_cpu(&p, &from[part], &to[part], part, pairs);
}
TIDE_OP(paged_write, paged_write_args, TIDE_PARAMETER("cache.k", cache_k), TIDE_PARAMETER("cache.v", cache_v),
        TIDE_ARG(pages), TIDE_ARG(starts), TIDE_ARG(counts), TIDE_ARG(k), TIDE_ARG(v), TIDE_OPTION(offsets),
        TIDE_OPTION(q), TIDE_OPTION(frequencies))
