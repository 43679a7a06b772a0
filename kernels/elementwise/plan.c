// Lays out the walk over an elementwise op's operands, and launches it on the GPU.
#include "kernels/elementwise/elementwise.h"

enum {
  FEW_VECTORS = 1 << 16, // so few would not fill the card, so they are spread over as many threads as can be
  LONG_BODY = 4000,      // characters; unrolling more would cost seconds of compiling
  LONGEST_NAME = 16,     // of a dtype, with its comma
  LEAST_TILED = 1024,    // elements in a tile; with fewer, most of its threads would be idle
  STAGED_BYTES = 10,     // for each place in a tile, which keeps it within 48 KB of shared memory
};

void tide_map_plan(map_plan *plan, const tide_tensor *operands) {
  int total = plan->inputs + plan->outputs, order[TIDE_MAX_RANK], count = 0;
  const tide_tensor *out = &operands[plan->inputs];
  for (int axis = out->rank - 1; axis >= 0; axis--) {
    if (out->shape[axis] == 1) continue;
    int place = count++;
    for (; place > 0 && out->stride[order[place - 1]] > out->stride[axis]; place--) order[place] = order[place - 1];
    order[place] = axis;
  }
  map_operand *to = plan->operand;
  for (int k = 0; k < total; k++) to[k].data = operands[k].data, to[k].dtype = operands[k].dtype, to[k].stride[0] = 0;
  plan->count = tide_count(out);
  plan->size[0] = 1;
  int last = 0;
  for (int i = 0; i < count; i++) {
    bool merges = i > 0;
    for (int k = 0; k < total; k++) merges &= operands[k].stride[order[i]] == to[k].stride[last] * plan->size[last];
    if (!merges) {
      last += i > 0;
      plan->size[last] = 1;
      for (int k = 0; k < total; k++) to[k].stride[last] = operands[k].stride[order[i]];
    }
    plan->size[last] *= out->shape[order[i]];
  }
  plan->axes = last + 1;
}

// How the kernel moves the operands, in the terms of elementwise.cu.
typedef struct {
  int64_t width, cross_width, absent, constant, reversed, strided, staged;
  int cross;
} map_access;

static bool in_vectors(const map_plan *plan, const map_operand *x, int along, int64_t width) {
  int64_t offsets = plan->axes > 1 ? plan->size[along] : 0;
  for (int axis = 0; axis < plan->axes; axis++) offsets |= axis == along ? 0 : x->stride[axis];
  int64_t size = tide_dtype_size(x->dtype), edge = (intptr_t)x->data + (x->stride[along] < 0 ? size : 0);
  return (imaxabs(x->stride[along]) == 1 || plan->count == 1) && (offsets & (width - 1)) == 0 &&
         (edge & (width * size - 1)) == 0;
}

// Picks the inputs that are transposed against the output, as many as fit, if they agree on their dense axis.
static void choose_staged(const map_plan *plan, map_access *access) {
  for (int64_t k = 0, bytes = 0; k < plan->inputs; k++) {
    const map_operand *x = &plan->operand[k];
    int64_t size = tide_dtype_size(x->dtype);
    for (int axis = 1; axis < plan->axes && x->stride[0] > 1 && bytes + size <= STAGED_BYTES; axis++) {
      int64_t tiled = tide_min(plan->size[0], MAP_TILE) * tide_min(plan->size[axis], MAP_TILE);
      if (x->stride[axis] != 1 || tiled < LEAST_TILED || (access->cross && access->cross != axis)) continue;
      access->cross = axis, access->staged |= 1 << k, bytes += size;
      while (access->cross_width * size > TIDE_VECTOR_BYTES || !in_vectors(plan, x, axis, access->cross_width))
        access->cross_width /= 2;
    }
  }
}

// Such an input, as a table of angles is, comes from the cache.
static bool repeats(const map_plan *plan, int k) {
  for (int axis = 1; axis < plan->axes && k < plan->inputs; axis++)
    if (plan->operand[k].stride[axis] == 0) return true;
  return false;
}

// Takes the widest vectors that suit every operand. Strided inputs get pairs, so that a warp's accesses stay close.
static map_access access_of(const map_plan *plan) {
  map_access access = {.width = 8, .cross_width = 8};
  choose_staged(plan, &access);
  while (plan->axes > 1 && plan->size[0] & (access.width - 1)) access.width /= 2;
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    const map_operand *x = &plan->operand[k];
    if (!x->data) {
      access.absent |= 1 << k;
    } else if (x->stride[0] == 0 && k < plan->inputs) {
      access.constant |= 1 << k;
    } else if (!(access.staged >> k & 1)) {
      int64_t least = k < plan->inputs ? 2 : 1, most = TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype);
      if (repeats(plan, k)) most *= 2;
      while (access.width > least && (access.width > most || !in_vectors(plan, x, 0, access.width))) access.width /= 2;
      if (!in_vectors(plan, x, 0, access.width))
        access.strided |= 1 << k;
      else if (x->stride[0] < 0)
        access.reversed |= 1 << k;
    }
  }
  return access;
}

// About 32 bytes in flight for each thread saturate the memory.
static int64_t unrolling(const map_plan *plan, const map_access *access, const char *body) {
  int64_t loaded_bytes = 0, cached_bytes = 0, widest = 0;
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    if ((access->absent | access->constant) >> k & 1) continue;
    int64_t bytes = access->width * tide_dtype_size(plan->operand[k].dtype);
    widest = tide_max(widest, bytes), loaded_bytes += k < plan->inputs ? bytes : 0;
    if (repeats(plan, k)) cached_bytes += bytes;
  }
  if (loaded_bytes - tide_min(cached_bytes, 64) > 32 || strnlen(body, LONG_BODY) == LONG_BODY) return 1;
  return access->width == 8 || widest == TIDE_VECTOR_BYTES ? 2 : loaded_bytes > 4 || access->staged ? 4 : 8;
}

static char *append(char *to, const void *from, size_t bytes) { return (char *)memcpy(to, from, bytes) + bytes; }

// Gives the number of blocks.
static int64_t pack_params(char *to, const map_plan *plan, const map_access *access, int64_t unrolled) {
  int64_t vectors = tide_max(plan->count / access->width, 1), tiles = 1;
  map_range range = {plan->count, (uint32_t)(unrolled * MAP_THREADS), MAP_THREADS, plan->size[0],
                     plan->size[access->cross]};
  if (vectors <= FEW_VECTORS) range.block_step = MAP_THREADS, range.unroll_step = FEW_VECTORS;
  to = append(to, &range, sizeof range);
  for (int axis = 0; axis < plan->axes; axis++) {
    int64_t size = plan->size[axis];
    if (axis == 0 || axis == access->cross) size = tide_ceil_div(size, access->staged ? MAP_TILE : access->width);
    tide_divisor divisor = axis + 1 < plan->axes ? tide_divisor_of(size) : (tide_divisor){0};
    to = append(to, &divisor, sizeof divisor), tiles *= size;
  }
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    to = append(to, (const void *)&plan->operand[k].data, sizeof(void *));
    to = append(to, plan->operand[k].stride, (size_t)plan->axes * sizeof(int64_t));
  }
  append(to, plan->number, (size_t)plan->numbers * sizeof(map_number));
  return access->staged ? tiles : tide_ceil_div(vectors, range.block_step);
}

void tide_map_gpu(const map_plan *plan, const char *entry, const char *body, const tide_define *more) {
  char dtypes[MAP_MAX_OPERANDS * LONGEST_NAME], *end = dtypes;
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    if (k > 0) *end++ = ',';
    end = stpcpy(end, tide_dtype_names[plan->operand[k].dtype]);
  }
  map_access access = access_of(plan);
  int64_t unrolled = unrolling(plan, &access, body);
  _Alignas(int64_t) char params[sizeof *plan + sizeof(tide_divisor[TIDE_MAX_RANK])];
  tide_kernel kernel = {"kernels/elementwise/elementwise.cu",
                        entry,
                        {TIDE_TEXT("ENTRY", entry), TIDE_TEXT("BODY", body), TIDE_INT("INPUTS", plan->inputs),
                         TIDE_INT("OUTPUTS", plan->outputs), TIDE_INT("NUMBERS", plan->numbers),
                         TIDE_TEXT("DTYPES", tide_intern(dtypes)), TIDE_INT("ABSENT", access.absent),
                         TIDE_INT("CONSTANT", access.constant), TIDE_INT("AXES", plan->axes),
                         TIDE_INT("WIDTH", access.width), TIDE_INT("UNROLLED", unrolled),
                         TIDE_TEXT("INDEX", plan->count < INT32_MAX ? "uint32_t" : "uint64_t")},
                        .blocks = pack_params(params, plan, &access, unrolled),
                        .threads = MAP_THREADS};
  if (more) tide_define_more(&kernel, more);
  // Left out where they are 0, as each constant adds to the cost of a launch.
  if (access.reversed | access.strided | access.staged)
    TIDE_DEFINE(&kernel, TIDE_INT("REVERSED", access.reversed), TIDE_INT("STRIDED", access.strided),
                TIDE_INT("STAGED", access.staged), TIDE_INT("CROSS", access.cross),
                TIDE_INT("CROSS_WIDTH", access.cross_width));
  tide_launch(&kernel, params);
}
