#ifndef TIDE_TILE_MAP_H
#define TIDE_TILE_MAP_H

// What tide_gpu_describe_tiles fills, and Hopper's copy engine reads.
typedef struct {
  char opaque[128];
} __attribute__((aligned(64))) tile_map;

#endif
