// LAPACK's routines from OpenBLAS. They are Fortran's, so all arguments are pointers, followed by the strings' lengths.
#include "kernels/linalg/cpu.h"

#include <stdio.h>

#include "kernels/common/host.h"

typedef void fortran_routine();

static fortran_routine *find(const tide_solver_call *c) {
  static const char *const names[] = {"gesv", "trsm", "geqrf", "orgqr", "gesdd", "syevd"}; // as in tide_routine
  static void *library;
  if (!library)
    library = tide_open_library("libopenblas.so.0", "cannot load OpenBLAS; install the libopenblas0 package");
  char name[16];
  snprintf(name, sizeof name, "%c%s_", c->a.dtype == TIDE_F64 ? 'd' : 's', names[c->routine]);
  return (fortran_routine *)tide_find_symbol(library, name);
}

// With a size of -1, the routines that take `work` only write there how much of it they want.
static void call_one(const tide_solver_call *c, fortran_routine *routine, int64_t index, void *work, int size,
                     int *integers, int integer_count) {
  const size_t letter = 1;
  int m = (int)c->a.shape[2], n = (int)c->a.shape[1], k = (int)c->values.shape[1], columns = (int)c->b.shape[1];
  void *a = tide_batch_entry(&c->a, index), *b = tide_batch_entry(&c->b, index);
  void *values = tide_batch_entry(&c->values, index), *info = tide_batch_entry(&c->info, index);
  const char *triangle = c->upper ? "U" : "L";
  const char *vectors = !c->vectors ? "N" : c->routine == TIDE_SYEVD ? "V" : columns == m ? "A" : "S";
  void *one = c->a.dtype == TIDE_F64 ? (void *)&(double){1} : &(float){1};
  if (c->routine == TIDE_GESV) routine(&n, &columns, a, &n, integers, b, &n, info);
  if (c->routine == TIDE_TRSM)
    routine("L", triangle, "N", c->unit ? "U" : "N", &n, &columns, one, a, &n, b, &n, letter, letter, letter, letter);
  if (c->routine == TIDE_GEQRF) routine(&m, &n, a, &m, values, work, &size, info);
  if (c->routine == TIDE_ORGQR) routine(&m, &n, &k, a, &m, values, work, &size, info);
  if (c->routine == TIDE_GESVD)
    routine(vectors, &m, &n, a, &m, values, b, &m, tide_batch_entry(&c->right, index), &n, work, &size, integers, info,
            letter);
  if (c->routine == TIDE_SYEVD)
    routine(vectors, triangle, &n, a, &n, values, work, &size, integers, &integer_count, info, letter, letter);
}

void tide_cpu_solver(const tide_solver_call *c) {
  fortran_routine *routine = find(c);
  tide_tensor integers = tide_empty(TIDE_CPU, TIDE_I32, TIDE_SHAPE(8 * c->a.shape[1])); // enough for any of them
  tide_tensor work = tide_empty(TIDE_CPU, c->a.dtype, TIDE_SHAPE(1));
  if (c->values.storage) {
    call_one(c, routine, 0, work.data, -1, (int *)integers.data, -1);
    work = tide_empty(TIDE_CPU, work.dtype, TIDE_SHAPE((int64_t)(tide_read(&work, 0) * 1.001) + 1)); // f32 rounds it
  }
  for (int64_t i = 0; i < c->a.shape[0]; i++)
    call_one(c, routine, i, work.data, (int)work.shape[0], (int *)integers.data, (int)integers.shape[0]);
}
