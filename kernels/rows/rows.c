// Shares out rows among the GPU's threads, and launches rows.cu.
#include "kernels/rows/rows.h"

#include <stdlib.h>

#include "kernels/elementwise/copy.h"
#include "kernels/rows/params.h"

enum {
  MAX_AXES = TIDE_MAX_RANK + 1,
  MAX_THREADS = 512,    // of a block, which leaves each 128 registers
  SM_THREADS = 1024,    // that a multiprocessor runs at once, if each has 64 registers
  RESIDENT_BYTES = 192, // of a row that one thread holds
  STREAMED_BYTES = 64,  // that one thread has in flight
  MAX_ELEMENTS = 32,    // of one thread; each is a copy of the body to compile
  MANY_OPERATIONS = 10, // on each element; such a body is bound by arithmetic, and gains more from threads than loads
  SMALL_ROW = 2048,
  SMALL_COUNT = 16384,
};

typedef struct {
  int operands, row_axes, axes; // axes run from the innermost out, the row's first
  int64_t size[MAX_AXES], stride[ROWS_MAX_OPERANDS][MAX_AXES];
  int64_t start[ROWS_MAX_OPERANDS]; // in elements
  int layout[ROWS_MAX_OPERANDS];
  bool single[ROWS_MAX_OPERANDS];
  int64_t width, vector_bytes, lanes, teams, vectors, whole_vectors;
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

static void find_singles(row_plan *plan, const row_map *map) {
  for (int k = 0; k < plan->operands; k++) {
    plan->single[k] = plan->layout[k] != ROWS_SUMMED && tide_count(&map->operands[k]) > 0;
    for (int axis = 0; axis < plan->row_axes; axis++) plan->single[k] &= plan->stride[k][axis] == 0;
  }
}

// A launch costs more than so little work, so all shapes share two variants, and a new one compiles nothing.
static void share_out_small(row_plan *plan) {
  rows_range *range = &plan->range;
  for (int k = 0; k < plan->operands; k++) plan->layout[k] = plan->single[k] ? ROWS_REPEATED : ROWS_STRIDED;
  plan->across = plan->resident = false, plan->width = plan->vectors = 1, plan->whole_vectors = 0;
  plan->lanes = range->length <= 4 * (int64_t)TIDE_WARP ? TIDE_WARP : MAX_THREADS;
  plan->teams = tide_ceil_div(TIDE_THREADS, plan->lanes);
  range->vectors = range->piece_vectors = range->length, range->pieces = 1;
  range->groups = tide_ceil_div(range->rows, plan->teams);
}

// Vectors run along the rows or across them, whichever more of the operands are dense in.
static void choose_vectors(row_plan *plan, const row_map *map) {
  int64_t votes_across = 0, widest = 1;
  for (int k = 0; k < plan->operands; k++) {
    if (plan->layout[k] == ROWS_SUMMED || plan->single[k]) continue;
    int64_t along = plan->stride[k][0], across = plan->stride[k][plan->row_axes];
    if (along != 0) widest = tide_max(widest, tide_dtype_size(map->operands[k].dtype));
    if (across != 0) votes_across += along == 1 ? -1 : across == 1;
  }
  plan->across = votes_across > 0 && !plan->sums_rows;
  int vector_axis = plan->across ? plan->row_axes : 0;
  plan->width = tide_min(TIDE_VECTOR_BYTES / widest, 8);
  while (plan->size[vector_axis] % plan->width) plan->width /= 2;
  plan->vector_bytes = plan->width * widest;
  plan->size[vector_axis] /= plan->width;
  plan->range.vectors = plan->range.length / (plan->across ? 1 : plan->width);
  plan->range.rows /= plan->across ? plan->width : 1;
  for (int k = 0; k < plan->operands; k++) {
    if (plan->layout[k] == ROWS_SUMMED) continue;
    const tide_tensor *x = &map->operands[k];
    int64_t step = plan->stride[k][vector_axis], bytes = plan->width * tide_dtype_size(x->dtype);
    bool dense = step == 1 && (uintptr_t)x->data % (uintptr_t)tide_min(bytes, TIDE_VECTOR_BYTES) == 0;
    for (int axis = 0; axis < plan->axes; axis++)
      dense &= axis == vector_axis || plan->stride[k][axis] % plan->width == 0;
    plan->layout[k] = dense ? ROWS_DENSE : step == 0 ? ROWS_REPEATED : ROWS_STRIDED;
  }
}

// The registers that one vector of every operand takes, in bytes.
static int64_t held_bytes(const row_plan *plan, const row_map *map) {
  int64_t bytes = 0;
  for (int k = 0; k < plan->operands; k++) {
    tide_dtype dtype = map->operands[k].dtype;
    if (plan->layout[k] == ROWS_SUMMED) bytes += plan->width * tide_dtype_size(tide_accumulator(dtype));
    if (k < map->inputs && !plan->single[k]) bytes += tide_max(plan->width * tide_dtype_size(dtype), 4);
  }
  return tide_max(bytes, 4);
}

// Chooses the threads of a team and the teams of a block, and says whether they hold their rows.
static bool choose_lanes(row_plan *plan, const row_map *map, int64_t held) {
  int64_t vectors = plan->range.vectors, rows = plan->range.rows;
  int64_t holding = tide_power_of_two_above(tide_ceil_div(vectors, held));
  int64_t filling = tide_power_of_two_above(tide_ceil_div(2 * tide_full_gpu_threads(), rows));
  bool reads_once = map->last_pass == 0 && !plan->sums_rows;
  // How many threads must read side by side. More would use memory better, but leave each fewer elements of its row.
  int64_t run_bytes = plan->across ? (reads_once ? 256 : 64) : (reads_once ? 64 : 128);
  int64_t run = tide_min(run_bytes / plan->vector_bytes, TIDE_WARP);
  if (plan->across) {
    run = tide_min(run, tide_power_of_two_above(plan->size[plan->row_axes]));
    plan->lanes = tide_min(holding, reads_once ? tide_min(filling, TIDE_THREADS / run) : MAX_THREADS / run);
    plan->teams = tide_max(run, TIDE_THREADS / plan->lanes);
    return !reads_once && plan->lanes == holding;
  }
  // Merging lanes is slower than loading more, so a row that need not be held has fewer. With few such rows, all
  // lengths share a variant. Rows that are only added to one another are cut up, which leaves fewer partial sums.
  bool few = reads_once && holding > TIDE_WARP && rows <= tide_gpu()->multiprocessors;
  int64_t most = plan->sums_rows && map->rounds == 0 ? TIDE_WARP : MAX_THREADS;
  int64_t wanted = reads_once ? tide_min(holding, tide_max(tide_max(filling, holding / 4), TIDE_WARP)) : holding;
  plan->lanes = few ? most : clamp(wanted, tide_min(tide_power_of_two_above(vectors), run), most);
  plan->teams = tide_ceil_div(TIDE_THREADS, plan->lanes);
  return plan->sums_rows || (plan->lanes >= holding && !few);
}

// Blocks that run long are no more than fit at once, since a last, partial wave of them would leave the memory idle.
static void choose_blocks(row_plan *plan, const row_map *map) {
  rows_range *range = &plan->range;
  int64_t batch = plan->lanes * plan->vectors, batches = tide_ceil_div(range->vectors, batch);
  int64_t sm_threads = plan->sums_rows && map->rounds > 0 ? MAX_THREADS : SM_THREADS; // sums and a row take registers
  int64_t wave = tide_gpu()->multiprocessors * sm_threads / (plan->lanes * plan->teams);
  range->groups = tide_ceil_div(range->rows, plan->teams);
  range->piece_vectors = plan->resident ? batch : tide_max(range->vectors, 1);
  if (!plan->resident && batches >= 8 && range->groups < wave)
    range->piece_vectors = batch * tide_max(tide_ceil_div(batches, wave / range->groups), 2);
  range->pieces = tide_max(tide_ceil_div(range->vectors, range->piece_vectors), 1);
  // A block's sums cost as much as a row or two, so each team takes several.
  if (plan->sums_rows) range->groups = clamp(wave / range->pieces, 1, tide_ceil_div(range->groups, 4));
}

static void share_out(row_plan *plan, const row_map *map) {
  int64_t vectors = plan->range.vectors, bytes = held_bytes(plan, map);
  int64_t held = clamp(RESIDENT_BYTES / bytes, 1, MAX_ELEMENTS / plan->width);
  plan->resident = choose_lanes(plan, map, held) && vectors > 0;
  int64_t in_flight = MAX_ELEMENTS / plan->width / (map->operations >= MANY_OPERATIONS ? 2 : 1);
  int64_t wanted = plan->resident ? tide_ceil_div(vectors, plan->lanes) : clamp(STREAMED_BYTES / bytes, 1, in_flight);
  int64_t grain = wanted > 8 ? 4 : 1; // fewer variants
  plan->vectors = tide_min(tide_ceil_div(wanted, grain) * grain, held);
  choose_blocks(plan, map);
  plan->whole_vectors = 0;
  if (plan->resident && plan->range.pieces == 1) plan->whole_vectors = plan->vectors - grain;
  if (plan->resident && vectors % (plan->lanes * plan->vectors) == 0) plan->whole_vectors = plan->vectors;
}

// The kernels before and after this one most often go forwards. So the last rows are still in the cache, and the first
// ones will be wanted first.
static void walk_backwards(row_plan *plan) {
  for (int k = 0; k < plan->operands; k++) {
    for (int axis = plan->row_axes; axis < plan->axes && plan->layout[k] != ROWS_SUMMED; axis++)
      plan->start[k] += (plan->size[axis] - 1) * plan->stride[k][axis], plan->stride[k][axis] *= -1;
  }
}

// A bound on every index, and on every offset in elements.
static int64_t reach(const row_plan *plan) {
  int64_t most = tide_max(plan->range.rows, plan->range.length);
  for (int k = 0; k < plan->operands; k++) {
    int64_t span = 0;
    for (int axis = 0; axis < plan->axes; axis++) {
      int64_t size = plan->size[axis] * (axis == (plan->across ? plan->row_axes : 0) ? plan->width : 1);
      span += (size - 1) * llabs(plan->stride[k][axis]);
    }
    if (plan->layout[k] != ROWS_SUMMED) most = tide_max(most, span);
  }
  return most;
}

static void launch(row_plan *plan, const row_map *map) {
  rows_range *range = &plan->range;
  char list[ROWS_MAX_OPERANDS * 32], *end = list;
  for (int k = 0; k < plan->operands; k++) { // by hand, as sprintf would slow a small op
    end = stpcpy(end, k > 0 ? ",Operand<" : "Operand<");
    if (k >= 10) *end++ = (char)('0' + k / 10);
    end = stpcpy(end, (char[]){(char)('0' + k % 10), ',', 0});
    end = stpcpy(end, tide_dtype_names[map->operands[k].dtype]);
    end = stpcpy(end, (char[]){',', (char)('0' + plan->layout[k]), ',', (char)('0' + plan->single[k]), '>', 0});
  }
  bool split = range->pieces > 1;
  // Left to itself, the compiler holds loads back to save registers. It does not if it is told how many it may use.
  int64_t threads = plan->lanes * plan->teams;
  bool is_light = !plan->resident && (plan->across ? map->light_across : map->light_along);
  tide_kernel kernel = {"kernels/rows/rows.cu",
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
                         TIDE_INT("WHOLE_VECTORS", plan->whole_vectors),
                         TIDE_INT("LANES", plan->lanes),
                         TIDE_INT("TEAMS", plan->teams),
                         TIDE_INT("ACROSS", plan->across),
                         TIDE_INT("RESIDENT", plan->resident),
                         TIDE_INT("SPLIT", split),
                         TIDE_INT("EVICTS", !plan->resident && map->last_pass > 0 && plan->width > 1),
                         TIDE_INT("MIN_BLOCKS", is_light ? SM_THREADS / threads : 0),
                         TIDE_INT("SUMS_ROWS", plan->sums_rows),
                         TIDE_TEXT("INDEX", reach(plan) < INT32_MAX ? "uint32_t" : "uint64_t")},
                        .threads = (int)threads};
  if (map->defines) tide_define_more(&kernel, map->defines);

  struct {
    rows_range range;
    int64_t words[2 * MAX_AXES + ROWS_MAX_OPERANDS * (1 + MAX_AXES) + MAP_MAX_NUMBERS + 1];
  } params;
  int64_t *word = params.words;
  for (int axis = 0; axis < plan->axes; axis++, word += sizeof(tide_divisor) / sizeof *word) {
    tide_divisor size = tide_divisor_of(tide_max(plan->size[axis], 1));
    memcpy(word, &size, sizeof size);
  }
  for (int k = 0; k < plan->operands; k++) {
    *word++ = (int64_t)(uintptr_t)map->operands[k].data + plan->start[k] * tide_dtype_size(map->operands[k].dtype);
    for (int axis = 0; axis < plan->axes; axis++) *word++ = plan->stride[k][axis];
  }
  for (int k = 0; k < map->numbers; k++) *word++ = map->number[k].as_i64;
  if (split && map->reductions > 0) {
    int64_t totals = map->reductions * range->rows * (plan->across ? plan->width : 1) * range->pieces;
    range->totals = tide_empty(TIDE_CUDA, TIDE_U8, TIDE_SHAPE(totals, ROWS_TOTAL_BYTES)).data;
  }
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
    plan.start[k] = 0;
    plan.sums_rows |= plan.layout[k] == ROWS_SUMMED;
  }
  plan.range = (rows_range){.length = add_axes(&plan, map, map->row_axes)};
  plan.row_axes = plan.axes;
  int64_t rows = plan.range.rows = add_axes(&plan, map, ~map->row_axes), length = plan.range.length;
  find_singles(&plan, map);
  if (rows > 0 && length <= SMALL_ROW && rows * length <= SMALL_COUNT && !plan.sums_rows)
    share_out_small(&plan);
  else if (rows > 0)
    choose_vectors(&plan, map), share_out(&plan, map);
  for (int k = map->inputs; k < plan.operands; k++) {
    tide_tensor *x = &map->operands[k];
    if (plan.layout[k] == ROWS_SUMMED)
      *x = new_parts(x, TIDE_SHAPE(1, plan.range.groups, length));
    else if (map->summed >> (k - map->inputs) & 1)
      *x = tide_reshape(x, TIDE_SHAPE(1, rows, 1));
  }
  if (rows == 0) return;
  if (!plan.across) walk_backwards(&plan);
  launch(&plan, map);
}
