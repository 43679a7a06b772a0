// The only code that is linked with MPI.
#include "runtime/mpi/plugin.h"

#include <mpi.h>

#include "runtime/dtype.h"

enum { PIECE = 1 << 24 }; // elements in one call: MPI counts in ints, and copies what it reduces

static int own_rank, ranks;

static void start(int *rank, int *size) {
  int provided = 0;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  *rank = own_rank, *size = ranks;
}

static void in_pieces(const tide_transfer *t, tide_collective kind, char *data, int root) {
  MPI_Datatype types[TIDE_DTYPE_COUNT] = {[TIDE_U8] = MPI_BYTE,
                                          [TIDE_I32] = MPI_INT32_T,
                                          [TIDE_I64] = MPI_INT64_T,
                                          [TIDE_F32] = MPI_FLOAT,
                                          [TIDE_F64] = MPI_DOUBLE};
  MPI_Datatype type = types[t->dtype];
  MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_MIN}[t->combiner];
  for (int64_t done = 0; done < t->count; done += PIECE) {
    int count = t->count - done < PIECE ? (int)(t->count - done) : PIECE;
    char *piece = data + done * tide_dtype_size(t->dtype);
    if (kind == TIDE_BROADCAST)
      MPI_Bcast(piece, count, type, root, MPI_COMM_WORLD);
    else if (kind == TIDE_ALL_REDUCE)
      MPI_Allreduce(MPI_IN_PLACE, piece, count, type, op, MPI_COMM_WORLD);
    else if (root == own_rank)
      MPI_Reduce(MPI_IN_PLACE, piece, count, type, op, root, MPI_COMM_WORLD);
    else
      MPI_Reduce(piece, NULL, count, type, op, root, MPI_COMM_WORLD);
  }
}

static void transfer(const tide_transfer *t) {
  if (t->kind == TIDE_ALL_GATHER && t->count <= PIECE / ranks) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, t->data, (int)t->count, MPI_BYTE, MPI_COMM_WORLD);
  } else if (t->kind == TIDE_ALL_GATHER || t->kind == TIDE_REDUCE_SCATTER) {
    tide_collective kind = t->kind == TIDE_ALL_GATHER ? TIDE_BROADCAST : TIDE_REDUCE;
    for (int root = 0; root < ranks; root++)
      in_pieces(t, kind, t->data + root * t->count * tide_dtype_size(t->dtype), root);
  } else {
    in_pieces(t, t->kind, t->data, t->root);
  }
}

static void end(int status) {
  if (status == 0)
    MPI_Finalize();
  else
    MPI_Abort(MPI_COMM_WORLD, status);
}

const tide_mpi TIDE_MPI_PLUGIN = {start, transfer, end};
