// Grouped products through Hopper's matrix kernel, after a pass that does what it leaves out.
#include "kernels/experts/grouped.h"
#include "kernels/matmul/product.h"

static const tide_tensor *given(const tide_tensor *x) { return x->storage ? x : NULL; }

bool tide_grouped_hopper(grouped_product *g) {
  bool outer = !g->weight.storage;
  tide_tensor operands[] = {g->bias.storage ? tide_with_axis(&g->bias, 1) : g->out, g->out};
  tide_product product = {outer ? tide_transpose(&g->left, 0, 1) : g->left,
                          outer ? g->right : tide_transpose(&g->weight, 1, 2),
                          .body = g->p.bias ? "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32))" : NULL,
                          .inputs = g->p.bias != NULL,
                          .outputs = 1,
                          .operands = operands,
                          .added = g->p.adds,
                          .offsets = &g->offsets,
                          .a_rows = given(&g->left_picks),
                          .b_rows = given(&g->right_picks)};
  if (tide_product_obstacle(&product)) return false;
  tide_launch(&(tide_kernel){"kernels/experts/screen.cu", "screen_groups", .blocks = tide_gpu()->multiprocessors,
                             .threads = SCREEN_THREADS},
              &g->p);
  tide_run_product(&product);
  return true;
}
