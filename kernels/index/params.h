#pragma once
#include "kernels/common/divisor.h"

// Entry [i,j,k] of `listed` pairs with entry [i,index[i,j,k],k] of `table`.
typedef struct {
  tide_strided table, listed, index;
  int64_t limit;                 // the table's rows
  int64_t count, vectors;        // the list's entries, and all threads' work
  tide_divisor columns, entries; // the two inner sides of that work
  tide_strided origins;          // for a deterministic scatter, whose index is sorted: the entry that each came from
  tide_fault_site fault;
} index_params;
