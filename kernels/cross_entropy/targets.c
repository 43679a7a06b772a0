// For a plan that fuses cross-entropy with what makes its logits: the targets as i32, with -1 for rows that do not
// count.
#include "kernels/cross_entropy/targets.h"
#include "kernels/elementwise/copy.h"

typedef struct {
  const tide_tensor *targets;
  int64_t classes, ignore;
} target_args;

static void cross_entropy_forward_ids(const target_args *a, tide_tensor *results) {
  tide_check_ids(a->targets, "targets");
  tide_tensor targets = tide_contiguous(a->targets);
  results[0] = tide_empty_like(&targets, TIDE_I32);
  target_params p = {
      targets.data,
      (int32_t *)results[0].data,
      tide_count(&targets),
      a->classes,
      a->ignore,
      tide_fault_site_for(targets.device, "targets holds %lld, out of range for %lld classes (ids count from 0)")};
  if (targets.device == TIDE_CUDA)
    tide_launch(&(tide_kernel){"kernels/cross_entropy/targets.cu",
                               "check_targets",
                               {TIDE_TYPE("TARGET", targets.dtype)},
                               .blocks = tide_ceil_div(p.count, TARGET_THREADS),
                               .threads = TARGET_THREADS},
                &p);
  else
    for (int64_t i = 0; i < p.count; i++) check_target(&p, i, tide_read_integer(&targets, i));
}
TIDE_OP(cross_entropy_forward_ids, target_args, TIDE_ARG(targets), TIDE_ARG(classes),
        TIDE_OPTIONAL(ignore, .fallback = -100))
