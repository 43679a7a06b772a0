// Each packed token's place in its own sequence.
#include "kernels/common/host.h"
#include "kernels/packed_positions/params.h"

typedef struct {
  const tide_tensor *offsets, *start;
  int64_t total, context;
} positions_args;

tide_tensor tide_packed_positions(const tide_tensor *offsets, int64_t total, const tide_tensor *start,
                                  int64_t context) {
  if (total < 0 || total > INT32_MAX) tide_fail("total must be from 0 to 2^31 - 1, got %" PRId64, total);
  if (context < 1) tide_fail("context must be at least 1, got %" PRId64, context);
  tide_sequences packed = tide_sequences_of(1, total, offsets, NULL);
  tide_tensor positions = tide_empty(offsets->device, TIDE_I32, 1, &total);
  positions_params p = {
      packed, tide_counts(start, "start", packed.count), (int32_t *)positions.data, context,
      tide_fault_site_for(offsets->device, "a sequence has %lld tokens, more than the context of %lld")};
  int64_t items = tide_max(total, packed.count + 1);
  if (offsets->device == TIDE_CPU) {
    for (int64_t item = 0; item < items; item++) find_position(&p, item);
  } else {
    tide_kernel kernel = {"kernels/packed_positions/packed_positions.cu", "packed_positions",
                          .blocks = tide_ceil_div(items, POSITIONS_THREADS), .threads = POSITIONS_THREADS};
    tide_launch(&kernel, &p);
  }
  return positions;
}

static void packed_positions(const positions_args *a, tide_tensor *results) {
  results[0] = tide_packed_positions(a->offsets, a->total, a->start, a->context);
}
TIDE_OP(packed_positions, positions_args, TIDE_ARG(offsets), TIDE_ARG(total), TIDE_OPTION(start),
        TIDE_OPTION(context, .fallback = INT32_MAX))
