// The disk cache of compiled kernels. An entry is a cubin followed by its checksum, and is published by a rename, so
// processes can share the folder.
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static path entry_path(XXH128_hash_t key) {
  const char *root = setting("TIDE_CACHE"), *below = "";
  if (!root) root = setting("XDG_CACHE_HOME"), below = "/tide";
  if (!root) root = setting("HOME"), below = "/.cache/tide";
  path entry;
  snprintf(entry.chars, sizeof entry.chars, "%s%s/%016" PRIx64 "%016" PRIx64 ".cubin", root ? root : ".", below,
           key.high64, key.low64);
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

static void make_folders(path entry) {
  for (char *slash = strchr(entry.chars + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(entry.chars, 0777);
    *slash = '/';
  }
}

static bool publish(const path *entry, const char *draft, tide_cubin cubin, XXH64_hash_t sum) {
  FILE *file = fopen(draft, "wb");
  if (!file) return false;
  bool written = fwrite(cubin.data, cubin.bytes, 1, file) == 1 && fwrite(&sum, sizeof sum, 1, file) == 1;
  return fclose(file) == 0 && written && rename(draft, entry->chars) == 0;
}

void tide_cache_write(XXH128_hash_t key, tide_cubin cubin) {
  static bool warned;
  path entry = entry_path(key);
  make_folders(entry);
  char draft[PATH_MAX + 32];
  snprintf(draft, sizeof draft, "%s.%ld", entry.chars, (long)getpid());
  if (publish(&entry, draft, cubin, checksum(key, cubin))) return;
  if (!warned)
    fprintf(stderr, "tide: cannot write %s (%s), so kernels are compiled on every run; set TIDE_CACHE to a folder\n",
            entry.chars, strerror(errno));
  warned = true;
  unlink(draft);
}
