#ifndef TIDE_REDUCE_PARAMS_H
#define TIDE_REDUCE_PARAMS_H

#include "kernels/common/shared.h"

enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, REDUCE_SQUARES };
enum { REDUCE_THREADS = 256 };

// [before,length,after] to [before,pieces,after], each piece standing for `piece_length` entries.
typedef struct {
  tide_strided x;
  const int64_t *x_indices; // where x's entries came from, if x is the pieces of an earlier pass
  const double *centres;    // [before,after]: subtracted from the entries, if given
  void *values;
  int64_t *indices;
  int64_t before, length, after, pieces, piece_length;
  double divisor;
  int lanes, accumulate, root;
} reduce_params;

// Whether value a at index i beats b at j as a maximum or minimum. NaN beats all numbers, and the first wins a tie.
#define REDUCE_BEATS(kind, a, i, b, j)                                                                                 \
  ((b) != (b) ? (a) != (a) && (i) < (j)                                                                                \
              : (a) != (a) || ((a) == (b) ? (i) < (j) : ((a) > (b)) == ((kind) == REDUCE_MAX)))

#endif
