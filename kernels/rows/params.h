#ifndef TIDE_ROWS_PARAMS_H
#define TIDE_ROWS_PARAMS_H

#include "kernels/common/shared.h"

// How an operand lies along a row.
enum {
  ROWS_DENSE,    // in aligned vectors
  ROWS_STRIDED,  // anyhow
  ROWS_REPEATED, // with one value for each run of the innermost axis
  ROWS_SINGLE,   // with one value for the row
  ROWS_SUMMED,   // an output of [teams,length], in which each team leaves the sum of its rows
};
enum { ROWS_TOTAL_BYTES = 48 }; // room for any of totals.cuh

// The kernel's parameters are this, the size of each axis, each operand's address and strides, and the numbers.
typedef struct {
  int64_t rows, length;
  int64_t groups;                // the blocks that share out the rows
  int64_t pieces, piece_vectors; // of a row
  int64_t stage;                 // the pass that this launch makes, if there are several pieces
  char *totals;                  // of the pieces: [reductions,rows,pieces]
} rows_range;

#endif
