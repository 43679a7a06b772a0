// The processes of one job, as mpirun starts them.
#pragma once
#include "runtime/mpi/plugin.h"

typedef struct {
  int rank, size, local_rank;
} tide_place;

const tide_place *tide_launched_as(void); // from the launcher's variables; it loads nothing, and never fails
const tide_place *tide_join_ranks(void);  // starts MPI, if there is more than one rank
// With status 0, waits for the other ranks to end too. With any other, or if they do not, ends them all.
void tide_leave_ranks(int status);
// Has `cleanup`, which may fail, run on leaving, and leaves before the exit handlers of the libraries loaded so far.
void tide_before_leaving(void (*cleanup)(void));

// Every rank says what it is about to do, and all fail unless it is the same. So a rank that strays or ends early
// causes an error, not a hang. The digest stands for the details that the text leaves out.
void tide_agree(const char *action, uint64_t digest);
void tide_mpi_transfer(const tide_transfer *transfer);

// runtime/cuda/nccl.c. The transfers follow the GPU's work so far, and run beside its later work until they are
// awaited. Their memory must stay until then.
void tide_nccl_start(const tide_transfer *transfers, int64_t count, uint64_t digest);
void tide_nccl_await(void); // makes the GPU wait, not the host
// Fails once a link has broken, and from then on. The transfers were cut off, so call it after every wait for the GPU.
void tide_nccl_check(void);
