#pragma once
#include "kernels/common/tile_map.h"
#include "kernels/elementwise/params.h"

enum { PRODUCT_ROWS = 128, PRODUCT_DEPTH = 64 }; // of a tile; the depth is in 16-bit units
enum { PATCH = 64 };                             // the side of what one warp of the epilogue takes at a time
enum { PRODUCT_MAX_OPERANDS = 16, PRODUCT_MAX_NUMBERS = 32 };

// How the work falls into groups, each of which is a product of its own.
enum {
  SCHEDULE_PLAIN,
  SCHEDULE_ROW_GROUPS,   // ranges of a's rows, each with its own b
  SCHEDULE_DEPTH_GROUPS, // ranges of the depth, each with its own result
  SCHEDULE_SPLIT,        // likewise, but even and in whole steps
};

enum { GATHER_NONE, GATHER_A, GATHER_B };

// What an operand of the epilogue has a value for; or, from COLUMN_SUMS on, how an output is reduced.
enum { PER_ELEMENT, PER_COLUMN, PER_ROW, PER_TENSOR, COLUMN_SUMS, ROW_SUMS, ROW_MAXIMA, ROW_LOGSUMEXPS };

typedef struct {
  void *data; // for a reduced output, its f32 partial results: [parts,columns] or [parts,rows]
  int64_t group_stride;
  uint32_t row_bytes;     // 32 bits make an address one instruction
  uint32_t rows, columns; // after which an input repeats
} product_operand;

typedef struct {
  struct {
    tile_map a, b[2];
  } term[2];
  int rows, columns, depth, second_depth; // of the first term, and of the second
  int groups, split_depth;
  int band; // the rows of tiles that are taken together
  const int *offsets;
  struct {
    const int *index;
    const char *data;
    uint32_t rows, columns, row_bytes;
  } gathered;
  const float *scales[2]; // of FP8 operands, or NULL
  float *a_sums;          // [groups,tiles across,rows]: partial sums of a's rows
  product_operand operand[PRODUCT_MAX_OPERANDS];
  map_number number[PRODUCT_MAX_NUMBERS];
} product_params;
