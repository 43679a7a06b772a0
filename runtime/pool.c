// The caching allocator, for host and GPU memory alike. It reserves segments, cuts blocks from them and merges freed
// neighbours. All GPU work is on one stream, so a freed block can be handed out again at once.
//
// A garbage collector sees only small handles, so a cache miss is what sets it off.
#include <stdlib.h>
#include <string.h>

#include "runtime/gpu.h"
#include "runtime/storage.h"

enum {
  MIB = 1 << 20,
  ALIGNMENT = 256,
  SMALL_LIMIT = MIB, // smaller blocks have their own segments, so that they cannot pin a large one
  SMALL_SEGMENT = 2 * MIB,
  LEAST_LARGE_SEGMENT = 16 * MIB,
  LEAST_BYTES_BETWEEN_COLLECTIONS = 16 * MIB,
  BINS_PER_DOUBLING = 4,
  BINS = 64 * BINS_PER_DOUBLING,
  CANDIDATES_PER_BIN = 16,
};

static const double CACHE_SHARE = 0.9; // of the card: past this, the pool grows only once its cache is released

typedef struct tide_pool tide_pool;

struct tide_block {
  char *data;
  size_t bytes;
  tide_pool *pool;
  bool small, used;
  tide_block *before, *after;  // neighbours in the segment
  tide_block *previous, *next; // in the bin, while free
};

struct tide_pool {
  tide_device device;
  size_t reserved;
  tide_block *bins[2][BINS]; // free blocks: large, then small
};

void (*tide_collector)(bool last_resort);
static tide_pool pools[2] = {{.device = TIDE_CPU}, {.device = TIDE_CUDA}};
static tide_memory use[2];
static size_t taken_since_collection[2];

// With TIDE_POOL=off each block is an allocation of its exact size, so that memory checkers see its ends.
static bool exact_blocks(void) {
  static int exact = -1;
  if (exact < 0) {
    const char *setting = getenv("TIDE_POOL");
    exact = setting && strcmp(setting, "off") == 0;
  }
  return exact;
}

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static int bin_of(size_t bytes) {
  if (bytes < BINS_PER_DOUBLING) return 0;
  int doubling = 63 - __builtin_clzll(bytes);
  return doubling * BINS_PER_DOUBLING + (int)((bytes >> (doubling - 2)) % BINS_PER_DOUBLING);
}

static void enter_bin(tide_block *block) {
  tide_block **bin = &block->pool->bins[block->small][bin_of(block->bytes)];
  block->previous = NULL;
  block->next = *bin;
  if (*bin) (*bin)->previous = block;
  *bin = block;
}

static void leave_bin(tide_block *block) {
  if (block->next) block->next->previous = block->previous;
  *(block->previous ? &block->previous->next : &block->pool->bins[block->small][bin_of(block->bytes)]) = block->next;
}

static tide_block *best_fit(tide_pool *pool, size_t bytes) {
  bool small = bytes < SMALL_LIMIT;
  int last = exact_blocks() ? -1 : bin_of(small ? SMALL_SEGMENT : pool->reserved);
  for (int bin = bin_of(bytes); bin <= last; bin++) {
    tide_block *best = NULL, *block = pool->bins[small][bin];
    for (int seen = 0; block && seen < CANDIDATES_PER_BIN; block = block->next, seen++) {
      if (block->bytes == bytes) return block;
      if (block->bytes > bytes && (!best || block->bytes < best->bytes)) best = block;
    }
    if (best) return best;
  }
  return NULL;
}

// Where the GPU shares or pages the host's memory, as on GB10 and WSL2, the driver grants far more than the card has.
static bool card_holds(size_t bytes, double share) {
  size_t size = tide_gpu()->memory_bytes; // 0 when only compiling
  return !size || (double)use[TIDE_CUDA].reserved + (double)bytes <= share * (double)size;
}

// `share` is how much of the card may be reserved afterwards.
static tide_block *reserve_segment(tide_pool *pool, size_t wanted, double share) {
  bool small = wanted < SMALL_LIMIT;
  size_t bytes = round_up(small || wanted > LEAST_LARGE_SEGMENT / 2 ? wanted : LEAST_LARGE_SEGMENT, SMALL_SEGMENT);
  if (exact_blocks()) bytes = wanted;
  void *data = NULL;
  if (pool->device == TIDE_CUDA && card_holds(bytes, share)) data = tide_gpu_reserve(bytes);
  if (pool->device == TIDE_CPU && posix_memalign(&data, ALIGNMENT, bytes) != 0) data = NULL;
  if (!data) return NULL;
  tide_block *block = tide_checked(malloc(sizeof *block));
  *block = (tide_block){.data = data, .bytes = bytes, .pool = pool, .small = small};
  enter_bin(block);
  pool->reserved += bytes;
  tide_memory *memory = &use[pool->device];
  memory->reserved += bytes;
  if (memory->reserved > memory->peak_reserved) memory->peak_reserved = memory->reserved;
  return block;
}

static void release_free_segments(tide_pool *pool) {
  for (int bin = 0; bin < 2 * BINS; bin++) {
    for (tide_block *block = pool->bins[bin / BINS][bin % BINS], *next = NULL; block; block = next) {
      next = block->next;
      if (block->before || block->after) continue;
      leave_bin(block);
      if (pool->device == TIDE_CUDA) tide_gpu_unreserve(block->data);
      if (pool->device == TIDE_CPU) free(block->data);
      pool->reserved -= block->bytes;
      use[pool->device].reserved -= block->bytes;
      free(block);
    }
  }
}

void tide_release_cache(tide_device device) {
  tide_settle_loans();
  if (device == TIDE_CUDA && tide_graph_recording()) return; // freeing waits for the GPU, which would end that
  release_free_segments(&pools[device]);
}

static void collect(tide_device device, bool last_resort) {
  if (!tide_collector) return;
  taken_since_collection[TIDE_CPU] = taken_since_collection[TIDE_CUDA] = 0;
  use[device].collections++;
  tide_collector(last_resort);
}

void tide_reclaim_gpu_memory(void) {
  collect(TIDE_CUDA, true);
  tide_release_cache(TIDE_CUDA);
}

static bool collection_is_due(const tide_pool *pool) {
  size_t taken = taken_since_collection[pool->device];
  return taken >= LEAST_BYTES_BETWEEN_COLLECTIONS && taken >= pool->reserved / 10;
}

void tide_count_borrowed(tide_device device, size_t bytes) {
  if (collection_is_due(&pools[device])) collect(device, false);
  taken_since_collection[device] += bytes;
}

static tide_block *serve_miss(tide_pool *pool, size_t bytes) {
  tide_device device = pool->device;
  tide_block *block = NULL;
  if (collection_is_due(pool)) {
    collect(device, false);
    if ((block = best_fit(pool, bytes))) return block;
  }
  // The host overcommits, so a failed reservation cannot be relied on to trim its cache.
  if (device == TIDE_CPU || exact_blocks()) tide_release_cache(device);
  if ((block = reserve_segment(pool, bytes, CACHE_SHARE))) return block;

  collect(device, true);
  if ((block = best_fit(pool, bytes))) return block;
  tide_release_cache(device);
  if ((block = reserve_segment(pool, bytes, 1))) return block;
  tide_fail("out of memory on %s: asked for %.1f MiB, with %.1f MiB in tensors and %.1f MiB reserved",
            tide_device_names[device], (double)bytes / MIB, (double)use[device].live / MIB,
            (double)use[device].reserved / MIB);
}

static void split(tide_block *block, size_t bytes) {
  if (block->bytes - bytes < (block->small ? ALIGNMENT : SMALL_LIMIT)) return;
  tide_block *rest = malloc(sizeof *rest);
  if (!rest) return;
  *rest = *block;
  rest->data += bytes;
  rest->bytes -= bytes;
  rest->before = block;
  if (rest->after) rest->after->before = rest;
  block->after = rest;
  block->bytes = bytes;
  enter_bin(rest);
}

tide_block *tide_block_take(tide_device device, size_t bytes, char **data) {
  tide_pool *pool = &pools[device];
  bytes = round_up(bytes ? bytes : 1, exact_blocks() ? 1 : ALIGNMENT);
  tide_block *block = best_fit(pool, bytes);
  if (!block) block = serve_miss(pool, bytes);
  leave_bin(block);
  split(block, bytes);
  block->used = true;
  taken_since_collection[device] += block->bytes;
  use[device].live += block->bytes;
  if (use[device].live > use[device].peak_live) use[device].peak_live = use[device].live;
  *data = block->data;
  return block;
}

static void absorb_next(tide_block *block) {
  tide_block *next = block->after;
  block->bytes += next->bytes;
  block->after = next->after;
  if (block->after) block->after->before = block;
  free(next);
}

void tide_block_give_back(tide_block *block) {
  use[block->pool->device].live -= block->bytes;
  block->used = false;
  if (block->after && !block->after->used) {
    leave_bin(block->after);
    absorb_next(block);
  }
  if (block->before && !block->before->used) {
    block = block->before;
    leave_bin(block);
    absorb_next(block);
  }
  enter_bin(block);
}

tide_memory tide_memory_use(tide_device device) { return use[device]; }

void tide_reset_peak_memory(tide_device device) {
  use[device].peak_live = use[device].live;
  use[device].peak_reserved = use[device].reserved;
}
