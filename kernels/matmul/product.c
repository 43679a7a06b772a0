// Checks a product, chooses its tiles, and launches product.cu.
#include "kernels/matmul/product.h"

#include <stdio.h>

#include "kernels/matmul/params.h"
#include "kernels/reduce/reduce.h"

enum { WIDTH = 8, UNIT_BYTES = 2, MOST_SIZE = 1 << 28, MULTIPLIERS = 8, BARRIER_BYTES = 1 << 10, MOST_STAGES = 6 };
enum { SUMMERS = 2 };     // warps, one for each panel of a
enum { MOST_SWAP = 128 }; // half of the widest tile
enum { BAND_ROWS = 2048, CACHED_BYTES = 8 << 20, LEAST_GROUP_TO_PAIR = 4096, MOST_SPLITS = 16, LEAST_SPLIT_STEPS = 16 };

// `step` is the time of one step of depth, in cycles: narrower tiles load more for each sum. The widest product leaves
// registers for only three finishing warps. But a warp's arithmetic delays the tensor core beside it, and so all four;
// a costly epilogue gains more from a warp beside each than it loses by products in two `parts`.
typedef struct {
  int columns, parts, finishers;
  double step;
} tile_shape;
static const tile_shape TILES[] = {{256, 1, 3, 1024}, {256, 2, 4, 1050}, {192, 1, 6, 810}, {128, 1, 4, 600}};

typedef struct {
  int64_t rows, columns, depth, groups;
  int schedule, gather, kinds[PRODUCT_MAX_OPERANDS];
  bool a_dense_in_depth, b_dense_in_depth, fp8, direct;
  const tile_shape *tile;
  int64_t cluster, splits;
} product_plan;

// Of the last axis but `back`, where absent axes have size 1, and repeated elements a stride of 0.
static int64_t size_of(const tide_tensor *x, int back) { return back < x->rank ? x->shape[x->rank - 1 - back] : 1; }
static int64_t stride_of(const tide_tensor *x, int back) {
  return size_of(x, back) > 1 ? x->stride[x->rank - 1 - back] : 0;
}

// Whether the copy engine can read x as rows along the last axis but `back`.
static bool is_dense_along(const tide_tensor *x, int back) {
  int64_t unit = TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype);
  bool fits = stride_of(x, back) == (size_of(x, back) > 1) && (uintptr_t)x->data % TIDE_VECTOR_BYTES == 0;
  for (int other = 0; other < x->rank; other++)
    fits &= other == back || size_of(x, other) == 1 || (stride_of(x, other) > 0 && stride_of(x, other) % unit == 0);
  return fits && stride_of(x, !back) <= MOST_SIZE;
}

static bool is_list(const tide_tensor *x) {
  return !x || (x->dtype == TIDE_I32 && x->rank == 1 && tide_is_contiguous(x));
}
static bool is_scale(const tide_tensor *x) { return !x || (x->dtype == TIDE_F32 && tide_count(x) == 1); }

static const char *read_matrices(product_plan *plan, const tide_product *p) {
  const tide_tensor *a = &p->a, *b = &p->b;
  if (a->device != TIDE_CUDA || tide_gpu()->architecture != 90) return "the tensors must be on a Hopper card";
  if (a->rank != 2 || (b->rank != 2 && (b->rank != 3 || !p->offsets)))
    return "a must be [M,K], and b [K,N] or with offsets [E,K,N]";
  plan->fp8 = tide_is_float8(a->dtype) && tide_is_float8(b->dtype);
  if (!plan->fp8 && (!tide_is_half(a->dtype) || a->dtype != b->dtype)) return "a and b must both be bf16, f16 or FP8";
  if (!is_list(p->offsets) || !is_list(p->a_rows) || !is_list(p->b_rows))
    return "offsets, a_rows and b_rows must be contiguous i32 vectors";
  if (!is_scale(p->a_scale) || !is_scale(p->b_scale) || (!plan->fp8 && (p->a_scale || p->b_scale)))
    return "a_scale and b_scale must be f32 scalars, for FP8";
  plan->schedule = !p->offsets ? SCHEDULE_PLAIN : b->rank == 3 ? SCHEDULE_ROW_GROUPS : SCHEDULE_DEPTH_GROUPS;
  plan->groups = p->offsets ? p->offsets->shape[0] - 1 : 1;
  if (b->rank == 3 && b->shape[0] != plan->groups) return "offsets must have one more element than b has groups";
  bool by_depth = plan->schedule == SCHEDULE_DEPTH_GROUPS;
  plan->a_dense_in_depth = !by_depth && is_dense_along(a, 0);
  plan->b_dense_in_depth = !by_depth && is_dense_along(b, 1);
  if ((!plan->a_dense_in_depth && !is_dense_along(a, 1)) || (!plan->b_dense_in_depth && !is_dense_along(b, 0)))
    return by_depth ? "for groups along K, a must be dense along M and b along N, with rows aligned to 16 bytes"
                    : "a and b must each be dense along one side, with rows aligned to 16 bytes";
  if (!plan->a_dense_in_depth && !by_depth && (p->offsets || p->a_rows))
    return "a must be dense along K for its rows to be grouped or gathered";
  if (p->b_rows && (!by_depth || p->a_rows)) return "b_rows is for groups along K, and not beside a_rows";
  plan->gather = p->a_rows ? GATHER_A : p->b_rows ? GATHER_B : GATHER_NONE;
  plan->rows = p->a_rows && !by_depth ? p->a_rows->shape[0] : a->shape[0], plan->columns = size_of(b, 0);
  plan->depth = p->a_rows && by_depth ? p->a_rows->shape[0] : a->shape[1];
  if (plan->depth != (p->b_rows ? p->b_rows->shape[0] : size_of(b, 1))) return "a and b must agree on K";
  if (plan->rows < 1 || plan->columns < 1 || plan->depth < 1 || plan->groups < 1) return "no size may be 0";
  double tiles = (double)tide_ceil_div(plan->rows, PRODUCT_ROWS) * (double)tide_ceil_div(plan->columns, PATCH);
  if (tide_max(plan->rows, tide_max(plan->columns, plan->depth)) > MOST_SIZE || tiles > MOST_SIZE)
    return "a size is too large";
  if (plan->columns % WIDTH != 0) return "N must be a multiple of 8";
  if (plan->fp8 && (!plan->a_dense_in_depth || !plan->b_dense_in_depth || plan->depth % TIDE_VECTOR_BYTES != 0))
    return "FP8 must be dense along K, which must be a multiple of 16";
  if (plan->gather == GATHER_A && size_of(a, by_depth) % WIDTH != 0)
    return "gathered rows must be a multiple of 8 long";
  if (p->b2 && (p->b2->dtype != b->dtype || !tide_has_shape(p->b2, b->rank, b->shape) ||
                !is_dense_along(p->b2, plan->b_dense_in_depth)))
    return "b2 must have the dtype and shape of b, and be dense along the same side";
  return NULL;
}

static const char *read_second_term(const product_plan *plan, const tide_product *p) {
  if (!p->next_a && !p->next_b && !p->next_b2) return NULL;
  if (!p->next_a || !p->next_b || !p->next_b2 != !p->b2) return "a second term needs a factor for each of the first's";
  if (p->offsets || p->a_rows || plan->fp8) return "a second term is not for groups, gathered rows or FP8";
  int64_t depth = size_of(p->next_a, 0);
  bool fits = depth > 0 && depth <= MOST_SIZE && p->next_a->dtype == p->a.dtype &&
              tide_has_shape(p->next_a, TIDE_SHAPE(plan->rows, depth)) &&
              is_dense_along(p->next_a, !plan->a_dense_in_depth);
  for (int i = 0; i < 1 + (p->b2 != NULL); i++) {
    const tide_tensor *b = i ? p->next_b2 : p->next_b;
    fits = fits && b->dtype == p->a.dtype && tide_has_shape(b, TIDE_SHAPE(depth, plan->columns)) &&
           is_dense_along(b, plan->b_dense_in_depth);
  }
  return fits ? NULL : "a second term must be [M,K2] by [K2,N], with the dtype and the aligned sides of the first";
}

static bool has_vectors(const tide_tensor *x) { return stride_of(x, 0) == 1 && tide_moves_in_vectors(x, WIDTH); }

static bool repeats(const product_plan *plan, const tide_tensor *x) {
  return (size_of(x, 1) > 1 && size_of(x, 1) < plan->rows) || (size_of(x, 0) > 1 && size_of(x, 0) < plan->columns);
}

// Both give -1 for an operand that the epilogue cannot take.
static int input_kind(const product_plan *plan, const tide_tensor *x) {
  int64_t shape[] = {plan->schedule == SCHEDULE_ROW_GROUPS ? plan->groups : 1, plan->rows, plan->columns};
  for (int back = 0; back < 2 && tide_count(x) > 0; back++)
    if (shape[2 - back] % size_of(x, back) == 0) shape[2 - back] = size_of(x, back);
  if (!tide_try_expand(x, 3, shape, &(tide_tensor){0})) return -1;
  if (stride_of(x, 0) == 0) return stride_of(x, 1) == 0 ? PER_TENSOR : PER_ROW;
  return !has_vectors(x) ? -1 : stride_of(x, 1) == 0 ? PER_COLUMN : PER_ELEMENT;
}

static int output_kind(const product_plan *plan, const tide_product *p, int k) {
  const tide_tensor *x = &p->operands[p->inputs + k];
  int64_t rows = size_of(x, 1), columns = size_of(x, 0);
  bool added = p->added >> k & 1, is_max = p->row_max >> k & 1, is_logsumexp = p->row_logsumexp >> k & 1;
  bool reducible = !plan->direct && tide_is_floating(x->dtype) && tide_is_contiguous(x);
  if (x->rank > 3 || size_of(x, 2) != (plan->schedule == SCHEDULE_DEPTH_GROUPS ? plan->groups : 1)) return -1;
  if (reducible && rows == plan->rows && columns == 1 && added + is_max + is_logsumexp <= 1)
    return is_max ? ROW_MAXIMA : is_logsumexp ? ROW_LOGSUMEXPS : ROW_SUMS;
  if (columns != plan->columns || is_max || is_logsumexp) return -1;
  if (rows == plan->rows && has_vectors(x) && (!added || (plan->direct && x->dtype == TIDE_F32))) return PER_ELEMENT;
  return reducible && rows == 1 && plan->schedule == SCHEDULE_PLAIN ? COLUMN_SUMS : -1;
}

static const char *read_epilogue(product_plan *plan, const tide_product *p) {
  if ((p->operands && p->outputs < 1) || p->inputs + p->outputs > PRODUCT_MAX_OPERANDS ||
      p->numbers > PRODUCT_MAX_NUMBERS)
    return "it takes an output, and at most 16 inputs and outputs and 32 numbers";
  if ((p->swap || p->swapped) && (p->swap < WIDTH || p->swap > MOST_SWAP || (p->swap & (p->swap - 1)) != 0 ||
                                  plan->columns % (2 * p->swap) != 0 || p->b2 || !p->body))
    return "swap must be a power of two from 8 to 128 that divides N / 2, with a body and without b2";
  if (!p->operands) return NULL;
  if (!p->body && (p->inputs > 0 || p->outputs > 1 || p->b2)) return "inputs, b2 and further outputs need a body";
  const tide_tensor *first = &p->operands[p->inputs];
  bool by_depth = plan->schedule == SCHEDULE_DEPTH_GROUPS;
  plan->direct = !p->body && (first->dtype == TIDE_F32 || (by_depth && tide_is_half(first->dtype))) &&
                 size_of(first, 1) == plan->rows && size_of(first, 0) == plan->columns;
  if (p->a_sums && (!plan->direct || plan->a_dense_in_depth || p->offsets || p->next_a))
    return "a_sums needs an a that is dense along M, and one plain product in f32";
  if (by_depth && !plan->direct) return "groups along K take no body, and an output of [E,M,N] in f32, bf16 or f16";
  for (int k = 0; k < p->inputs + p->outputs; k++) {
    const tide_tensor *x = &p->operands[k];
    const tide_tensor *factors[] = {&p->a, &p->b, p->b2, p->next_a, p->next_b, p->next_b2};
    for (size_t i = 0; i < sizeof factors / sizeof(tide_tensor *) && k >= p->inputs; i++)
      if (factors[i] && tide_may_overlap(x, factors[i])) return "an output overlaps a or b";
    plan->kinds[k] = k < p->inputs ? input_kind(plan, x) : output_kind(plan, p, k - p->inputs);
    if (plan->kinds[k] < 0 || stride_of(x, 1) > MOST_SIZE)
      return k < p->inputs ? "an input must broadcast or repeat to [M,N], in aligned vectors of 8 if it varies along N"
                           : "an output must be [M,N] in aligned vectors of 8, or a reduction of its rows or columns";
  }
  return NULL;
}

static int64_t tile_width(const tide_product *p, const tile_shape *tile) { return tile->columns / (p->b2 ? 2 : 1); }

static int64_t steps_of(const product_plan *plan) {
  return tide_ceil_div(plan->depth, plan->fp8 ? 2 * PRODUCT_DEPTH : PRODUCT_DEPTH);
}

// For groups of rows, a bound.
static int64_t tiles_of(const product_plan *plan, const tide_product *p) {
  int64_t down = tide_ceil_div(plan->rows, plan->cluster * PRODUCT_ROWS);
  down = plan->schedule == SCHEDULE_ROW_GROUPS ? down + plan->groups - 1 : down * plan->groups * plan->splits;
  return down * tide_ceil_div(plan->columns, tile_width(p, plan->tile));
}

// Roughly, in cycles. A tile takes as long as the slower of its main loop and the epilogue beside it.
static double cost_of(const product_plan *plan, const tide_product *p) {
  const double patch_cycles = 6500, store_cycles_a_column = 16, launch_cycles = 5000, bytes_a_cycle = 1500;
  const tile_shape *tile = plan->tile;
  int64_t parts = plan->schedule == SCHEDULE_DEPTH_GROUPS ? plan->groups : plan->splits;
  int64_t patches = tide_ceil_div(2 * tile_width(p, tile) / PATCH, tile->finishers);
  double second_steps = p->next_a ? (double)size_of(p->next_a, 0) / PRODUCT_DEPTH : 0;
  double loop = ((double)tide_ceil_div(steps_of(plan), parts) + second_steps) * tile->step;
  double epilogue = (double)patches * patch_cycles * (p->body ? 1 : 0.2);
  double each = plan->direct ? loop + store_cycles_a_column * tile->columns : fmax(loop + tile->step / 2, epilogue);
  double partial_bytes = 2.0 * sizeof(float) * (double)(plan->splits * plan->rows * plan->columns);
  return each * (double)tide_ceil_div(tiles_of(plan, p), tide_gpu()->multiprocessors / plan->cluster) +
         (plan->direct ? 0 : epilogue) + (plan->splits > 1 ? launch_cycles + partial_bytes / bytes_a_cycle : 0);
}

// With inputs to wait for, more stages or more warps were faster.
static bool is_bound_by_arithmetic(const product_plan *plan, const tide_product *p) {
  bool bound = p->costly && p->body && p->operands && plan->gather == GATHER_NONE;
  for (int k = 0; k < p->inputs && bound; k++) bound = plan->kinds[k] != PER_ELEMENT;
  return bound;
}

static const char *choose_tiles(product_plan *plan, const tide_product *p) {
  bool may_pair = plan->gather != GATHER_B;
  bool may_split = plan->direct && plan->schedule == SCHEDULE_PLAIN && !p->next_a && tide_is_contiguous(p->operands);
  // A pair wastes more of each group's last rows than sharing b gains, unless the groups are long.
  bool pairs = plan->schedule == SCHEDULE_ROW_GROUPS ? plan->rows / plan->groups >= LEAST_GROUP_TO_PAIR
                                                     : plan->rows > PRODUCT_ROWS;
  product_plan trial = *plan;
  trial.cluster = p->cluster ? p->cluster : 1 + (may_pair && pairs);
  if (trial.cluster < 1 || trial.cluster > 1 + may_pair) return "cluster must be 1, or without b_rows 2";
  double least = INFINITY;
  for (trial.tile = TILES; trial.tile < TILES + sizeof TILES / sizeof *TILES; trial.tile++) {
    if ((p->columns && trial.tile->columns != p->columns) || tile_width(p, trial.tile) % PATCH != 0) continue;
    if (p->swap && trial.tile->columns % (2 * p->swap) != 0) continue;
    if (trial.tile->parts > 1 && !is_bound_by_arithmetic(plan, p)) continue;
    for (trial.splits = 1; trial.splits <= (may_split ? MOST_SPLITS : 1); trial.splits++) {
      if (p->splits ? trial.splits != p->splits : trial.splits > 1 && steps_of(plan) < trial.splits * LEAST_SPLIT_STEPS)
        continue;
      double cost = cost_of(&trial, p);
      if (cost < least) least = cost, *plan = trial;
    }
  }
  return least < INFINITY ? NULL : "there is no such tile, or no such split";
}

static bool has_few_rows(const product_plan *plan, const tide_product *p) {
  bool plain = p->body && p->operands && !p->entry && !p->next_a && !p->offsets && !p->a_rows && !p->swap &&
               !p->a_sums && !p->columns && !p->cluster;
  for (int k = 0; k < p->inputs + p->outputs && plain; k++)
    plain = plan->kinds[k] < COLUMN_SUMS && !repeats(plan, &p->operands[k]) && p->operands[k].rank <= 2;
  return plain && tide_suits_few_rows(p);
}

static bool is_table_of_squares(const tide_tensor *x, int64_t rows, int64_t columns) {
  return !x || (x->dtype == TIDE_F64 && tide_is_contiguous(x) &&
                tide_has_shape(x, TIDE_SHAPE(tide_ceil_div(columns, FEW_ROWS_PART), rows)));
}

static const char *read_squares(const product_plan *plan, const tide_product *p) {
  if (!p->squares && !p->a_squares) return NULL;
  if (!has_few_rows(plan, p)) return "squares and a_squares are only for the kernel for few rows";
  if (!is_table_of_squares(p->squares, plan->rows, plan->columns) ||
      !is_table_of_squares(p->a_squares, plan->rows, plan->depth))
    return "squares must be contiguous f64 [ceil(N / 64),M], and a_squares [ceil(K / 64),M]";
  const tide_tensor *others[] = {&p->a, &p->b, p->b2, p->a_squares};
  for (int k = 0; p->squares && k < 4 + p->inputs + p->outputs; k++) {
    const tide_tensor *other = k < 4 ? others[k] : &p->operands[k - 4];
    if (other && tide_may_overlap(p->squares, other)) return "squares overlaps another tensor";
  }
  return p->eps >= 0 && p->eps < INFINITY ? NULL : "eps must be finite and at least 0";
}

static const char *make_plan(product_plan *plan, const tide_product *p) {
  const char *obstacle = read_matrices(plan, p);
  if (!obstacle) obstacle = read_second_term(plan, p);
  if (!obstacle) obstacle = read_epilogue(plan, p);
  if (!obstacle) obstacle = read_squares(plan, p);
  return obstacle ? obstacle : choose_tiles(plan, p);
}

bool tide_has_few_rows(const tide_product *product) {
  product_plan plan = {0};
  return !make_plan(&plan, product) && has_few_rows(&plan, product);
}

const char *tide_product_obstacle(const tide_product *product) { return make_plan(&(product_plan){0}, product); }

// `dense` counts back from the last axis. The dimensions are those of `at_depth` in main_loop.cuh.
static void describe(tile_map *map, const product_plan *plan, const tide_tensor *x, int dense, int box_rows) {
  int64_t bytes = tide_dtype_size(x->dtype), rows = size_of(x, !dense);
  int64_t row_bytes = tide_max(stride_of(x, !dense) * bytes, TIDE_VECTOR_BYTES);
  int64_t shift = plan->schedule == SCHEDULE_DEPTH_GROUPS ? rows : 0;
  tide_map_tiles(map, x->data, shift * row_bytes,
                 (int64_t[]){size_of(x, dense) * bytes / UNIT_BYTES, rows, 1, shift + 1, size_of(x, 2)},
                 (int64_t[]){row_bytes, row_bytes, row_bytes, tide_max(stride_of(x, 2) * bytes, TIDE_VECTOR_BYTES)},
                 box_rows);
}

static void describe_matrices(product_params *params, const product_plan *plan, const tide_product *p) {
  int a_dense = !plan->a_dense_in_depth, b_dense = plan->b_dense_in_depth;
  int b_box = b_dense ? plan->tile->columns / 2 : PRODUCT_DEPTH;
  const tide_tensor *terms[2][3] = {{p->a_rows ? NULL : &p->a, p->b_rows ? NULL : &p->b, p->b2},
                                    {p->next_a, p->next_b, p->next_b2}};
  for (int t = 0; t < 2; t++) {
    if (terms[t][0]) describe(&params->term[t].a, plan, terms[t][0], a_dense, a_dense ? PRODUCT_DEPTH : PRODUCT_ROWS);
    for (int i = 0; i < 2; i++)
      if (terms[t][1 + i]) describe(&params->term[t].b[i], plan, terms[t][1 + i], b_dense, b_box);
  }
  const tide_tensor *index = p->a_rows ? p->a_rows : p->b_rows;
  if (!index) return;
  const tide_tensor *x = p->a_rows ? &p->a : &p->b;
  int64_t bytes = tide_dtype_size(x->dtype);
  int dense = p->a_rows ? a_dense : b_dense;
  params->gathered.index = (const int *)index->data, params->gathered.data = x->data;
  params->gathered.rows = (uint32_t)size_of(x, !dense);
  params->gathered.columns = (uint32_t)(size_of(x, dense) * bytes / UNIT_BYTES);
  params->gathered.row_bytes = (uint32_t)(stride_of(x, !dense) * bytes);
}

static void define_epilogue(tide_kernel *kernel, const product_plan *plan, const tide_product *p) {
  if (plan->direct) {
    TIDE_DEFINE(kernel, TIDE_TYPE("RESULT", p->operands->dtype), TIDE_INT("ADDS", p->added & 1 && plan->splits == 1));
    return;
  }
  char list[PRODUCT_MAX_OPERANDS * 40];
  int64_t loaded_bytes = 0;
  for (int k = 0, length = 0; k < p->inputs + p->outputs; k++) {
    tide_dtype dtype = plan->kinds[k] >= COLUMN_SUMS ? TIDE_F32 : p->operands[k].dtype;
    length += snprintf(list + length, sizeof list - (size_t)length, "%sOperand<%d,%s,%d,%d,%d>", k > 0 ? "," : "", k,
                       tide_dtype_names[dtype], plan->kinds[k], k < p->inputs && repeats(plan, &p->operands[k]),
                       k < p->inputs && p->swapped >> k & 1);
    if (k < p->inputs && plan->kinds[k] == PER_ELEMENT) loaded_bytes += tide_dtype_size(dtype);
  }
  TIDE_DEFINE(kernel, TIDE_TEXT("BODY", p->body ? p->body : "OUTPUT(0, INPUT(0, f32))"),
              TIDE_TEXT("OPERANDS", tide_intern(list)), TIDE_INT("INPUTS", p->inputs),
              TIDE_INT("LOADED_BYTES", loaded_bytes), TIDE_INT("SWAP", p->swap));
}

static void launch(const product_params *params, const product_plan *plan, const tide_product *p) {
  int columns = plan->tile->columns, finishers = plan->direct ? 0 : plan->tile->finishers;
  int loaders = plan->gather && plan->direct ? 4 : 1, summers = p->a_sums ? SUMMERS : 0;
  int warps =
      MULTIPLIERS + finishers + summers + (plan->tile->parts > 1 ? 4 : loaders); // whole warpgroups trade registers
  int stage_bytes = (PRODUCT_ROWS + columns) * PRODUCT_DEPTH * UNIT_BYTES;
  int other_bytes = BARRIER_BYTES + (plan->direct ? 0 : PRODUCT_ROWS * (columns + WIDTH) * UNIT_BYTES);
  int stages = (int)tide_min((tide_gpu()->shared_bytes - other_bytes) / stage_bytes, MOST_STAGES);
  const char *entry = p->entry ? p->entry : "product";
  tide_kernel kernel = {
      "kernels/matmul/product.cu",
      entry,
      {TIDE_TEXT("ENTRY", entry), TIDE_TYPE("T", plan->fp8 ? TIDE_BF16 : p->a.dtype), TIDE_INT("FP8", plan->fp8),
       TIDE_INT("A_DENSE_IN_DEPTH", plan->a_dense_in_depth), TIDE_INT("B_DENSE_IN_DEPTH", plan->b_dense_in_depth),
       TIDE_INT("SCHEDULE", plan->splits > 1 ? SCHEDULE_SPLIT : plan->schedule), TIDE_INT("GATHER", plan->gather),
       TIDE_INT("GATED", p->b2 != NULL), TIDE_INT("TILE_COLUMNS", columns), TIDE_INT("CLUSTER", plan->cluster),
       TIDE_INT("STAGES", stages), TIDE_INT("FINISHERS", finishers), TIDE_INT("LOADERS", loaders),
       TIDE_INT("WARPS", warps), TIDE_INT("PARTS", plan->tile->parts),
       TIDE_INT("SHARED_BYTES", stages * stage_bytes + other_bytes), TIDE_INT("TERMS", p->next_a ? 2 : 1)},
      .blocks = plan->cluster * tide_min(tiles_of(plan, p), tide_gpu()->multiprocessors / plan->cluster),
      .threads = warps * TIDE_WARP,
      .shared_bytes = stages * stage_bytes + other_bytes,
      .tuned = p->inputs + p->outputs <= 6}; // the addresses of more may spill
  if (plan->fp8)                             // PTX names the formats as the dtypes are named, without "f8"
    TIDE_DEFINE(&kernel, TIDE_TEXT("A_FORMAT", tide_dtype_names[p->a.dtype] + 2),
                TIDE_TEXT("B_FORMAT", tide_dtype_names[p->b.dtype] + 2));
  TIDE_DEFINE(&kernel, TIDE_INT("SUMMERS", summers));
  define_epilogue(&kernel, plan, p);
  tide_launch(&kernel, params);
}

// How many partial results stand for each element of an operand: 0 if the kernel reaches it directly.
static int64_t parts_of(const product_plan *plan, int k) {
  if (plan->splits > 1) return plan->splits;
  if (plan->kinds[k] < COLUMN_SUMS) return 0;
  return tide_ceil_div(plan->kinds[k] == COLUMN_SUMS ? plan->rows : plan->columns, PATCH);
}

// A b that stays in the cache needs no bands, and whole rows of the result are then written together.
static int64_t band_of(const product_plan *plan, const tide_product *p) {
  int64_t b_bytes = steps_of(plan) * PRODUCT_DEPTH * UNIT_BYTES * plan->columns * (p->b2 ? 2 : 1);
  return b_bytes <= CACHED_BYTES ? 1 : BAND_ROWS / PRODUCT_ROWS / plan->cluster;
}

void tide_run_product(const tide_product *p) {
  product_plan plan = {0};
  const char *obstacle = make_plan(&plan, p);
  if (obstacle) tide_fail("%s; a is %s and b is %s", obstacle, TIDE_SHAPE_TEXT(&p->a), TIDE_SHAPE_TEXT(&p->b));
  if (has_few_rows(&plan, p)) {
    tide_run_few_rows(p, p->a.dtype);
    return;
  }
  int64_t split_steps = tide_ceil_div(steps_of(&plan), plan.splits);
  plan.splits = tide_ceil_div(steps_of(&plan), split_steps); // so that none is empty
  product_params params = {.rows = (int)plan.rows,
                           .columns = (int)plan.columns,
                           .depth = (int)(plan.fp8 ? plan.depth / 2 : plan.depth),
                           .second_depth = p->next_a ? (int)size_of(p->next_a, 0) : 0,
                           .groups = (int)(plan.groups * plan.splits),
                           .split_depth = (int)split_steps * PRODUCT_DEPTH,
                           .band = (int)band_of(&plan, p),
                           .offsets = p->offsets ? (const int *)p->offsets->data : NULL,
                           .scales = {p->a_scale ? (const float *)p->a_scale->data : NULL,
                                      p->b_scale ? (const float *)p->b_scale->data : NULL}};
  describe_matrices(&params, &plan, p);
  for (int k = 0; k < p->numbers; k++) params.number[k] = p->number[k];
  tide_tensor partials[PRODUCT_MAX_OPERANDS];
  for (int k = 0; k < p->inputs + p->outputs; k++) {
    const tide_tensor *x = &p->operands[k];
    params.operand[k] =
        (product_operand){x->data, stride_of(x, 2), (uint32_t)(stride_of(x, 1) * tide_dtype_size(x->dtype)),
                          (uint32_t)size_of(x, 1), (uint32_t)size_of(x, 0)};
    if (parts_of(&plan, k) == 0) continue;
    partials[k] = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(1, parts_of(&plan, k), tide_count(x)));
    params.operand[k] =
        (product_operand){partials[k].data, tide_count(x), (uint32_t)(plan.columns * (int64_t)sizeof(float))};
  }
  tide_tensor a_parts = {0};
  if (p->a_sums) {
    int64_t parts = plan.splits * tide_ceil_div(plan.columns, plan.tile->columns);
    a_parts = tide_empty(TIDE_CUDA, TIDE_F32, TIDE_SHAPE(1, parts, plan.rows));
    params.a_sums = (float *)a_parts.data;
  }
  launch(&params, &plan, p);
  if (p->a_sums) tide_sum_into(p->a_sums, &a_parts, true);
  for (int k = p->inputs; k < p->inputs + p->outputs; k++) {
    int kind = plan.kinds[k] == ROW_MAXIMA       ? REDUCE_MAX
               : plan.kinds[k] == ROW_LOGSUMEXPS ? REDUCE_EXPONENTIALS
                                                 : REDUCE_SUM;
    if (parts_of(&plan, k) > 0)
      tide_reduce(&(reduction){kind, partials[k], 1U << 1, p->operands[k], .divisor = 1,
                               .accumulate = p->added >> (k - p->inputs) & 1});
  }
}
