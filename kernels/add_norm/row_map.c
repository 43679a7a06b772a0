// Checks input_rows and output_rows ahead of the main kernels, which then trust every entry and need no atomics.
#include "kernels/add_norm/row_map.h"

#include "kernels/add_norm/add_norm.h"

static const struct {
  const char *outside, *repeated;
} complaints[] = {
    [ADD_NORM_INPUT_MAP] = {"input_rows has %lld, but x has %lld rows; entries count from 0, and -1 is for none",
                            "input_rows names row %lld more than once; each of x's %lld rows can be used only once"},
    [ADD_NORM_OUTPUT_MAP] = {
        "output_rows has %lld, but y has %lld rows; entries count from 0, and -1 is for none",
        "output_rows names row %lld more than once; each of y's %lld rows can be written only once"}};

static void launch(const char *entry, int64_t threads, tide_dtype dtype, const row_map_params *p) {
  tide_kernel kernel = {"kernels/add_norm/row_map.cu",
                        entry,
                        {TIDE_TYPE("X", dtype), TIDE_INT("THREADS", TIDE_THREADS)},
                        .blocks = tide_ceil_div(threads, TIDE_THREADS),
                        .threads = TIDE_THREADS};
  tide_launch(&kernel, p);
}

tide_tensor tide_add_norm_row_map(add_norm_map which, const tide_tensor *map, const tide_tensor *target, bool clear) {
  tide_tensor checked = tide_clone(map, TIDE_I64);
  tide_tensor claimed = tide_zeros(map->device, TIDE_I32, TIDE_SHAPE(target->shape[0]));
  row_map_params p = {(int64_t *)checked.data,
                      (int *)claimed.data,
                      target->data,
                      tide_count(map),
                      target->shape[0],
                      target->shape[1],
                      tide_fault_site_for(map->device, complaints[which].outside),
                      tide_fault_site_for(map->device, complaints[which].repeated)};
  if (map->device == TIDE_CUDA) {
    launch("claim_rows", p.entries, target->dtype, &p);
    if (clear) launch("clear_unclaimed_rows", p.rows * TIDE_WARP, target->dtype, &p);
    return checked;
  }
  for (int64_t entry = 0; entry < p.entries; entry++) claim_row(&p, entry);
  size_t row_bytes = (size_t)(p.columns * tide_dtype_size(target->dtype));
  for (int64_t row = 0; clear && row_bytes > 0 && row < p.rows; row++)
    if (!p.claimed[row]) memset(tide_element(target, row * p.columns), 0, row_bytes);
  return checked;
}
