#pragma once
#include "kernels/common/philox.h"

typedef struct {
  tide_strided logits; // [rows,classes], with dense rows
  int64_t *out;
  const tide_key *key;   // for all rows; or
  uint64_t *streams;     // [rows,3]: each row's own seed, count and number. A draw advances the count
  const int32_t *wanted; // [rows], or NULL: a row with 0 gets the id 0, whatever its logits
  int64_t rows;
  int classes, top_k; // top_k is at most classes
  double scale;       // a logit's weight is 2^(scale * (logit - largest))
  double top_p, min_p;
  tide_fault_site fault;
} sample_params;

typedef struct {
  tide_key key;
  uint64_t number;
} sample_stream;

TIDE_INLINE sample_stream sample_stream_of(const sample_params *p, int64_t row) {
  const uint64_t *own = p->key ? &p->key->seed : p->streams + 3 * row;
  sample_stream stream = {{own[0], p->key ? p->key->offset : own[1]}, p->key ? (uint64_t)row : own[2]};
  return stream;
}

TIDE_INLINE void sample_finish(const sample_params *p, int64_t row, int chosen) {
  p->out[row] = chosen;
  if (p->streams) p->streams[3 * row + 1]++;
}

// Random bits for one item of a row's `draw`th draw. A generator's count never reaches the bits that `draw` takes.
TIDE_INLINE tide_bits sample_bits(sample_stream stream, int draw, int item) {
  stream.key.offset += (uint64_t)draw << 54;
  return tide_philox(stream.key, stream.number << 32 | (uint32_t)item, TIDE_PHILOX_ROUNDS);
}
