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
  double *q = buffer, *k = q + size, *v = k + size, *out = v + width, *partner = out + width, *state = partner + width;
  double grad = 0; // the decay's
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
    bool ends_piece = scan->partner.storage && ((row + 1) % LINEAR_PIECE == 0 || row + 1 == at.s.length);
    if (ends_piece && scan->reverse)
      grad = tide_dot((const double *)state_row(&scan->checkpoints, piece, head, 0), state, size * width);
    memset(out, 0, (size_t)width * sizeof *out);
    for (int64_t i = 0; i < size; i++) {
      double query = scan->read_scale * q[i], key = scan->write_scale * k[i];
      for (int64_t j = 0; j < width; j++) {
        double value = before * state[i * width + j] + key * v[j];
        out[j] += query * value;
        state[i * width + j] = after * value;
      }
    }
    if (ends_piece && !scan->reverse) store_state(&scan->checkpoints, piece, head, state);
    tide_store(tide_element(&scan->out, offset_of(&scan->out, &at, row)), scan->out.dtype, 1, out, width);
    if (!scan->partner.storage) continue;
    load_token(partner, &scan->partner, &at, row);
    double *term = (double *)scan->terms.data + offset_of(&scan->terms, &at, row), own = tide_dot(partner, out, width);
    if (scan->reverse) {
      grad += *term - own;
      tide_write(&scan->decay_grad, offset_of(&scan->decay_grad, &at, row), grad);
    } else {
      *term = own;
    }
  }
  store_state(&scan->final, sequence, head, state);
}

void linear_scan_cpu(linear_scan *scan) {
  bool idle = tide_count(&scan->out) == 0 && (!scan->final.storage || tide_count(&scan->final) == 0);
  if (idle && !scan->sequences.offsets && !scan->sequences.lengths)
    return; // a batch with no elements may have any number of sequences
  int64_t heads = scan->out.shape[2], size = scan->q.shape[3], width = scan->v.shape[3];
  if (scan->partner.storage && !scan->reverse)
    scan->checkpoints =
        tide_empty(TIDE_CPU, TIDE_F64, TIDE_SHAPE(tide_tile_count(&scan->sequences, LINEAR_PIECE), heads, size, width));
  int64_t count = 2 * size + 3 * width + size * width;
  double *buffers = tide_thread_buffers(count);
#pragma omp parallel for schedule(dynamic) if (tide_count(&scan->out) * size >= TIDE_PARALLEL_WORK)
  for (int64_t task = 0; task < scan->sequences.count * heads; task++)
    scan_head(scan, task / heads, (int)(task % heads), tide_my_buffer(buffers, count));
}
