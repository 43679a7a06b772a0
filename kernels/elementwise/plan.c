// Lays out the walk over an elementwise op's operands, and launches it on the GPU.
#include "kernels/elementwise/elementwise.h"

enum {
  FEW_VECTORS = 1 << 16, // so few would not fill the card, so they are spread over as many threads as can be
  LONG_BODY = 4000,      // characters; unrolling more would cost seconds of compiling
  LONGEST_NAME = 16,     // of a dtype, with its comma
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

// How many elements a thread moves at once. Each operand must then be dense along the innermost axis, or constant.
static int64_t vector_width(const map_plan *plan) {
  const map_operand *end = plan->operand + plan->inputs + plan->outputs;
  int64_t width = 8;
  for (const map_operand *x = plan->operand; x < end; x++)
    if (x->data && x->stride[0] != 0) width = tide_min(width, TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype));
  if (plan->axes > 1 && plan->size[0] % width) return 1;
  for (const map_operand *x = plan->operand; x < end; x++) {
    if (x->stride[0] == 0 && x < plan->operand + plan->inputs) continue;
    if (x->stride[0] != 1 || (uintptr_t)x->data % (uintptr_t)(width * tide_dtype_size(x->dtype))) return 1;
    for (int axis = 1; axis < plan->axes; axis++)
      if (x->stride[axis] % width) return 1;
  }
  return width;
}

static map_axis axis_of(int64_t size) {
  if (size > INT32_MAX) return (map_axis){size};
  uint32_t shift = size > 1 ? 64 - (uint32_t)__builtin_clzll((uint64_t)size - 1) : 0;
  return (map_axis){size, (uint32_t)((((1ULL << shift) - (uint64_t)size) << 32) / (uint64_t)size + 1), shift};
}

static char *append(char *to, const void *from, size_t bytes) { return (char *)memcpy(to, from, bytes) + bytes; }

static void pack_params(char *to, const map_plan *plan, map_range range, int64_t width) {
  to = append(to, &range, sizeof range);
  for (int axis = 0; axis < plan->axes; axis++) {
    map_axis divisor = axis + 1 < plan->axes ? axis_of(plan->size[axis] / (axis == 0 ? width : 1)) : (map_axis){0};
    to = append(to, &divisor, sizeof divisor);
  }
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    to = append(to, (const void *)&plan->operand[k].data, sizeof(void *));
    to = append(to, plan->operand[k].stride, (size_t)plan->axes * sizeof(int64_t));
  }
  append(to, plan->number, (size_t)plan->numbers * sizeof(map_number));
}

void tide_map_gpu(const map_plan *plan, const char *entry, const char *body, const tide_define *more) {
  int64_t width = vector_width(plan), absent = 0, constant = 0, loaded_bytes = 0;
  char dtypes[MAP_MAX_OPERANDS * LONGEST_NAME], *end = dtypes;
  for (int k = 0; k < plan->inputs + plan->outputs; k++) {
    const map_operand *x = &plan->operand[k];
    if (k > 0) *end++ = ',';
    end = stpcpy(end, tide_dtype_names[x->dtype]);
    if (!x->data)
      absent |= 1 << k;
    else if (width > 1 && x->stride[0] == 0)
      constant |= 1 << k;
    else if (k < plan->inputs)
      loaded_bytes += width * tide_dtype_size(x->dtype);
  }
  // About 32 bytes in flight for each thread saturate the memory.
  int64_t unrolled = loaded_bytes > 32 || strnlen(body, LONG_BODY) == LONG_BODY ? 1 : width > 1 ? 2 : 4;
  int64_t vectors = tide_max(plan->count / width, 1);
  map_range range = {plan->count, (uint32_t)(unrolled * MAP_THREADS), MAP_THREADS};
  if (vectors <= FEW_VECTORS) range = (map_range){plan->count, MAP_THREADS, FEW_VECTORS};

  tide_kernel kernel = {"kernels/elementwise/elementwise.cu",
                        entry,
                        {TIDE_TEXT("ENTRY", entry), TIDE_TEXT("BODY", body), TIDE_INT("INPUTS", plan->inputs),
                         TIDE_INT("OUTPUTS", plan->outputs), TIDE_INT("NUMBERS", plan->numbers),
                         TIDE_TEXT("DTYPES", tide_intern(dtypes)), TIDE_INT("ABSENT", absent),
                         TIDE_INT("CONSTANT", constant), TIDE_INT("AXES", plan->axes), TIDE_INT("WIDTH", width),
                         TIDE_INT("UNROLLED", unrolled),
                         TIDE_TEXT("INDEX", plan->count < INT32_MAX ? "uint32_t" : "uint64_t")},
                        .blocks = tide_ceil_div(vectors, range.block_step),
                        .threads = MAP_THREADS};
  if (more) tide_define_more(&kernel, more);
  _Alignas(int64_t) char params[sizeof *plan + sizeof(map_axis[TIDE_MAX_RANK])];
  pack_params(params, plan, range, width);
  tide_launch(&kernel, params);
}
