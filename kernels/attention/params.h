// What every attention kernel is given, and the rules that the CPU and the GPU share: which keys a query sees, and
// which scores dropout keeps.
#pragma once
#include "kernels/common/philox.h"
#include "kernels/sequences/pages.h"

enum {
  ATTENTION_MAX_HEAD_SIZE = 576,
  ATTENTION_MAX_VALUE_SIZE = 512,
  ATTENTION_MAX_ROWS = 1 << 29,
  ATTENTION_UNBOUNDED = 1 << 30,
  ATTENTION_COMBINE_WARPS = 16, // at most, in a block that merges the parts of split keys
  ATTENTION_PARTS_AT_ONCE = 8,  // that each of them loads
  ATTENTION_MASK_CELL = 32,
  ATTENTION_MAX_CAPTURES = 8,
  ATTENTION_MAX_NUMBERS = 16
};

// [B,L,H,D] with D dense. Packed input is one batch entry that all sequences share.
typedef struct {
  void *data;
  int64_t batch, row, head;
} attention_rows;

// [B,H,Lq,Lk]
typedef struct {
  void *data;
  int64_t batch, head, query, key;
} attention_grid;

// A contiguous tensor that `score` or `visible` reads.
typedef struct {
  const void *data;
  uint32_t sizes[4];
} attention_capture;

typedef struct {
  attention_capture captures[ATTENTION_MAX_CAPTURES];
  int64_t integers[ATTENTION_MAX_NUMBERS]; // the numbers that change between calls, as either kind
  float reals[ATTENTION_MAX_NUMBERS];
  tide_fault_site bad_index;
} attention_functions;

// How much of some scores is shown. The last is for what bounds cannot decide.
enum { SHOWS_NONE, SHOWS_SOME, SHOWS_ALL, SHOWS_UNDECIDED };

// What the GPU reads of a mask. It is cut into square cells of ATTENTION_MASK_CELL, and is a case of `visible`.
typedef struct {
  attention_grid cells;            // a byte for each: how much it shows
  attention_grid by_query, by_key; // a word for each row of a cell, with a bit for each column; by key for backward
} attention_packed_mask;

// With `visible`, the steps that each tile takes, [tiles,heads,1 + room]: their count, then the first column of each,
// plus 1 if something in it is hidden. From the last entry on, no step is skipped.
typedef struct {
  int32_t *data;
  int heads, room; // heads is 1 if the function ignores them
} attention_step_lists;

typedef struct {
  attention_rows q, k, v, out, grad, dq, dk, dv;
  attention_grid bias, mask, bias_grad, alibi;
  attention_packed_mask packed_mask;
  tide_sequences queries, keys; // both are packed, or neither
  // Each [B,H,Lq]. A row's largest score and its sum of exponentials stay apart: beside a huge score, the logarithm of
  // the sum would be rounded away.
  void *statistics, *lse, *lse_grad;
  const void *sinks; // [H], in the dtype of the statistics, which count a sink as one more score
  void *row_terms;   // what backward needs of each query: see RowTerms
  int splits, heads, kv_heads, head_size, value_size;
  int left, right, top_left; // causal is right = 0
  double scale, softcap;
  float scale_f32, scale_log2, over_scale_log2; // scale, scale * log2(e) and its inverse, ready for the hot loops
  tide_dropout dropout;
  attention_step_lists step_lists;
  attention_functions functions;
  tide_pages pages; // if it has a table, k and v are pools of pages, and `keys` has only lengths
} attention_params;

// How a kernel cuts up the scores: tiles of `rows` queries, or by key of keys, which walk `step` columns at a time.
typedef struct {
  int by_key, rows, step;
  int heads;    // of queries, that one tile serves
  int group;    // rows to a position
  int overhang; // as in forward_list
} attention_tiling;

typedef struct {
  attention_params attention;
  attention_tiling tiling;
} step_lists_params;

typedef struct {
  attention_grid mask;
  attention_packed_mask packed;
  int64_t cells, heads, down, across; // how many there are that differ
  int q_rows, k_rows;
} mask_cells_params;

typedef struct {
  int index, batch;
  tide_sequence q, k;
  int shift; // query i lines up with key i + shift
} attention_sequence;

TIDE_INLINE attention_sequence attention_sequence_at(const attention_params *p, int index) {
  attention_sequence s = {index, (int)tide_batch_entry(&p->queries, index), tide_sequence_at(&p->queries, index),
                          tide_sequence_at(&p->keys, index), 0};
  s.shift = p->top_left ? 0 : s.k.used - s.q.used;
  return s;
}

typedef struct {
  int first, end;
} attention_range;

// The keys that query `position` sees or, by key, the queries that see key `position`.
TIDE_INLINE attention_range attention_reach(const attention_params *p, const attention_sequence *s, bool by_key,
                                            int position) {
  int centre = by_key ? position - s->shift : position + s->shift, limit = by_key ? s->q.used : s->k.used;
  int back = by_key ? p->right : p->left, ahead = by_key ? p->left : p->right;
  attention_range range = {centre > back ? centre - back : 0, centre < limit - ahead ? centre + ahead + 1 : limit};
  if (position >= (by_key ? s->k.used : s->q.used)) range.end = 0;
  return range;
}

TIDE_INLINE int64_t attention_row_offset(const attention_rows *x, int batch, int row, int head) {
  return batch * x->batch + row * x->row + head * x->head;
}

TIDE_INLINE int64_t attention_grid_offset(const attention_grid *x, const attention_sequence *s, int head, int query,
                                          int key) {
  return s->batch * x->batch + head * x->head + (s->q.start + query) * x->query + (s->k.start + key) * x->key;
}

TIDE_INLINE int64_t attention_statistic_offset(const attention_params *p, const attention_sequence *s, int head,
                                               int query) {
  return ((int64_t)s->batch * p->heads + head) * p->queries.rows + s->q.start + query;
}

// One draw serves the eight scores of a 16 x 16 block that one lane of a tensor core holds: word (2 b + a) has those
// of query 8 a + lane / 4, and keys 8 b + 2 (lane % 4) and the next.
TIDE_INLINE tide_bits attention_dropout_start(uint64_t offset, uint32_t sequence_head, int query_block, int key_block,
                                              int lane) {
  return tide_philox_start(offset + ((uint64_t)sequence_head << 32),
                           (uint64_t)query_block << 32 | ((uint32_t)key_block * 32 + (uint32_t)lane));
}

TIDE_INLINE tide_bits attention_dropout_mix(tide_key key, tide_bits start) {
  return tide_philox_mix(start, key.seed, TIDE_DROPOUT_ROUNDS);
}

TIDE_INLINE tide_bits attention_dropout_bits(tide_key key, uint32_t sequence_head, int query_block, int key_block,
                                             int lane) {
  return attention_dropout_mix(key, attention_dropout_start(key.offset, sequence_head, query_block, key_block, lane));
}
