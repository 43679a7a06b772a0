// Rotary embedding, whose gradient is the same rotation the other way, and the positions of packed tokens.
#include "kernels/elementwise/copy.h"
#include "kernels/rotary/params.h"

enum { DEFAULT_BASE = 10000 };

typedef struct {
  const tide_tensor *x, *offsets, *positions, *frequencies;
  tide_operand start;
  double base;         // -INFINITY if left out
  int64_t size, heads; // INT64_MIN if left out
  bool interleaved;
} rotary_args;

typedef struct {
  tide_tensor x, out;    // [B,L,H,D]
  tide_tensor positions; // [B,L], or none
  int64_t pairs, heads;  // that are turned
  double base, direction;
} rotary_job;

typedef struct {
  const tide_tensor *offsets, *start;
  int64_t total, context;
} positions_args;

static void packed_positions(const positions_args *a, tide_tensor *results) {
  if (a->total < 0 || a->total > INT32_MAX) tide_fail("total must be from 0 to 2^31 - 1, got %" PRId64, a->total);
  if (a->context < 1) tide_fail("context must be at least 1, got %" PRId64, a->context);
  tide_device device = a->offsets->device;
  tide_sequences packed = tide_sequences_of(1, a->total, a->offsets, NULL);
  results[0] = tide_empty(device, TIDE_I32, 1, &a->total);
  positions_params p = {packed, tide_counts(a->start, "start", packed.count), (int32_t *)results[0].data, a->context,
                        tide_fault_site_for(device, "a sequence has %lld tokens, more than the context of %lld")};
  int64_t items = tide_max(a->total, packed.count + 1);
  tide_kernel kernel = {"kernels/rotary/positions.cu", "packed_positions",
                        .blocks = tide_ceil_div(items, ROTARY_THREADS), .threads = ROTARY_THREADS};
  if (device == TIDE_CUDA) tide_launch(&kernel, &p);
  for (int64_t item = 0; device == TIDE_CPU && item < items; item++) find_position(&p, item);
}
TIDE_OP(packed_positions, positions_args, TIDE_ARG(offsets), TIDE_ARG(total), TIDE_OPTION(start),
        TIDE_OPTION(context, .fallback = INT32_MAX))

static tide_tensor checked_positions(const rotary_args *a, int64_t batch, int64_t length) {
  tide_tensor view = {0};
  const tide_tensor *positions = a->positions;
  if (!positions) return view;
  tide_check_ids(positions, "positions");
  bool fits = positions->rank > 0 && positions->shape[positions->rank - 1] == length &&
              tide_try_expand(positions, TIDE_SHAPE(batch, length), &view);
  if (!fits)
    tide_fail("positions must be %s for x %s, got %s", a->x->rank == 3 ? "[total]" : "[L] or [B,L]",
              TIDE_SHAPE_TEXT(a->x), TIDE_SHAPE_TEXT(positions));
  return view;
}

// How many columns of a head are turned.
static int64_t checked_size(const rotary_args *a) {
  const tide_tensor *frequencies = a->frequencies;
  int64_t head_size = a->x->shape[a->x->rank - 1], size = a->size == INT64_MIN ? head_size : a->size;
  if (frequencies) {
    if (a->base != -INFINITY || a->size != INT64_MIN) tide_fail("give either frequencies, or base and size");
    if (frequencies->dtype != TIDE_F32 && frequencies->dtype != TIDE_F64)
      tide_fail("frequencies must be f32 or f64, got %s", tide_dtype_names[frequencies->dtype]);
    if (frequencies->rank != 1 || frequencies->shape[0] > head_size / 2)
      tide_fail("frequencies must be [R/2], with R at most the head size of x %s, got %s", TIDE_SHAPE_TEXT(a->x),
                TIDE_SHAPE_TEXT(frequencies));
    size = 2 * frequencies->shape[0];
  }
  if (size < 0 || size > head_size || size % 2 != 0)
    tide_fail("size must be even and from 0 to the head size of x %s, got %" PRId64 "%s", TIDE_SHAPE_TEXT(a->x), size,
              a->size == INT64_MIN ? " (the default)" : "");
  if (size / 2 > ROTARY_MAX_ANGLES)
    tide_fail("at most %d columns of a head can be turned, got %" PRId64, 2 * ROTARY_MAX_ANGLES, size);
  return size;
}

static int64_t position_of(const rotary_args *a, const tide_tensor *positions, int64_t batch, int64_t token) {
  const tide_tensor *starts = a->start.tensor;
  int64_t start = starts ? tide_read_integer(starts, batch * starts->stride[0]) : (int64_t)a->start.number;
  if (!positions->storage) return start + token;
  return start + tide_read_integer(positions, batch * positions->stride[0] + token * positions->stride[1]);
}

static void turn_head(double *head, const double *cosines, const double *sines, int64_t pairs, bool interleaved) {
  for (int64_t i = 0; i < pairs; i++) {
    double *first = head + (interleaved ? 2 * i : i), *second = first + (interleaved ? 1 : pairs);
    double turned = *first * cosines[i] - *second * sines[i];
    *second = *first * sines[i] + *second * cosines[i];
    *first = turned;
  }
}

static void rotary_cpu(const rotary_args *a, const rotary_job *job) {
  const tide_tensor *x = &job->x;
  int64_t length = x->shape[1], heads = x->shape[2], size = x->shape[3], pairs = job->pairs;
  double *frequencies = (double *)tide_empty(TIDE_CPU, TIDE_F64, 1, &pairs).data;
  for (int64_t i = 0; i < pairs; i++)
    frequencies[i] = a->frequencies ? tide_read(a->frequencies, i * a->frequencies->stride[0])
                                    : pow(job->base, -(double)i / (double)pairs);
  double *buffers = tide_thread_buffers(size + 2 * pairs);
#pragma omp parallel for if (tide_count(x) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < x->shape[0] * length; row++) {
    double *values = tide_my_buffer(buffers, size + 2 * pairs), *cosines = values + size, *sines = cosines + pairs;
    int64_t batch = row / length, token = row % length;
    double position = job->direction * (double)position_of(a, &job->positions, batch, token);
    for (int64_t i = 0; i < pairs; i++) {
      double angle = position * frequencies[i];
      cosines[i] = cos(angle), sines[i] = sin(angle);
    }
    for (int64_t head = 0; head < heads; head++) {
      int64_t offset = batch * x->stride[0] + token * x->stride[1] + head * x->stride[2];
      tide_load(values, tide_element(x, offset), x->dtype, x->stride[3], size);
      if (head < job->heads) turn_head(values, cosines, sines, pairs, a->interleaved);
      tide_store(tide_element(&job->out, (row * heads + head) * size), x->dtype, 1, values, size);
    }
  }
}

static void rotary_gpu(const rotary_args *a, const rotary_job *job) {
  const tide_tensor *x = &job->x;
  int64_t widest = TIDE_VECTOR_BYTES / tide_dtype_size(x->dtype), width = widest;
  int64_t run = a->interleaved ? 2 * job->pairs : job->pairs; // no vector may cross the end of one
  while (width > 1 && (run % width != 0 || !tide_moves_in_vectors(x, width))) width /= 2;
  int64_t tokens = widest * ROTARY_THREADS * ROTARY_THREAD_VECTORS / (x->shape[2] * x->shape[3]);
  tokens = tide_max(1, tide_min(tokens, ROTARY_MAX_ANGLES / job->pairs));
  tide_kernel kernel = {"kernels/rotary/rotary.cu",
                        "rotary",
                        {TIDE_TYPE("T", x->dtype), TIDE_TYPE("REAL", tide_accumulator(x->dtype)),
                         TIDE_TYPE("POSITION", a->positions ? a->positions->dtype : TIDE_I64),
                         TIDE_TYPE("FREQUENCY", a->frequencies ? a->frequencies->dtype : TIDE_F32),
                         TIDE_INT("HEADS", x->shape[2]), TIDE_INT("D", x->shape[3]), TIDE_INT("PAIRS", job->pairs),
                         TIDE_INT("TURNED_HEADS", job->heads), TIDE_INT("INTERLEAVED", a->interleaved),
                         TIDE_INT("WIDTH", width), TIDE_INT("TOKENS", tokens)},
                        .blocks = x->shape[0] * tide_ceil_div(x->shape[1], tokens),
                        .threads = ROTARY_THREADS,
                        .tuned = true};
  rotary_params p = {.x = tide_heads_of(x),
                     .out = job->out.data,
                     .positions = tide_strided_of(&job->positions),
                     .starts = tide_strided_of(a->start.tensor),
                     .frequencies = tide_strided_of(a->frequencies),
                     .length = x->shape[1],
                     .start = (int64_t)a->start.number,
                     .log2_ratio = -log2(job->base) / (double)job->pairs,
                     .direction = job->direction};
  tide_launch(&kernel, &p);
}

static tide_tensor turned(const rotary_args *a, double direction) {
  tide_check_floating(a->x, "x");
  if (a->x->rank != 3 && a->x->rank != 4)
    tide_fail("x must be [B,L,H,D] or packed [total,H,D], got %s", TIDE_SHAPE_TEXT(a->x));
  rotary_job job = {tide_with_batch(a->x), .pairs = checked_size(a) / 2,
                    .base = a->base == -INFINITY ? DEFAULT_BASE : a->base, .direction = direction};
  if (!(job.base > 0 && isfinite(job.base))) tide_fail("base must be finite and greater than 0, got %g", job.base);
  job.heads = a->heads == INT64_MIN ? job.x.shape[2] : a->heads;
  if (job.heads < 0 || job.heads > job.x.shape[2])
    tide_fail("heads must be from 0 to the heads of x %s, got %" PRId64, TIDE_SHAPE_TEXT(a->x), job.heads);
  job.positions = checked_positions(a, job.x.shape[0], job.x.shape[1]);
  tide_check_array(a->start.tensor, "start", TIDE_I32, 1, job.x.shape);
  if (!a->start.tensor && !(fabs(a->start.number) <= 0x1p53 && a->start.number == floor(a->start.number)))
    tide_fail("start must be an integer or an i32 tensor, got %g", a->start.number);
  if (job.pairs == 0 || job.heads == 0) return tide_clone(a->x, a->x->dtype);
  tide_tensor out = tide_empty_like(a->x, a->x->dtype);
  job.out = tide_with_batch(&out);
  if (tide_count(&out) > 0) (out.device == TIDE_CUDA ? rotary_gpu : rotary_cpu)(a, &job);
  return out;
}

// Offsets become positions, which take in a start for each sequence.
static tide_tensor turned_in_sequences(const rotary_args *a, double direction) {
  if (!a->offsets) return turned(a, direction);
  if (a->positions) tide_fail("give only one of offsets and positions");
  if (a->x->rank != 3) tide_fail("x must be [total,H,D], as offsets are given, got %s", TIDE_SHAPE_TEXT(a->x));
  tide_tensor positions;
  packed_positions(&(positions_args){a->offsets, a->start.tensor, a->x->shape[0], INT32_MAX}, &positions);
  rotary_args placed = *a;
  placed.positions = &positions, placed.start.tensor = NULL;
  return turned(&placed, direction);
}

static void rotary_forward(const rotary_args *a, tide_tensor *results) { results[0] = turned_in_sequences(a, 1); }
static void rotary_backward(const rotary_args *a, tide_tensor *results) { results[0] = turned_in_sequences(a, -1); }

#define OPTIONS                                                                                                        \
  TIDE_OPTION(interleaved), TIDE_OPTION(offsets), TIDE_OPTION(positions), TIDE_OPTION(start),                          \
      TIDE_OPTION(frequencies), TIDE_OPTION(base, .fallback = -INFINITY),                                              \
      TIDE_OPTION(size, .fallback = (double)INT64_MIN), TIDE_OPTION(heads, .fallback = (double)INT64_MIN)
TIDE_OP(rotary_forward, rotary_args, TIDE_ARG(x), OPTIONS)
TIDE_OP(rotary_backward, rotary_args, TIDE_PARAMETER("grad", x), OPTIONS)
