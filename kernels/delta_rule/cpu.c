// The delta rule on the CPU: token by token, in double. The backward pass keeps the state at the start of each piece
// of about sqrt(L) tokens, and computes a piece's states again when it gets there.
#include "kernels/delta_rule/delta_rule.h"

// One head of one sequence, and its current token.
typedef struct {
  const delta_job *job;
  int64_t sequence, batch, head, size, width;
  tide_sequence rows;
  double *q, *k, *factors, *dq, *dk, *dfactors; // [size]
  double *error, *out, *dv;                     // [width]; the error is v - k S
  double *states;                               // whatever is left of the buffer
  double beta, q_length, k_length;
} walk;

static int64_t buffer_count(const recurrence *in, int64_t states) {
  return 6 * in->q.shape[3] + 3 * in->v.shape[3] + states * in->q.shape[3] * in->v.shape[3];
}

static walk walk_of(const delta_job *job, int64_t task, double *buffer) {
  const recurrence *in = &job->in;
  int64_t heads = in->v.shape[2], sequence = task / heads;
  walk w = {job,
            sequence,
            tide_batch_entry(&in->sequences, sequence),
            task % heads,
            in->q.shape[3],
            in->v.shape[3],
            .rows = tide_sequence_at(&in->sequences, (int)sequence)};
  double **by_key[] = {&w.q, &w.k, &w.factors, &w.dq, &w.dk, &w.dfactors};
  double **by_value[] = {&w.error, &w.out, &w.dv};
  for (size_t i = 0; i < sizeof by_key / sizeof *by_key; i++, buffer += w.size) *by_key[i] = buffer;
  for (size_t i = 0; i < sizeof by_value / sizeof *by_value; i++, buffer += w.width) *by_value[i] = buffer;
  w.states = buffer;
  return w;
}

static int64_t offset_of(const walk *w, const tide_tensor *x, int row) {
  int64_t head = w->head / (w->job->in.v.shape[2] / x->shape[2]);
  return w->batch * x->stride[0] + (w->rows.start + row) * x->stride[1] + head * x->stride[2];
}

static void load_row(const walk *w, double *to, const tide_tensor *x, int row) {
  tide_load(to, tide_element(x, offset_of(w, x, row)), x->dtype, x->stride[3], x->shape[3]);
}

static void store_row(const walk *w, const tide_tensor *x, int row, const double *from) {
  tide_store(tide_element(x, offset_of(w, x, row)), x->dtype, x->stride[3], from, x->shape[3]);
}

static char *state_row(const walk *w, const tide_tensor *states, int64_t row) {
  return tide_element(states, w->sequence * states->stride[0] + w->head * states->stride[1] + row * states->stride[2]);
}

static void load_state(const walk *w, double *state, const tide_tensor *from) {
  memset(state, 0, (size_t)(w->size * w->width) * sizeof *state);
  for (int64_t i = 0; from->storage && i < w->size; i++)
    tide_load(state + i * w->width, state_row(w, from, i), from->dtype, from->stride[3], w->width);
}

static void store_state(const walk *w, const tide_tensor *to, const double *state) {
  for (int64_t i = 0; to->storage && i < w->size; i++)
    tide_store(state_row(w, to, i), to->dtype, to->stride[3], state + i * w->width, w->width);
}

static void add_scaled(double *to, double factor, const double *x, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) to[i] += factor * x[i];
}

// Gives the length that it divided by.
static double make_unit(double *x, int64_t count) {
  double length = sqrt(tide_dot(x, x, count) + DELTA_UNIT_EPS);
  for (int64_t i = 0; i < count; i++) x[i] /= length;
  return length;
}

static void unit_backward(double *grad, const double *unit, double length, int64_t count) {
  double along = tide_dot(grad, unit, count);
  for (int64_t i = 0; i < count; i++) grad[i] = (grad[i] - along * unit[i]) / length;
}

// Loads a token, and finds its error against the state before it.
static void read_token(walk *w, int row, const double *state) {
  const recurrence *in = &w->job->in;
  load_row(w, w->q, &in->q, row), load_row(w, w->k, &in->k, row), load_row(w, w->error, &in->v, row);
  if (in->unit) w->q_length = make_unit(w->q, w->size), w->k_length = make_unit(w->k, w->size);
  w->beta = in->beta.storage ? tide_read(&in->beta, offset_of(w, &in->beta, row)) : 1;
  if (in->decay.rank == 4) load_row(w, w->factors, &in->decay, row);
  double common = in->decay.rank == 3 ? exp(tide_read(&in->decay, offset_of(w, &in->decay, row))) : 1;
  for (int64_t i = 0; i < w->size; i++) w->factors[i] = in->decay.rank == 4 ? exp(w->factors[i]) : common;
  for (int64_t i = 0; w->job->corrects && i < w->size; i++)
    add_scaled(w->error, -w->k[i] * w->factors[i], state + i * w->width, w->width);
}

// `after` may be `before`.
static void advance(walk *w, int row, const double *before, double *after) {
  read_token(w, row, before);
  for (int64_t i = 0; i < w->size; i++) {
    double factor = w->factors[i], key = w->beta * w->k[i];
    for (int64_t j = 0; j < w->width; j++)
      after[i * w->width + j] = factor * before[i * w->width + j] + key * w->error[j];
  }
}

static void forward_head(walk *w) {
  const recurrence *in = &w->job->in;
  load_state(w, w->states, &in->initial);
  for (int row = 0; row < w->rows.used; row++) {
    advance(w, row, w->states, w->states);
    memset(w->out, 0, (size_t)w->width * sizeof *w->out);
    for (int64_t i = 0; i < w->size; i++) add_scaled(w->out, in->scale * w->q[i], w->states + i * w->width, w->width);
    store_row(w, &w->job->out, row, w->out);
  }
  store_state(w, &in->final, w->states);
}

static bool is_worth_threads(const recurrence *in) { return tide_count(&in->v) * in->q.shape[3] >= TIDE_PARALLEL_WORK; }

void delta_forward_cpu(delta_job *job) {
  const recurrence *in = &job->in;
  job->out = recurrence_new_rows(in, in->v.shape[2], in->v.shape[3], job->out_dtype);
  int64_t count = buffer_count(in, 1);
  double *buffers = tide_thread_buffers(count);
#pragma omp parallel for schedule(dynamic) if (is_worth_threads(in))
  for (int64_t task = 0; task < in->sequences.count * in->v.shape[2]; task++) {
    walk w = walk_of(job, task, tide_my_buffer(buffers, count));
    forward_head(&w);
  }
}

// Takes `grad` from the state after a token to the state before it, and stores the token's gradients.
static void backward_token(walk *w, const delta_grads *grads, int row, const double *before, double *grad) {
  const recurrence *in = &w->job->in;
  int64_t width = w->width;
  read_token(w, row, before);
  load_row(w, w->out, &grads->out, row);
  memset(w->dv, 0, (size_t)width * sizeof *w->dv);
  double written = w->beta * tide_dot(w->error, w->out, width), dfactor = 0;
  for (int64_t i = 0; i < w->size; i++) {
    w->dq[i] = in->scale * (w->factors[i] * tide_dot(before + i * width, w->out, width) + w->k[i] * written);
    add_scaled(grad + i * width, in->scale * w->q[i], w->out, width);
    add_scaled(w->dv, w->k[i], grad + i * width, width);
    w->dk[i] = w->beta * tide_dot(grad + i * width, w->error, width);
  }
  if (in->beta.storage) tide_write(&grads->beta, offset_of(w, &grads->beta, row), tide_dot(w->dv, w->error, width));
  for (int64_t j = 0; j < width; j++) w->dv[j] *= w->beta;
  for (int64_t i = 0; i < w->size; i++) {
    if (w->job->corrects) {
      w->dk[i] -= w->factors[i] * tide_dot(before + i * width, w->dv, width);
      add_scaled(grad + i * width, -w->k[i], w->dv, width);
    }
    for (int64_t j = 0; j < width; j++) grad[i * width + j] *= w->factors[i];
    dfactor += w->dfactors[i] = tide_dot(grad + i * width, before + i * width, width);
  }
  if (in->unit) unit_backward(w->dq, w->q, w->q_length, w->size), unit_backward(w->dk, w->k, w->k_length, w->size);
  store_row(w, &grads->q, row, w->dq), store_row(w, &grads->k, row, w->dk), store_row(w, &grads->v, row, w->dv);
  if (in->decay.rank == 4) store_row(w, &grads->decay, row, w->dfactors);
  if (in->decay.rank == 3) tide_write(&grads->decay, offset_of(w, &grads->decay, row), dfactor);
}

// The buffer holds the gradient, the first states of up to `piece` pieces, and the states of one piece.
static void backward_head(walk *w, const delta_grads *grads, int piece) {
  int64_t count = w->size * w->width;
  double *grad = w->states, *firsts = grad + count, *states = firsts + piece * count;
  int pieces = (int)tide_ceil_div(w->rows.used, piece);
  load_state(w, firsts, &w->job->in.initial), load_state(w, grad, &grads->final);
  for (int row = 0; row < (pieces - 1) * piece; row++) {
    double *next = firsts + (row / piece + 1) * count;
    advance(w, row, row % piece == 0 ? next - count : next, next);
  }
  for (int first = (pieces - 1) * piece; first >= 0; first -= piece) {
    int rows = (int)tide_min(piece, w->rows.used - first);
    memcpy(states, firsts + first / piece * count, (size_t)count * sizeof *states);
    for (int i = 0; i + 1 < rows; i++) advance(w, first + i, states + i * count, states + (i + 1) * count);
    for (int i = rows - 1; i >= 0; i--) backward_token(w, grads, first + i, states + i * count, grad);
  }
  store_state(w, &grads->initial, grad);
}

void delta_backward_cpu(const delta_job *job, delta_grads *grads) {
  const recurrence *in = &job->in;
  int64_t heads = in->v.shape[2];
  tide_dtype by_head = heads == in->q.shape[2] ? in->q.dtype : TIDE_F64;
  grads->q = recurrence_new_rows(in, heads, in->q.shape[3], by_head);
  grads->k = recurrence_new_rows(in, heads, in->q.shape[3], by_head);
  grads->v = recurrence_new_rows(in, heads, in->v.shape[3], in->v.dtype);
  if (in->beta.storage) grads->beta = tide_zeros(TIDE_CPU, in->beta.dtype, 3, in->beta.shape);
  if (in->decay.storage) grads->decay = tide_zeros(TIDE_CPU, in->decay.dtype, in->decay.rank, in->decay.shape);
  int piece = (int)sqrt(in->sequences.rows) + 1;
  int64_t count = buffer_count(in, 1 + 2 * piece);
  double *buffers = tide_thread_buffers(count);
#pragma omp parallel for schedule(dynamic) if (is_worth_threads(in))
  for (int64_t task = 0; task < in->sequences.count * heads; task++) {
    walk w = walk_of(job, task, tide_my_buffer(buffers, count));
    backward_head(&w, grads, piece);
  }
}
