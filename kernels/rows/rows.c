// Shares out rows among the GPU's threads, and launches rows.cu.
#include "kernels/rows/rows.h"

#include "kernels/rows/params.h"

enum {
  MAX_AXES = TIDE_MAX_RANK + 1,
  MAX_THREADS = 512,    // of a block, which leaves each 128 registers
  RESIDENT_BYTES = 192, // of a row that one thread holds
  STREAMED_BYTES = 64,  // that one thread has in flight
  MAX_ELEMENTS = 32,    // of one thread; each is a copy of the body to compile
  BLOCKS_PER_SM = 6,    // where blocks run long: whole waves, whether 1, 2, 3 or 6 fit at once
};

typedef struct {
  int operands, row_axes, axes; // axes run from the innermost out, the row's first
  int64_t size[MAX_AXES], stride[ROWS_MAX_OPERANDS][MAX_AXES];
  int layout[ROWS_MAX_OPERANDS];
  int64_t width, lanes, teams, vectors;
  bool across, resident, sums_rows;
  rows_range range;
} row_plan;

static int64_t clamp(int64_t value, int64_t low, int64_t high) { return tide_max(low, tide_min(value, high)); }

// A tensor's size along an axis of the whole shape.
static int64_t size_along(const row_map *map, const tide_tensor *x, int axis) {
  int own = axis - map->shape.count + x->rank;
  return own < 0 ? 1 : x->shape[own];
}

static bool is_single(const row_map *map, const tide_tensor *x) {
  for (int axis = 0; axis < map->shape.count; axis++)
    if (map->row_axes >> axis & 1 && size_along(map, x, axis) != 1) return false;
  return true;
}

// Appends the chosen axes, merged where every operand allows, and gives their number of elements.
static int64_t add_axes(row_plan *plan, const row_map *map, unsigned chosen) {
  int first = plan->axes, last = first;
  int64_t count = 1;
  plan->size[first] = 1;
  for (int k = 0; k < plan->operands; k++) plan->stride[k][first] = 0;
  for (int axis = map->shape.count - 1; axis >= 0; axis--) {
    if (!(chosen >> axis & 1) || map->shape.at[axis] == 1) continue;
    int64_t stride[ROWS_MAX_OPERANDS];
    bool merges = count != 1;
    for (int k = 0; k < plan->operands; k++) {
      const tide_tensor *x = &map->operands[k];
      stride[k] = size_along(map, x, axis) == 1 ? 0 : x->stride[axis - map->shape.count + x->rank];
      merges &= plan->layout[k] == ROWS_SUMMED || stride[k] == plan->stride[k][last] * plan->size[last];
    }
    if (!merges) {
      last += count != 1;
      plan->size[last] = 1;
      for (int k = 0; k < plan->operands; k++) plan->stride[k][last] = stride[k];
    }
    plan->size[last] *= map->shape.at[axis], count *= map->shape.at[axis];
  }
  plan->axes = last + 1;
  return count;
}

static void choose_layouts(row_plan *plan, const row_map *map) {
  int votes_across = 0;
  plan->width = 8;
  for (int k = 0; k < plan->operands; k++) {
    if (plan->layout[k] == ROWS_SUMMED) continue;
    bool single = tide_count(&map->operands[k]) > 0;
    for (int axis = 0; axis < plan->row_axes; axis++) single &= plan->stride[k][axis] == 0;
    plan->layout[k] = single ? ROWS_SINGLE : plan->stride[k][0] == 0 ? ROWS_REPEATED : ROWS_STRIDED;
    if (plan->layout[k] != ROWS_STRIDED) continue;
    plan->width = tide_min(plan->width, TIDE_VECTOR_BYTES / tide_dtype_size(map->operands[k].dtype));
    if (plan->stride[k][plan->row_axes] != 0)
      votes_across += plan->stride[k][0] == 1 ? -1 : plan->stride[k][plan->row_axes] == 1;
  }
  plan->across = votes_across > 0 && !plan->sums_rows;
  while (plan->size[0] % plan->width || (plan->across && plan->width > 1)) plan->width /= 2;
  for (int k = 0; k < plan->operands; k++) {
    const tide_tensor *x = &map->operands[k];
    bool dense = plan->layout[k] == ROWS_STRIDED && plan->stride[k][0] == 1 &&
                 (uintptr_t)x->data % (uintptr_t)(plan->width * tide_dtype_size(x->dtype)) == 0;
    for (int axis = 1; axis < plan->axes; axis++) dense &= plan->stride[k][axis] % plan->width == 0;
    if (dense) plan->layout[k] = ROWS_DENSE;
  }
}

// The registers that one vector of every operand takes, in bytes.
static int64_t held_bytes(const row_plan *plan, const row_map *map) {
  int64_t bytes = 0;
  for (int k = 0; k < plan->operands; k++) {
    tide_dtype dtype = map->operands[k].dtype;
    if (plan->layout[k] == ROWS_SUMMED) bytes += plan->width * tide_dtype_size(tide_accumulator(dtype));
    if (k < map->inputs && plan->layout[k] != ROWS_SINGLE) bytes += tide_max(plan->width * tide_dtype_size(dtype), 4);
  }
  return tide_max(bytes, 4);
}

static void share_out(row_plan *plan, const row_map *map) {
  rows_range *range = &plan->range;
  int64_t vectors = range->length / plan->width, bytes = held_bytes(plan, map), sms = tide_gpu()->multiprocessors;
  int64_t most_vectors = clamp(RESIDENT_BYTES / bytes, 1, MAX_ELEMENTS / plan->width);
  // Enough threads must lie side by side to use whole cache lines.
  int64_t most_lanes =
      MAX_THREADS / (plan->across ? tide_min(tide_power_of_two_above(plan->size[plan->row_axes]), 16) : 1);
  int64_t least_lanes = plan->across ? 1 : tide_min(tide_power_of_two_above(vectors), plan->width > 1 ? 8 : TIDE_WARP);
  plan->lanes = tide_max(tide_power_of_two_above(tide_ceil_div(vectors, most_vectors)), least_lanes);
  plan->resident = vectors > 0 && (plan->lanes <= most_lanes || plan->sums_rows);
  range->piece_vectors = vectors;
  if (plan->lanes <= most_lanes) {
    plan->vectors = tide_max(tide_ceil_div(vectors, plan->lanes), 1);
    if (plan->vectors > 4)
      plan->vectors = tide_min(tide_ceil_div(plan->vectors, 4) * 4, most_vectors); // fewer variants
  } else if (plan->sums_rows) {
    plan->lanes = TIDE_THREADS, plan->vectors = most_vectors, range->piece_vectors = plan->lanes * most_vectors;
  } else {
    plan->lanes = most_lanes, plan->vectors = clamp(STREAMED_BYTES / bytes, 1, most_vectors);
  }
  plan->teams = tide_max(TIDE_THREADS / plan->lanes, MAX_THREADS / most_lanes);
  range->groups = tide_ceil_div(range->rows, plan->teams);
  if (!plan->resident && 2 * range->groups < 3 * sms) {
    int64_t batch = plan->lanes * plan->vectors, batches = tide_ceil_div(vectors, batch);
    range->piece_vectors = batch * tide_max(tide_ceil_div(batches, BLOCKS_PER_SM * sms / range->groups), 2);
  }
  range->pieces = vectors > 0 ? tide_ceil_div(vectors, range->piece_vectors) : 1;
  // A team's sums cost as much as a row or two, so it takes several.
  if (plan->sums_rows) range->groups = clamp(BLOCKS_PER_SM * sms / range->pieces, 1, tide_ceil_div(range->groups, 8));
}

static void launch(row_plan *plan, const row_map *map) {
  rows_range *range = &plan->range;
  char list[ROWS_MAX_OPERANDS * 32], *end = list;
  for (int k = 0; k < plan->operands; k++) { // by hand, as sprintf would slow a small op
    end = stpcpy(end, k > 0 ? ",Operand<" : "Operand<");
    if (k >= 10) *end++ = (char)('0' + k / 10);
    end = stpcpy(end, (char[]){(char)('0' + k % 10), ',', 0});
    end = stpcpy(end, tide_dtype_names[map->operands[k].dtype]);
    end = stpcpy(end, (char[]){',', (char)('0' + plan->layout[k]), '>', 0});
  }
  bool split = range->pieces > 1;
  int64_t whole_vectors = split || !plan->resident ? 0 : plan->vectors > 4 ? plan->vectors - 4 : plan->vectors - 1;
  tide_kernel kernel = {
      "kernels/rows/rows.cu",
      map->entry,
      {TIDE_TEXT("ENTRY", map->entry),
       TIDE_TEXT("BODY", map->body),
       TIDE_TEXT("OPERANDS", tide_intern(list)),
       TIDE_INT("INPUTS", map->inputs),
       TIDE_INT("OUTPUTS", map->outputs),
       TIDE_INT("NUMBERS", map->numbers),
       TIDE_INT("ROUNDS", map->rounds),
       TIDE_INT("LAST_PASS", map->last_pass),
       TIDE_INT("ROW_AXES", plan->row_axes),
       TIDE_INT("OUTER_AXES", plan->axes - plan->row_axes),
       TIDE_INT("WIDTH", plan->width),
       TIDE_INT("VECTORS", plan->vectors),
       TIDE_INT("WHOLE_VECTORS", whole_vectors),
       TIDE_INT("LANES", plan->lanes),
       TIDE_INT("TEAMS", plan->teams),
       TIDE_INT("ACROSS", plan->across),
       TIDE_INT("RESIDENT", plan->resident),
       TIDE_INT("SPLIT", split),
       TIDE_INT("SUMS_ROWS", plan->sums_rows),
       TIDE_TEXT("INDEX", tide_max(range->rows, range->length) < INT32_MAX ? "uint32_t" : "uint64_t")},
      .threads = (int)(plan->lanes * plan->teams)};
  if (map->defines) tide_define_more(&kernel, map->defines);

  struct {
    rows_range range;
    int64_t words[MAX_AXES + ROWS_MAX_OPERANDS * (1 + MAX_AXES) + MAP_MAX_NUMBERS + 1];
  } params;
  int64_t *word = params.words;
  for (int axis = 0; axis < plan->axes; axis++) *word++ = plan->size[axis] / (axis == 0 ? plan->width : 1);
  for (int k = 0; k < plan->operands; k++) {
    *word++ = (int64_t)(uintptr_t)map->operands[k].data;
    for (int axis = 0; axis < plan->axes; axis++) *word++ = plan->stride[k][axis];
  }
  for (int k = 0; k < map->numbers; k++) *word++ = map->number[k].as_i64;
  if (split && map->reductions > 0)
    range->totals =
        tide_empty(TIDE_CUDA, TIDE_U8, TIDE_SHAPE(map->reductions, range->rows, range->pieces, ROWS_TOTAL_BYTES)).data;
  for (; range->stage <= (split ? map->rounds : 0); range->stage++) {
    params.range = *range;
    kernel.blocks = range->groups * (range->stage <= map->last_pass ? range->pieces : 1);
    tide_launch(&kernel, &params);
  }
}

static tide_tensor new_parts(const tide_tensor *sums, int rank, const int64_t *shape) {
  return tide_empty(TIDE_CUDA, tide_accumulator(sums->dtype), rank, shape);
}

void tide_map_rows(const row_map *map) {
  row_plan plan;
  plan.operands = map->inputs + map->outputs, plan.axes = 0, plan.sums_rows = false;
  tide_integers outer = map->shape;
  for (int axis = 0; axis < outer.count; axis++)
    if (map->row_axes >> axis & 1) outer.at[axis] = 1;
  for (int k = 0; k < plan.operands; k++) {
    tide_tensor *x = &map->operands[k];
    bool summed = k >= map->inputs && map->summed >> (k - map->inputs) & 1, single = is_single(map, x);
    if (summed && single) *x = new_parts(x, outer.count, outer.at); // each row is a part
    plan.layout[k] = summed && !single ? ROWS_SUMMED : ROWS_STRIDED;
    plan.sums_rows |= plan.layout[k] == ROWS_SUMMED;
  }
  plan.range = (rows_range){.length = add_axes(&plan, map, map->row_axes)};
  plan.row_axes = plan.axes;
  plan.range.rows = add_axes(&plan, map, ~map->row_axes);
  plan.teams = 0;
  if (plan.range.rows > 0) choose_layouts(&plan, map), share_out(&plan, map);
  for (int k = map->inputs; k < plan.operands; k++) {
    tide_tensor *x = &map->operands[k];
    if (plan.layout[k] == ROWS_SUMMED)
      *x = new_parts(x, TIDE_SHAPE(1, plan.range.groups * plan.teams, plan.range.length));
    else if (map->summed >> (k - map->inputs) & 1)
      tide_try_view(&(tide_tensor[]){*x}[0], TIDE_SHAPE(1, plan.range.rows, 1), x);
  }
  if (plan.range.rows > 0) launch(&plan, map);
}
