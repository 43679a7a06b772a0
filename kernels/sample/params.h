#pragma once
#include "kernels/common/philox.h"

typedef struct {
  tide_strided logits; // [rows,classes], with dense rows
  int64_t *out;
  const tide_key *key;
  int64_t rows;
  int classes, top_k; // top_k is at most classes
  double scale;       // a logit's weight is 2^(scale * (logit - largest))
  double top_p;
  tide_fault_site fault;
} sample_params;

// Random bits for one item of a row's `draw`th draw. A generator's count never reaches the bits that `draw` takes.
TIDE_INLINE tide_bits sample_bits(tide_key key, int64_t row, int draw, int item) {
  key.offset += (uint64_t)draw << 54;
  return tide_philox(key, (uint64_t)row << 32 | (uint32_t)item, TIDE_PHILOX_ROUNDS);
}
