// Linear attention on the CPU: token by token, in double.
#include "kernels/linear_attention/linear_attention.h"

typedef struct {
  linear_sequence s;
  int64_t heads;
  int head;
} place;

static int64_t offset_of(const tide_tensor *x, const place *at, int row) {
  linear_rows rows = linear_rows_of(x, at->heads);
  return linear_row_offset(&rows, &at->s, row, at->head);
}

static void load_token(double *to, const tide_tensor *x, const place *at, int row) {
  tide_load(to, tide_element(x, offset_of(x, at, row)), x->dtype, x->stride[3], x->shape[3]);
}

static char *state_row(const tide_tensor *states, int64_t index, int head, int64_t row) {
  return tide_element(states, index * states->stride[0] + head * states->stride[1] + row * states->stride[2]);
}

static void store_state(const tide_tensor *to, int64_t index, int head, const double *state) {
  for (int64_t i = 0; to->storage && i < to->shape[2]; i++)
    tide_store(state_row(to, index, head, i), to->dtype, to->stride[3], state + i * to->shape[3], to->shape[3]);
}

static void scan_head(const linear_scan *scan, int64_t sequence, int head, double *buffer) {
  const tide_tensor *initial = &scan->initial;
  int64_t size = scan->q.shape[3], width = scan->v.shape[3];
  double *q = buffer, *k = q + size, *v = k + size, *out = v + width, *state = out + width;
  place at = {linear_sequence_at(&scan->sequences, sequence), scan->out.shape[2], head};
  memset(state, 0, (size_t)(size * width) * sizeof *state);
  for (int64_t i = 0; initial->storage && i < size; i++)
    tide_load(state + i * width, state_row(initial, sequence, head, i), initial->dtype, initial->stride[3], width);

  for (int step = 0; step < at.s.length; step++) {
    int row = scan->reverse ? at.s.length - 1 - step : step;
    int64_t piece = at.s.first_piece + row / LINEAR_PIECE;
    double factor = scan->decay.storage ? exp(tide_read(&scan->decay, offset_of(&scan->decay, &at, row))) : 1;
    double before = scan->reverse ? 1 : factor, after = scan->reverse ? factor : 1;
    load_token(q, &scan->q, &at, row), load_token(k, &scan->k, &at, row), load_token(v, &scan->v, &at, row);
    if (!scan->reverse && row % LINEAR_PIECE == 0) store_state(&scan->checkpoints, piece, head, state);
    memset(out, 0, (size_t)width * sizeof *out);
    for (int64_t i = 0; i < size; i++) {
      double query = scan->read_scale * q[i], key = scan->write_scale * k[i];
      for (int64_t j = 0; j < width; j++) {
        double value = before * state[i * width + j] + key * v[j];
        out[j] += query * value;
        state[i * width + j] = after * value;
      }
    }
    if (scan->reverse && row % LINEAR_PIECE == 0) store_state(&scan->checkpoints, piece, head, state);
    tide_store(tide_element(&scan->out, offset_of(&scan->out, &at, row)), scan->out.dtype, 1, out, width);
  }
  store_state(&scan->final, sequence, head, state);
}

void linear_scan_cpu(const linear_scan *scan) {
  bool idle = tide_count(&scan->out) == 0 && (!scan->final.storage || tide_count(&scan->final) == 0);
  if (idle && !scan->sequences.offsets && !scan->sequences.lengths)
    return; // a batch with no elements may have any number of sequences
  int64_t heads = scan->out.shape[2], size = scan->q.shape[3], width = scan->v.shape[3];
  int64_t count = 2 * (size + width) + size * width;
  double *buffers = tide_thread_buffers(count);
#pragma omp parallel for schedule(dynamic) if (tide_count(&scan->out) * size >= TIDE_PARALLEL_WORK)
  for (int64_t task = 0; task < scan->sequences.count * heads; task++)
    scan_head(scan, task / heads, (int)(task % heads), tide_my_buffer(buffers, count));
}

void linear_decay_grad_cpu(const linear_scan *forward, const linear_scan *dq, const linear_scan *dk,
                           const tide_tensor *out) {
  int64_t heads = out->shape[2], size = forward->q.shape[3], state_size = dq->checkpoints.shape[2] * size;
  const double *q_grads = (const double *)dq->out.data, *k_grads = (const double *)dk->out.data;
  double *buffers = tide_thread_buffers(2 * size);
#pragma omp parallel for if (tide_count(&dq->out) >= TIDE_PARALLEL_WORK)
  for (int64_t task = 0; task < forward->sequences.count * heads; task++) {
    place at = {linear_sequence_at(&forward->sequences, task / heads), heads, (int)(task % heads)};
    double *q = tide_my_buffer(buffers, 2 * size), *k = q + size, grad = 0;
    for (int row = 0; row < at.s.length; row++) {
      int64_t piece = at.s.first_piece + row / LINEAR_PIECE, offset = offset_of(&dq->out, &at, row);
      if (row % LINEAR_PIECE == 0)
        grad = tide_dot((const double *)state_row(&dq->checkpoints, piece, at.head, 0),
                        (const double *)state_row(&dk->checkpoints, piece, at.head, 0), state_size);
      tide_write(out, offset_of(out, &at, row), grad);
      load_token(q, &forward->q, &at, row), load_token(k, &forward->k, &at, row);
      grad += tide_dot(k, k_grads + offset, size) - tide_dot(q, q_grads + offset, size);
    }
  }
}
