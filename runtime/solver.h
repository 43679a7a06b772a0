// A call of one of LAPACK's routines on a batch of matrices, as OpenBLAS and cuSOLVER both take it.
#pragma once
#include "runtime/tensor.h"

typedef enum {
  TIDE_GESV,  // a becomes its LU factors, and b the solution
  TIDE_TRSM,  // b becomes the solution for a triangular a
  TIDE_GEQRF, // a becomes R and Householder vectors, whose scales go in values
  TIDE_ORGQR, // from those, a becomes Q
  TIDE_GESVD, // of an a that is no wider than tall: values, U in b, and V^T in right
  TIDE_SYEVD, // values, and a becomes the eigenvectors
} tide_routine;

// All are contiguous, in f32 or f64, and matrices are stored by columns: [batches,columns,rows].
typedef struct {
  tide_routine routine;
  tide_tensor a, b, right, values;
  tide_tensor info;           // i32 [batches]; above 0 where an iteration did not converge
  tide_tensor a_list, b_list; // i64 [batches]: the matrices' addresses, for the GPU to solve all in one call
  bool upper, unit, vectors;  // a's triangle; whether its diagonal counts as 1; whether more than values is wanted
} tide_solver_call;

// Where one entry of a batch starts; NULL for no tensor.
static inline void *tide_batch_entry(const tide_tensor *x, int64_t index) {
  return x->storage ? tide_element(x, index * x->stride[0]) : NULL;
}

void tide_gpu_solver(const tide_solver_call *call); // GESVD and SYEVD wait for the GPU, so no graph can record them
