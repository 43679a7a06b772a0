// Chooses the variant of an add_norm kernel, and launches it.
#include "kernels/add_norm/add_norm.h"
#include "kernels/add_norm/params.h"

enum { WIDTH = TIDE_DROPOUT_GROUP, MAX_ROW_THREADS = 512, MAX_FORWARD_VECTORS = 4, MAX_BACKWARD_VECTORS = 2 };
enum { FORWARD_BLOCK = 128, BACKWARD_BLOCK = 384 }; // threads, unless one row takes more

// How a row is dealt out: each of `row_threads` takes `vectors` of it, or with 0 loops and reads again.
typedef struct {
  int64_t width, row_threads, vectors, threads;
} row_plan;

static int64_t round_up_threads(int64_t count) {
  return count < TIDE_WARP ? tide_power_of_two_above(count) : tide_ceil_div(count, TIDE_WARP) * TIDE_WARP;
}

// As in decoding, where the time is that of one row.
static bool has_few_rows(const add_norm_job *job) { return job->rows <= 2L * tide_gpu()->multiprocessors; }

static row_plan plan_rows(const add_norm_job *job, bool backward) {
  row_plan plan = {WIDTH, MAX_ROW_THREADS, 0, 0};
  const tide_tensor *tensors[] = {&job->x,       &job->residual, &job->sum,         &job->y,  &job->grad_sum,
                                  &job->weight,  &job->bias,     &job->x2,          &job->y2, &job->saved_x,
                                  &job->weight2, &job->bias2,    &job->column_scale};
  for (size_t i = 0; i < sizeof tensors / sizeof(tide_tensor *); i++)
    if (!tide_moves_in_vectors(tensors[i], WIDTH)) plan.width = 1;
  int64_t row_vectors = job->columns / plan.width, least_slots = INT64_MAX;
  int64_t max_vectors = plan.width == 1 ? 8 : backward ? MAX_BACKWARD_VECTORS : MAX_FORWARD_VECTORS;
  if (job->statistics.dtype == TIDE_F64) max_vectors /= 2;
  // The fewest idle threads. On a tie, forward takes fewer for a row; but more if rows are few, and so does backward,
  // which is short of registers.
  bool spreads = backward || has_few_rows(job);
  for (int64_t vectors = 1; vectors <= max_vectors; vectors++) {
    int64_t row_threads = round_up_threads(tide_ceil_div(row_vectors, vectors)), slots = row_threads * vectors;
    if (row_threads > MAX_ROW_THREADS || slots > least_slots - spreads || (vectors > 1 && row_threads < TIDE_WARP / 2))
      continue;
    least_slots = slots, plan.row_threads = row_threads, plan.vectors = vectors;
  }
  // Two vectors of two outputs need the registers that a block of BACKWARD_BLOCK has, so a wider row is read again.
  if (backward && job->weight2.storage && plan.width > 1 && plan.vectors > 1) {
    bool fits = plan.row_threads <= BACKWARD_BLOCK;
    plan.row_threads = fits ? BACKWARD_BLOCK : MAX_ROW_THREADS;
    plan.vectors = fits ? plan.vectors : 0;
  }
  int64_t block = backward && job->statistics.dtype == TIDE_F32 ? BACKWARD_BLOCK : FORWARD_BLOCK;
  plan.threads = plan.row_threads * tide_max(1, block / plan.row_threads);
  return plan;
}

// Blocks of the backward kernel on each multiprocessor. Two fit only where a thread holds little.
static int64_t resident_blocks(const add_norm_job *job, row_plan plan) {
  bool plain = !job->weight2.storage && !job->column_scale.storage && !job->x2.storage && !add_norm_scales_rows(job) &&
               !job->input_rows.storage && !job->output_rows.storage;
  plain = plain && (!job->sums_x || plan.threads <= BACKWARD_BLOCK);
  return plain && plan.vectors * plan.width <= WIDTH && job->statistics.dtype == TIDE_F32 ? 2 : 1;
}

static add_norm_params params_of(const add_norm_job *job) {
  return (add_norm_params){.x = tide_strided_of(&job->x),
                           .residual = tide_strided_of(&job->residual),
                           .sum = tide_strided_of(&job->sum),
                           .y = tide_strided_of(&job->y),
                           .grad_sum = tide_strided_of(&job->grad_sum),
                           .weight = job->weight.data,
                           .bias = job->bias.data,
                           .statistics = job->statistics.data,
                           .partials = job->partials.data,
                           .rows = job->rows,
                           .columns = job->columns,
                           .eps = job->eps,
                           .dropout = job->dropout,
                           .x2 = tide_strided_of(&job->x2),
                           .y2 = tide_strided_of(&job->y2),
                           .saved_x = tide_strided_of(&job->saved_x),
                           .weight2 = job->weight2.data,
                           .bias2 = job->bias2.data,
                           .column_scale = job->column_scale.data,
                           .row_scales = job->row_scales.data,
                           .row_scale = job->row_scale,
                           .input_rows = (const int64_t *)job->input_rows.data,
                           .output_rows = (const int64_t *)job->output_rows.data};
}

#define TYPE_OR_NONE(label, tensor) TIDE_TEXT(label, (tensor).storage ? tide_dtype_names[(tensor).dtype] : "None")

void tide_add_norm_gpu(add_norm_job *job, bool backward) {
  row_plan plan = plan_rows(job, backward);
  int64_t blocks = tide_ceil_div(job->rows, plan.threads / plan.row_threads), resident = resident_blocks(job, plan);
  if (backward) {
    blocks = tide_min(blocks, tide_gpu()->multiprocessors * resident);
    job->partials =
        tide_empty(TIDE_CUDA, job->statistics.dtype, TIDE_SHAPE(add_norm_column_grads(job), blocks, job->columns));
  }
  bool few_rows = !backward && has_few_rows(job) && plan.vectors == 1 && !job->dropout.key;
  // Where a block holds several rows, the registers that this takes cost more than it gains.
  bool exactly = !backward && (plan.threads == plan.row_threads || few_rows) &&
                 plan.row_threads * plan.vectors * plan.width == job->columns;
  tide_kernel kernel = {backward ? "kernels/add_norm/backward.cu" : "kernels/add_norm/forward.cu",
                        backward ? "add_norm_backward" : "add_norm_forward",
                        {TIDE_TYPE("X", job->y.dtype), TYPE_OR_NONE("RESIDUAL", job->residual),
                         TIDE_TYPE("SUM", job->sum_dtype), TYPE_OR_NONE("GRAD_SUM", job->grad_sum),
                         TYPE_OR_NONE("WEIGHT", job->weight), TYPE_OR_NONE("BIAS", job->bias),
                         TIDE_TYPE("REAL", job->statistics.dtype), TIDE_INT("CENTRED", job->centred),
                         TIDE_INT("DROPOUT", job->dropout.key != NULL), TIDE_INT("WIDTH", plan.width),
                         TIDE_INT("ROW_THREADS", plan.row_threads), TIDE_INT("VECTORS", plan.vectors),
                         TIDE_INT("THREADS", plan.threads), TIDE_INT("RESIDENT", resident)},
                        .blocks = blocks,
                        .threads = (int)plan.threads,
                        .tuned = plan.width > 1};
  kernel.tuned &= !job->dropout.key || tide_gpu()->architecture <= 90; // later cards' code for it needs more registers
  TIDE_DEFINE(&kernel, TYPE_OR_NONE("X2", job->x2), TYPE_OR_NONE("WEIGHT2", job->weight2),
              TYPE_OR_NONE("BIAS2", job->bias2), TYPE_OR_NONE("COLUMN_SCALE", job->column_scale),
              TIDE_INT("ROW_SCALE", add_norm_scales_rows(job)), TIDE_INT("INPUT_ROWS", job->input_rows.storage != NULL),
              TIDE_INT("OUTPUT_ROWS", job->output_rows.storage != NULL), TIDE_INT("EXACTLY", exactly),
              TIDE_INT("SUMS_X", job->sums_x), TIDE_INT("FEW_ROWS", few_rows));
  add_norm_params params = params_of(job);
  tide_launch(&kernel, &params);
}
