// One GPU kernel for elementwise work around reductions of rows. It serves library ops and fused functions alike.
#pragma once
#include "kernels/elementwise/elementwise.h"

enum { ROWS_MAX_OPERANDS = MAP_MAX_OPERANDS };

typedef struct {
  const char *entry, *body; // as rows.cu describes; like the defines, they must last
  const tide_define *defines;
  int reductions, rounds, last_pass;
  int operations;                 // on each element, roughly
  bool light_along, light_across; // whether 64 registers are plenty, with vectors along the rows and across them
  tide_integers shape;
  unsigned row_axes; // a bit for each axis of the shape that belongs to the row
  int inputs, outputs, numbers;
  // The inputs broadcast to the shape. Each output has that shape, or size 1 along the whole row.
  tide_tensor *operands;
  const map_number *number;
  // A bit for each output that is to be summed over the rows. It is not written, but replaced by partial sums, of
  // [1,parts,its elements].
  unsigned summed;
} row_map;

void tide_map_rows(const row_map *map);
