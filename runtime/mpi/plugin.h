// What tide asks of MPI, with no MPI type in sight. NCCL is given the same transfers.
#pragma once
#include "runtime/tide.h"

typedef enum { TIDE_BROADCAST, TIDE_REDUCE, TIDE_ALL_REDUCE, TIDE_ALL_GATHER, TIDE_REDUCE_SCATTER } tide_collective;
typedef enum { TIDE_RANKS_SUM, TIDE_RANKS_MAX, TIDE_RANKS_MIN } tide_combiner;

// Works in place. To gather or scatter, `data` holds `count` elements for each rank, and a rank's own are in its place.
typedef struct {
  tide_collective kind;
  tide_dtype dtype; // u8 for what is only copied; else i32, i64, f32 or f64
  char *data;
  int64_t count;
  int root;
  tide_combiner combiner;
} tide_transfer;

// An error in MPI ends the job, as is its default.
typedef struct {
  void (*start)(int *rank, int *size);
  void (*transfer)(const tide_transfer *transfer);
  void (*end)(int status); // any but 0 ends every rank
} tide_mpi;

#define TIDE_MPI_PLUGIN tide_mpi_1 // the number is the version of this file
extern const tide_mpi TIDE_MPI_PLUGIN;
