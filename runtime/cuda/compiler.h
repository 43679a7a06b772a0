// From a kernel's description to machine code, through the disk cache.
#pragma once
#include <xxhash.h>

#include "runtime/gpu.h"

typedef struct {
  char *data; // scratch memory of the running op
  size_t bytes;
} tide_cubin;

const tide_cubin *tide_compile(const tide_kernel *kernels, int count); // in parallel

tide_cubin tide_cache_read(XXH128_hash_t key); // NULL data if the entry is missing or damaged
void tide_cache_write(XXH128_hash_t key, tide_cubin cubin);
