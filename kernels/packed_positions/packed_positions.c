// Each packed token's place in its own sequence.
#include "kernels/common/host.h"
#include "kernels/packed_positions/params.h"

typedef struct {
  const tide_tensor *offsets;
  int64_t total, context;
} positions_args;

static void packed_positions(const positions_args *a, tide_tensor *results) {
  const tide_tensor *offsets = a->offsets;
  tide_check_dtype(offsets, "offsets", TIDE_I32);
  if (offsets->rank != 1 || offsets->shape[0] == 0)
    tide_fail("offsets must be [sequences+1], got %s", TIDE_SHAPE_TEXT(offsets));
  if (a->total < 0 || a->total > INT32_MAX) tide_fail("total must be from 0 to 2^31 - 1, got %" PRId64, a->total);
  if (a->context < 1) tide_fail("context must be at least 1, got %" PRId64, a->context);
  results[0] = tide_empty(offsets->device, TIDE_I32, 1, &a->total);
  positions_params p = {
      .offsets = tide_strided_of(offsets),
      .positions = (int32_t *)results[0].data,
      .sequences = offsets->shape[0] - 1,
      .total = a->total,
      .context = a->context,
      .too_long = tide_fault_site_for(offsets->device, "a sequence has %lld tokens, more than the context of %lld")};
  if (offsets->device == TIDE_CPU) {
    for (int64_t row = 0; row < p.total; row++) find_position(&p, row);
  } else if (p.total > 0) {
    tide_kernel kernel = {"kernels/packed_positions/packed_positions.cu", "packed_positions",
                          .blocks = tide_ceil_div(p.total, POSITIONS_THREADS), .threads = POSITIONS_THREADS};
    tide_launch(&kernel, &p);
  }
}
TIDE_OP(packed_positions, positions_args, TIDE_ARG(offsets), TIDE_ARG(total),
        TIDE_OPTION(context, .fallback = INT32_MAX))
