// For a plan that fuses dropout with its neighbours: which elements `dropout` would keep.
#include "kernels/random/mask.h"
#include "kernels/elementwise/copy.h"

typedef struct {
  tide_integers shape;
  double probability;
  const tide_tensor *key;
} mask_args;

static void dropout_mask(const mask_args *a, tide_tensor *results) {
  tide_check_shape(a->shape.count, a->shape.at);
  tide_dropout rule = tide_dropout_of(a->probability, a->key);
  results[0] = tide_empty(a->key->device, TIDE_BOOL, a->shape.count, a->shape.at);
  mask_params p = {(uint8_t *)results[0].data, tide_key_of(a->key), tide_count(results), rule.threshold};
  int64_t runs = tide_ceil_div(p.count, MASK_RUN);
  if (a->key->device == TIDE_CUDA)
    tide_launch(&(tide_kernel){"kernels/random/mask.cu", "dropout_mask", .blocks = tide_ceil_div(runs, MASK_THREADS),
                               .threads = MASK_THREADS},
                &p);
  else
    for (int64_t run = 0; run < runs; run++) fill_mask(&p, run);
}
TIDE_OP(dropout_mask, mask_args, TIDE_ARG(shape), TIDE_ARG(probability), TIDE_ARG(key))
