// The gradient of a chunk's logits with no pass over them, for bf16 on Hopper. odds.cu describes it.
#pragma once
#include "kernels/common/host.h"
#include "kernels/cross_entropy/params.h"

typedef struct {
  tide_tensor scales;   // f32 [rows,1]: the gradient of a row of logits is its odds times this
  tide_tensor scaled_x; // [1,rows,width]
  tide_tensor redone;   // bool [rows,1]: the row holds its logits, and has no statistics yet
  tide_tensor ids, target_logits, sums, offsets;
} tide_odds;

// For chunks of up to `rows` rows. Its tensors have no storage if the method does not apply, or would be slower.
tide_odds tide_start_odds(const tide_tensor *x, const tide_tensor *weight, int64_t rows);

// Fills loss->logits and loss->statistics from x [1,rows,width] and weight [1,padded classes,width].
void tide_find_odds(const tide_odds *odds, const tide_tensor *x, const tide_tensor *weight, const tide_tensor *logits,
                    tide_dtype target_dtype, const cross_entropy_params *loss);
