#include "kernels/common/tile_map.h"

#include "runtime/gpu.h"

void tide_map_tiles(tile_map *map, const char *data, int64_t shift_bytes, const int64_t sizes[5],
                    const int64_t stride_bytes[4], int box_rows) {
  tide_gpu_describe_tiles(map->shifted, data - shift_bytes, sizes, stride_bytes, box_rows);
  tide_gpu_describe_tiles(map->unshifted, data, sizes, stride_bytes, box_rows);
  map->columns = (int)sizes[0], map->rows = (int)sizes[1];
}
