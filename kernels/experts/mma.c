// Launches mma.cu, on copies of the operands that it cannot read in vectors.
#include "kernels/common/tiles.h"
#include "kernels/experts/grouped.h"

static tide_strided in_vectors(const tide_tensor *x) {
  tide_tensor heads = *x;
  while (heads.rank < 4) heads = tide_with_axis(&heads, 0);
  heads = tide_in_vectors(&heads, TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype));
  return (tide_strided){heads.data, {heads.stride[1], heads.stride[2], 1}};
}

static void point_at(grouped_rows *rows, const tide_tensor *x) {
  tide_strided matrix = in_vectors(x);
  rows->data = matrix.data, rows->stride = matrix.stride[1];
}

void tide_grouped_mma(grouped_product *g) {
  grouped_params *p = &g->p;
  bool outer = !g->weight.storage, transposed = !outer && g->weight.stride[1] == 1 && g->weight.stride[2] != 1;
  point_at(&p->left, &g->left);
  if (outer) {
    point_at(&p->right, &g->right);
  } else if (transposed) {
    tide_tensor stored = tide_transpose(&g->weight, 1, 2);
    p->weight = in_vectors(&stored);
    p->weight.stride[2] = p->weight.stride[1], p->weight.stride[1] = 1;
  } else {
    p->weight = in_vectors(&g->weight);
  }
  int64_t down =
      outer ? p->groups.count * tide_ceil_div(p->left.width, GROUPED_TILE) : tide_tile_count(&p->groups, GROUPED_TILE);
  tide_kernel kernel = {"kernels/experts/mma.cu",
                        "grouped_product",
                        {TIDE_TYPE("T", g->left.dtype), TIDE_INT("WARPS", GROUPED_WARPS), TIDE_INT("OUTER", outer),
                         TIDE_INT("TRANSPOSED", transposed)},
                        .blocks = down * tide_ceil_div(p->columns, GROUPED_TILE),
                        .threads = GROUPED_WARPS * TIDE_WARP};
  tide_give_shared(&kernel, 4 * tide_tile_bytes(GROUPED_TILE, GROUPED_DEPTH_BYTES, 1));
  tide_launch(&kernel, p);
}
