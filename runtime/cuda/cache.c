// The disk cache of compiled kernels. An entry is a cubin followed by its checksum, and is published by a rename, so
// processes can share the folder.
#include "runtime/cuda/cache.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/cuda/compiler.h"
#include "runtime/storage.h"

typedef struct {
  char chars[PATH_MAX];
} path;

static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value && value[0] ? value : NULL;
}

const char *tide_cache_folder(void) {
  static char folder[PATH_MAX - 64]; // leaves room for an entry's name
  const char *root = setting("TIDE_CACHE"), *below = "";
  if (!root) root = setting("XDG_CACHE_HOME"), below = "/tide";
  if (!root) root = setting("HOME"), below = "/.cache/tide";
  snprintf(folder, sizeof folder, "%s%s", root ? root : ".", below);
  return folder;
}

static path entry_path(XXH128_hash_t key) {
  path entry;
  snprintf(entry.chars, sizeof entry.chars, "%s/%016" PRIx64 "%016" PRIx64 ".cubin", tide_cache_folder(), key.high64,
           key.low64);
  return entry;
}

static XXH64_hash_t checksum(XXH128_hash_t key, tide_cubin cubin) {
  return XXH3_64bits_withSeed(cubin.data, cubin.bytes, key.low64);
}

tide_cubin tide_cache_read(XXH128_hash_t key) {
  path entry = entry_path(key);
  struct stat status;
  XXH64_hash_t stored = 0;
  if (stat(entry.chars, &status) != 0 || status.st_size <= (off_t)sizeof stored) return (tide_cubin){0};
  tide_cubin cubin = {.bytes = (size_t)status.st_size - sizeof stored};
  cubin.data = tide_scratch(cubin.bytes);
  FILE *file = fopen(entry.chars, "rb");
  if (!file) return (tide_cubin){0};
  bool whole = fread(cubin.data, cubin.bytes, 1, file) == 1 && fread(&stored, sizeof stored, 1, file) == 1;
  fclose(file);
  return whole && stored == checksum(key, cubin) ? cubin : (tide_cubin){0};
}

static bool make_folders(path entry) {
  for (char *slash = strchr(entry.chars + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    if (access(entry.chars, F_OK) != 0 && mkdir(entry.chars, 0777) != 0 && errno != EEXIST) return false;
    *slash = '/';
  }
  return true;
}

static bool publish(const path *entry, const char *draft, tide_cubin cubin, XXH64_hash_t sum) {
  struct rlimit limit; // writing past it would end the process
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && cubin.bytes + sizeof sum > limit.rlim_cur) return errno = EFBIG, false;
  FILE *file = fopen(draft, "wb");
  if (!file) return false;
  bool written = fwrite(cubin.data, cubin.bytes, 1, file) == 1 && fwrite(&sum, sizeof sum, 1, file) == 1;
  return fclose(file) == 0 && written && rename(draft, entry->chars) == 0;
}

// Gives NULL, or what is wrong and how to fix it.
static const char *store(XXH128_hash_t key, tide_cubin cubin) {
  static char problem[PATH_MAX + 256];
  path entry = entry_path(key);
  char draft[PATH_MAX + 32];
  snprintf(draft, sizeof draft, "%s.%ld", entry.chars, (long)getpid());
  if (make_folders(entry) && publish(&entry, draft, cubin, checksum(key, cubin))) return NULL;
  int cause = errno;
  bool full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  snprintf(problem, sizeof problem,
           "cannot write to the kernel cache %s (%s), so kernels are compiled on every run; %s, or set TIDE_CACHE to "
           "another folder",
           tide_cache_folder(), strerror(cause), full ? "it is full: make room" : "make it a writable folder");
  unlink(draft);
  return problem;
}

void tide_cache_write(XXH128_hash_t key, tide_cubin cubin) {
  static bool warned;
  const char *problem = store(key, cubin);
  if (problem && !warned) fprintf(stderr, "tide: %s\n", problem);
  warned |= problem != NULL;
}

const char *tide_cache_problem(void) {
  static char trial[256 << 10]; // as large as a large kernel
  XXH128_hash_t key = {0};
  const char *problem = store(key, (tide_cubin){trial, sizeof trial});
  path entry = entry_path(key);
  unlink(entry.chars);
  return problem;
}
