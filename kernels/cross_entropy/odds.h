// The gradient of a chunk's logits with no pass over them, for bf16 on Hopper. odds.cu describes it.
#pragma once
#include "kernels/common/host.h"
#include "kernels/cross_entropy/params.h"

typedef struct {
  tide_tensor scales;   // f32 [all rows,1]: the gradient of a row of logits is its odds times this
  tide_tensor scaled_x; // [1,chunk,width]
  tide_tensor redone, ids, shifts, target_slopes, sums, offsets;
  const char *curve, *numbers;
} tide_odds;

// Its tensors have no storage if the method does not apply, or would be slower. The texts may be NULL.
tide_odds tide_start_odds(const tide_tensor *x, const tide_tensor *weight, int64_t chunk, const char *curve,
                          const char *numbers);

// Fills loss->logits and loss->statistics from x [1,rows,width], which starts at row `first`, and weight
// [1,padded classes,width].
void tide_find_odds(const tide_odds *odds, int64_t first, const tide_tensor *x, const tide_tensor *weight,
                    const tide_tensor *logits, tide_dtype target_dtype, const cross_entropy_params *loss);
