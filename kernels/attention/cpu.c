// Attention on the CPU, in double. A task is one key head of one sequence, and takes its queries one at a time.
#include "kernels/attention/program.h"

typedef struct {
  const attention_job *job;
  const attention_params *p;
  const attention_program *score, *visible;
  attention_sequence s;
  int kv_head, head, query;
  attention_range seen;
  double *k, *v, *dk, *dv;            // one row for each key
  double *weights, *slopes, *factors; // for each key: its probability, its score's derivative, and dropout's factor
} task;

static void add_scaled(double *restrict to, double factor, const double *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

static void *head_at(const task *t, const tide_tensor *x, int row, int head) {
  return tide_element(x, t->s.batch * x->stride[0] + row * x->stride[1] + head * x->stride[2]);
}

static void load_head(const task *t, double *to, const tide_tensor *x, int row, int head) {
  tide_load(to, head_at(t, x, row, head), x->dtype, 1, x->shape[3]);
}

static void load_key(const task *t, double *to, const tide_tensor *x, int key) {
  const tide_pages *pages = &t->p->pages;
  int64_t entry = pages->table ? (int)tide_page_of(pages, t->s.index, key, pages->size) : t->s.batch;
  int64_t row = pages->table ? key % pages->size : t->s.k.start + key;
  int64_t offset = entry * x->stride[0] + row * x->stride[1] + t->kv_head * x->stride[2];
  tide_load(to, tide_element(x, offset), x->dtype, 1, x->shape[3]);
}

static void store_head(const task *t, const tide_tensor *x, int row, int head, const double *from) {
  tide_store(head_at(t, x, row, head), x->dtype, 1, from, x->shape[3]);
}

static double product(const task *t, const double *q, int key) {
  const attention_params *p = t->p;
  double value = p->scale * tide_dot(q, t->k + (int64_t)key * p->head_size, p->head_size);
  if (p->softcap == 0) return value;
  double capped = tanh(value / p->softcap);
  t->slopes[key] = 1 - capped * capped;
  return p->softcap * capped;
}

static double biased(const task *t, double value, int key) {
  const attention_params *p = t->p;
  if (p->bias.data) value += tide_read(&t->job->bias, attention_grid_offset(&p->bias, &t->s, t->head, t->query, key));
  if (p->alibi.data)
    value -= tide_read(&t->job->alibi, t->s.index * p->alibi.batch + t->head * p->alibi.head) *
             fabs((double)t->query + t->s.shift - key);
  return value;
}

// Leaves the scores in `weights`, and fills the slopes.
static void find_scores(const task *t, const double *q) {
  const attention_grid *mask = &t->p->mask;
  attention_row row = {t->s.index, t->head, t->query + t->s.shift, t->seen, t->factors, t->weights, t->slopes};
  for (int key = t->seen.first; key < t->seen.end; key++) row.shown[key] = t->slopes[key] = 1;
  attention_run_visible(t->visible, &row);
  for (int key = t->seen.first; key < t->seen.end; key++) {
    if (mask->data && !((const bool *)mask->data)[attention_grid_offset(mask, &t->s, t->head, t->query, key)])
      row.shown[key] = 0;
    t->weights[key] = row.shown[key] != 0 ? product(t, q, key) : 0;
  }
  attention_run_score(t->score, &row);
  for (int key = t->seen.first; key < t->seen.end; key++)
    t->weights[key] = row.shown[key] != 0 ? biased(t, t->weights[key], key) : -INFINITY;
}

static double dropout_factor(const task *t, int key) {
  const tide_dropout *dropout = &t->p->dropout;
  if (!dropout->key) return 1;
  tide_bits bits = attention_dropout_bits(*dropout->key, (uint32_t)(t->s.index * t->p->heads + t->head), t->query / 16,
                                          key / 16, t->query % 8 * 4 + key % 8 / 2);
  return tide_kept(bits, key / 8 % 2 * 4 + t->query / 8 % 2 * 2 + key % 2, dropout->threshold) ? dropout->scale : 0;
}

// Fills the weights, slopes and factors, and gives the largest score and the sum of exponentials.
static void softmax_row(const task *t, const double *q, double statistics[2]) {
  double sink = t->p->sinks && t->query < t->s.q.used ? tide_read(&t->job->sinks, t->head) : -INFINITY, row_max = sink;
  find_scores(t, q);
  for (int key = t->seen.first; key < t->seen.end; key++) row_max = fmax(row_max, t->weights[key]);
  double sum = sink == -INFINITY ? 0 : exp(sink - row_max);
  for (int key = t->seen.first; key < t->seen.end; key++)
    sum += t->weights[key] = exp(t->weights[key] - (row_max == -INFINITY ? 0 : row_max));
  for (int key = t->seen.first; key < t->seen.end; key++) {
    t->weights[key] /= sum == 0 ? 1 : sum;
    t->factors[key] = dropout_factor(t, key);
  }
  statistics[0] = row_max, statistics[1] = sum;
}

static void forward_query(const task *t) {
  const attention_job *job = t->job;
  double q[ATTENTION_MAX_HEAD_SIZE], out[ATTENTION_MAX_HEAD_SIZE] = {0}, statistics[2];
  load_head(t, q, &job->q, t->s.q.start + t->query, t->head);
  softmax_row(t, q, statistics);
  for (int key = t->seen.first; key < t->seen.end; key++)
    add_scaled(out, t->weights[key] * t->factors[key], t->v + (int64_t)key * t->p->value_size, t->p->value_size);
  store_head(t, &job->out, t->s.q.start + t->query, t->head, out);
  int64_t row = attention_statistic_offset(t->p, &t->s, t->head, t->query);
  tide_store(tide_element(&job->statistics, 2 * row), job->statistics.dtype, 1, statistics, 2);
  if (job->lse.storage) tide_write(&job->lse, row, statistics[0] + log(statistics[1]));
}

static void backward_query(const task *t) {
  const attention_job *job = t->job;
  const attention_params *p = t->p;
  int64_t size = p->head_size, value_size = p->value_size;
  double q[ATTENTION_MAX_HEAD_SIZE], grad[ATTENTION_MAX_HEAD_SIZE], dq[ATTENTION_MAX_HEAD_SIZE] = {0}, statistics[2];
  load_head(t, q, &job->q, t->s.q.start + t->query, t->head);
  load_head(t, grad, &job->grad, t->s.q.start + t->query, t->head);
  softmax_row(t, q, statistics);
  double mean =
      job->lse_grad.storage ? -tide_read(&job->lse_grad, attention_statistic_offset(p, &t->s, t->head, t->query)) : 0;
  for (int key = t->seen.first; key < t->seen.end; key++) {
    add_scaled(t->dv + key * value_size, t->weights[key] * t->factors[key], grad, value_size);
    t->factors[key] *= tide_dot(grad, t->v + key * value_size, value_size); // now the gradient of the weight
    mean += t->weights[key] * t->factors[key];
  }
  for (int key = t->seen.first; key < t->seen.end && statistics[1] != 0; key++) {
    double score_grad = t->weights[key] * (t->factors[key] - mean);
    double product_grad = score_grad == 0 ? 0 : score_grad * t->slopes[key] * p->scale; // a hidden slope may be NaN
    if (p->bias_grad.data) {
      int64_t offset = attention_grid_offset(&p->bias_grad, &t->s, t->head, t->query, key);
      tide_write(&job->bias_grad, offset, tide_read(&job->bias_grad, offset) + score_grad);
    }
    add_scaled(dq, product_grad, t->k + key * size, size);
    add_scaled(t->dk + key * size, product_grad, q, size);
  }
  store_head(t, &job->dq, t->s.q.start + t->query, t->head, dq);
}

static void run_task(task *t, bool backward) {
  const attention_job *job = t->job;
  int64_t size = t->p->head_size, value_size = t->p->value_size;
  for (int key = 0; key < t->s.k.used && t->s.q.used > 0; key++) {
    load_key(t, t->k + key * size, &job->k, key);
    load_key(t, t->v + key * value_size, &job->v, key);
  }
  if (backward) {
    memset(t->dk, 0, (size_t)(t->s.k.owned * size) * sizeof(double));
    memset(t->dv, 0, (size_t)(t->s.k.owned * value_size) * sizeof(double));
  }
  int group = t->p->heads / t->p->kv_heads;
  for (t->head = t->kv_head * group; t->head < (t->kv_head + 1) * group; t->head++) {
    for (t->query = 0; t->query < t->s.q.owned; t->query++) {
      t->seen = attention_reach(t->p, &t->s, false, t->query);
      (backward ? backward_query : forward_query)(t);
    }
  }
  for (int key = 0; backward && key < t->s.k.owned; key++) {
    store_head(t, &job->dk, t->s.k.start + key, t->kv_head, t->dk + key * size);
    store_head(t, &job->dv, t->s.k.start + key, t->kv_head, t->dv + key * value_size);
  }
}

void tide_attention_cpu(const attention_job *job) {
  const attention_params p = job->params;
  bool backward = job->grad.storage;
  int64_t sequences = p.queries.count + (p.queries.offsets != NULL), keys = 0, width = p.head_size + p.value_size;
  for (int index = 0; index < sequences; index++) keys = tide_max(keys, attention_sequence_at(&p, index).k.owned);
  tide_raise_fault(TIDE_CPU);
  int64_t room = keys * ((backward ? 2 : 1) * width + 3);
  double *buffers = tide_thread_buffers(room);
  const attention_program *score = attention_read_program(job, job->code.score),
                          *visible = attention_read_program(job, job->code.visible);
  // Tasks may share entries of the bias's gradient.
#pragma omp parallel for schedule(dynamic) if (!p.bias_grad.data && tide_count(&job->q) * keys >= TIDE_PARALLEL_WORK)
  for (int64_t index = 0; index < sequences * p.kv_heads; index++) {
    task t = {job, &p, score, visible, attention_sequence_at(&p, (int)(index / p.kv_heads)), (int)(index % p.kv_heads)};
    t.weights = tide_my_buffer(buffers, room), t.slopes = t.weights + keys, t.factors = t.slopes + keys;
    t.k = t.factors + keys, t.v = t.k + keys * p.head_size;
    if (backward) t.dk = t.k + keys * width, t.dv = t.v + keys * width;
    run_task(&t, backward);
  }
}
