#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for dladdr
#include "runtime/ranks.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "runtime/device.h"
#include "runtime/storage.h"

#define QUOTE(name) #name
#define NAME_OF(macro) QUOTE(macro)

// A program that a rank starts inherits the launcher's variables, but is no rank.
static const char ALONE[] = "TIDE_ALONE";

static tide_place place;
static const tide_mpi *mpi;
static void (*cleanup_first)(void);

static int variable(const char *name) {
  const char *text = getenv(name);
  long value = text ? strtol(text, NULL, 10) : 0;
  return value > 0 && value <= INT_MAX ? (int)value : 0;
}

const tide_place *tide_launched_as(void) {
  static const char *const launchers[][3] = {
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"}, // MPICH and its kin
  };
  if (place.size) return &place;
  // mpirun may start its daemons by srun, and then the ranks have both sets of variables.
  const char *const *names = launchers[getenv(launchers[0][1]) ? 0 : getenv(launchers[2][2]) ? 2 : 1];
  place = (tide_place){variable(names[0]), variable(names[1]), variable(names[2])};
  if (place.size <= 1 || getenv(ALONE)) place.rank = 0, place.size = 1;
  return &place;
}

// The program, or the library or Lua module, that this code is in.
static bool find_own_file(char path[PATH_MAX]) {
  Dl_info own, program;
  dladdr(&place, &own);
  dladdr((void *)getauxval(AT_PHDR), &program); // NOLINT(performance-no-int-to-ptr)
  return realpath(own.dli_fbase == program.dli_fbase ? "/proc/self/exe" : own.dli_fname, path) != NULL;
}

static const tide_mpi *load_plugin(void) {
  // Beside a copied program; in the build folder; installed.
  static const char *const folders[] = {".", "runtime/mpi", "../lib/tide"};
  char own[PATH_MAX], path[PATH_MAX + 32];
  if (!find_own_file(own)) tide_fail("cannot find the folder that tide is in");
  *strrchr(own, '/') = '\0';
  for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
    snprintf(path, sizeof path, "%s/%s/tide_mpi.so", own, folders[i]);
    if (access(path, F_OK) != 0) continue;
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); // MPI's own plug-ins look for its symbols
    if (!library) tide_fail("cannot load the MPI plug-in; build tide again on this machine (%s)", dlerror());
    return tide_find_symbol(library, NAME_OF(TIDE_MPI_PLUGIN));
  }
  tide_fail("tide was started as %d ranks, but its MPI plug-in, tide_mpi.so, is not in %s or in ../lib/tide from "
            "there; install MPI (on Debian, libopenmpi-dev) and build tide again",
            place.size, own);
}

static void leave_on_exit(int status, void *unused) {
  (void)unused;
  if (mpi && status != 0) fprintf(stderr, "tide: rank %d: exit with status %d\n", place.rank, status);
  tide_leave_ranks(status);
}

const tide_place *tide_join_ranks(void) {
  static int found_size;
  if (tide_launched_as()->size == 1) return &place;
  if (!found_size) {
    const tide_mpi *plugin = load_plugin();
    setenv(ALONE, "1", true);
    int rank = 0;
    plugin->start(&rank, &found_size);
    if (found_size == place.size) place.rank = rank, mpi = plugin;
    on_exit(leave_on_exit, NULL);
  }
  if (found_size != place.size)
    tide_fail("the launcher started %d ranks, but MPI sees %d; use the mpirun of the MPI that tide was built with",
              place.size, found_size);
  return &place;
}

void tide_mpi_transfer(const tide_transfer *transfer) {
  if (!mpi) tide_fail("this rank has left the job");
  mpi->transfer(transfer);
}

void tide_agree(const char *action, uint64_t digest) {
  if (tide_join_ranks()->size == 1) return;
  struct intent {
    char action[120];
    uint64_t digest;
  } *all = tide_scratch((size_t)place.size * sizeof *all);
  all[place.rank] = (struct intent){.digest = digest};
  snprintf(all[place.rank].action, sizeof all->action, "%s", action);
  tide_mpi_transfer(&(tide_transfer){TIDE_ALL_GATHER, TIDE_U8, (char *)all, sizeof *all});
  for (int rank = 1; rank < place.size; rank++) {
    if (strcmp(all->action, all[rank].action) != 0)
      tide_fail("the ranks are out of step: rank 0 is at %s, but rank %d is at %s", all->action, rank,
                all[rank].action);
    if (all->digest != all[rank].digest)
      tide_fail("the ranks are out of step: ranks 0 and %d are both at %s, but with other tensors", rank, all->action);
  }
}

void tide_before_leaving(void (*cleanup)(void)) {
  cleanup_first = cleanup;
  on_exit(leave_on_exit, NULL);
}

static void end_together(void *unused) {
  (void)unused;
  tide_agree("the end of its script", 0);
  if (cleanup_first) cleanup_first();
}

void tide_leave_ranks(int status) {
  if (!mpi) return;
  fflush(NULL);
  tide_collector = NULL; // Lua may be closed
  const char *failure = status == 0 ? tide_protect("exit", end_together, NULL) : NULL;
  if (failure) fprintf(stderr, "tide: rank %d: %s\n", place.rank, failure);
  const tide_mpi *plugin = mpi;
  mpi = NULL;
  plugin->end(failure ? EXIT_FAILURE : status);
}
