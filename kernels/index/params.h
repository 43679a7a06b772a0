#ifndef TIDE_INDEX_PARAMS_H
#define TIDE_INDEX_PARAMS_H

#include "kernels/common/shared.h"

// Entry [i,j,k] of `listed` pairs with entry [i,index[i,j,k],k] of `table`.
typedef struct {
  tide_strided table, listed, index;
  int64_t before, count, after, limit;
  int64_t partitions; // a deterministic scatter gives each column of the table to this many threads
  tide_fault_site fault;
} index_params;

#endif
