// Draws one class from each row of logits, with no sort. Classes rank by logit, and equal ones by lower index.
//
// Top-k selects the k-th logit. Top-p needs no threshold: a draw stands if the classes that outrank it weigh less than
// top_p of the whole, and is otherwise repeated among just those. They include all that top-p keeps, so the result
// has the right distribution, after about 1 + ln(1 / top_p) draws. Min-p leaves classes out of the draws, but not out
// of that whole.
#include <float.h>

#include "kernels/elementwise/copy.h"
#include "kernels/sample/params.h"
#include "kernels/sequences/sequences.h"

enum { MAX_CLASSES = 1 << 30 };

// Quickselect, which reorders the values.
static double kth_largest(double *values, int count, int k) {
  int low = 0, high = count - 1, goal = k - 1;
  for (uint64_t state = 1; low < high;) {
    state = state * 6364136223846793005U + 1; // scattered pivots, so that no natural order is slow
    double pivot = values[low + (int)((state >> 33) % (uint64_t)(high - low + 1))];
    int left = low, right = high;
    while (left <= right) {
      while (values[left] > pivot) left++;
      while (values[right] < pivot) right--;
      if (left > right) break;
      double moved = values[left];
      values[left++] = values[right], values[right--] = moved;
    }
    if (right < goal) low = left;
    if (goal < left) high = right;
  }
  return values[goal];
}

// Gives the sum of the weights, which are 0 outside the top k.
static double weigh(const sample_params *p, const double *logits, double largest, double *weights) {
  double least = -INFINITY, total = 0;
  if (p->top_k < p->classes)
    least = kth_largest(memcpy(weights, logits, p->classes * sizeof *logits), p->classes, p->top_k);
  int ties = p->top_k;
  for (int i = 0; i < p->classes; i++) ties -= logits[i] > least;
  for (int i = 0; i < p->classes; i++) {
    bool kept = logits[i] > least || (logits[i] == least && ties-- > 0);
    total += weights[i] = kept ? exp2(p->scale * (logits[i] - largest)) : 0;
  }
  return total;
}

static int sample_row(const sample_params *p, int64_t row, const double *logits, double *weights) {
  double largest = -INFINITY;
  for (int i = 0; i < p->classes; i++) largest = logits[i] > largest || isnan(logits[i]) ? logits[i] : largest;
  if (!isfinite(largest)) return tide_report(p->fault, row + 1, p->rows), 0;
  double total = weigh(p, logits, largest, weights), allowed = p->top_p * total;
  total = 0;
  for (int i = 0; i < p->classes; i++) total += weights[i] = weights[i] >= p->min_p ? weights[i] : 0;
  for (int draw = 0;; draw++) {
    tide_bits bits = sample_bits(sample_stream_of(p, row), draw, 0);
    double remaining = total * (bits.word[0] + bits.word[1] * 0x1p-32) * 0x1p-32;
    int chosen = 0;
    for (int i = 0; i < p->classes && remaining >= 0; i++)
      if (weights[i] > 0) chosen = i, remaining -= weights[i];
    if (p->top_p >= 1) return chosen;
    total = 0;
    for (int i = 0; i < p->classes; i++) {
      bool outranks = logits[i] > logits[chosen] || (logits[i] == logits[chosen] && i < chosen);
      total += weights[i] = outranks ? weights[i] : 0;
    }
    if (total <= allowed) return chosen;
  }
}

static void sample_cpu(const tide_tensor *logits, const sample_params *p) {
  int64_t room = 2 * logits->shape[1];
  double *buffers = tide_thread_buffers(room);
#pragma omp parallel for if (p->rows > 1 && tide_count(logits) >= TIDE_PARALLEL_WORK)
  for (int64_t row = 0; row < p->rows; row++) {
    double *values = tide_my_buffer(buffers, room);
    tide_load_row(values, logits, row);
    sample_finish(p, row, p->wanted && !p->wanted[row] ? 0 : sample_row(p, row, values, values + p->classes));
  }
}

static void sample_gpu(const tide_tensor *logits, const sample_params *p) {
  int threads = p->classes <= 4096 || logits->dtype == TIDE_F64 ? 256 : 1024;
  tide_kernel kernel = {
      "kernels/sample/sample.cu",
      "sample",
      {TIDE_TYPE("T", logits->dtype), TIDE_TYPE("REAL", tide_accumulator(logits->dtype)), TIDE_INT("THREADS", threads)},
      .blocks = p->rows,
      .threads = threads,
      .tuned = true};
  tide_launch(&kernel, p);
}

typedef struct {
  const tide_tensor *logits, *key, *wanted;
  tide_tensor *streams;
  double temperature, top_p, min_p;
  int64_t top_k;
} sample_args;

static void sample(const sample_args *a, tide_tensor *results) {
  const tide_tensor *x = a->logits;
  tide_check_floating(x, "logits");
  if (x->rank == 0 || x->shape[x->rank - 1] == 0 || x->shape[x->rank - 1] > MAX_CLASSES)
    tide_fail("logits must be [...,classes] with 1 to 2^30 classes, got %s", TIDE_SHAPE_TEXT(x));
  if (!(a->temperature > 0)) tide_fail("temperature must be above 0, got %g", a->temperature);
  if (a->top_k < 1) tide_fail("top_k must be at least 1, got %" PRId64, a->top_k);
  if (!(a->top_p >= 0 && a->top_p <= 1)) tide_fail("top_p must be from 0 to 1, got %g", a->top_p);
  if (!(a->min_p >= 0 && a->min_p <= 1)) tide_fail("min_p must be from 0 to 1, got %g", a->min_p);
  tide_tensor logits = tide_rows(x);
  tide_check_array(a->streams, "streams", TIDE_I64, TIDE_SHAPE(logits.shape[0], 3));
  if (a->streams && !tide_is_contiguous(a->streams)) tide_fail("streams must be contiguous");
  results[0] = tide_empty(x->device, TIDE_I64, x->rank - 1, x->shape);
  // A scale of 0 or infinity would make NaN of a logit that is -inf or the largest.
  bool wide = x->dtype == TIDE_F64;
  double scale = fmin(fmax(M_LOG2E / a->temperature, wide ? DBL_MIN : FLT_MIN), wide ? DBL_MAX : FLT_MAX);
  // Classes that hold just top_p are enough, and the rounding of their weights must not let another in.
  double top_p = a->top_p < 1 ? a->top_p * (1 - 0x1p-20) : 1;
  sample_params p = {tide_strided_of(&logits),
                     (int64_t *)results[0].data,
                     a->key ? tide_key_of(a->key) : NULL,
                     a->streams ? (uint64_t *)a->streams->data : NULL,
                     tide_counts(a->wanted, "wanted", logits.shape[0]),
                     logits.shape[0],
                     (int)logits.shape[1],
                     (int)tide_min(a->top_k, logits.shape[1]),
                     scale,
                     top_p,
                     a->min_p,
                     tide_fault_site_for(x->device, "row %lld of %lld of the logits has a NaN or +inf, or only -inf")};
  (x->device == TIDE_CUDA ? sample_gpu : sample_cpu)(&logits, &p);
}
static void sample_streams(const sample_args *a, tide_tensor *results) { sample(a, results); }

#define OPTIONS                                                                                                        \
  TIDE_OPTION(temperature, .fallback = 1), TIDE_OPTION(top_k, .fallback = MAX_CLASSES),                                \
      TIDE_OPTION(top_p, .fallback = 1), TIDE_OPTION(min_p)
TIDE_OP(sample, sample_args, TIDE_ARG(logits), TIDE_ARG(key), OPTIONS)
TIDE_OP(sample_streams, sample_args, TIDE_ARG(logits), TIDE_ARG(streams), TIDE_ARG(wanted), OPTIONS)
