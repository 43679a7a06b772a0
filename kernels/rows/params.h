#pragma once
#include "kernels/common/divisor.h"

// How the elements of an operand's vector lie.
enum {
  ROWS_DENSE,    // side by side, and aligned
  ROWS_STRIDED,  // anyhow
  ROWS_REPEATED, // at one address
  ROWS_SUMMED,   // in an output of [groups,length], where each block leaves the sum of its rows
};
enum { ROWS_TOTAL_BYTES = 40 }; // room for any of totals.cuh

// The kernel's parameters are this, the size of each axis, each operand's address and strides, and the numbers.
typedef struct {
  int64_t length;                // of a row, in elements
  int64_t rows, vectors;         // how many teams have work, and how many loads make up a team's
  int64_t groups;                // the blocks that share out the rows
  int64_t pieces, piece_vectors; // of a row
  int64_t stage;                 // the pass that this launch makes, if there are several pieces
  char *totals;                  // of the pieces, for each reduction
} rows_range;
