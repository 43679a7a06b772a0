// A call goes one way: attention.c checks it and makes a job; cpu.c runs that, or gpu.c chooses kernels for it; and
// mma.c, hopper_forward.c or hopper_backward.c launches them.
#pragma once
#include "kernels/attention/params.h"
#include "kernels/elementwise/copy.h"

// `score` and `visible`, as CUDA or for the CPU as programs, or NULL.
typedef struct {
  const char *score, *visible, *bounds; // bounds is `visible` in interval arithmetic
  bool has_derivative;                  // that of `score` is not just 1
  bool by_head;                         // `visible` depends on the head
  bool gathers;                         // either reads a tensor by position, which takes many registers
  int tensor_count;
  tide_tensor tensors[ATTENTION_MAX_CAPTURES];
} attention_code;

// A checked call. Tensors have the four dimensions of params.h, and a missing one has no storage. On the GPU, heads
// are padded to whole vectors and aligned.
typedef struct {
  tide_tensor q, k, v, out, grad, dq, dk, dv, bias, mask, bias_grad, alibi, sinks, statistics, lse, lse_grad;
  attention_params params;
  attention_code code;
  int64_t splits; // 0 to choose
  bool deterministic, force_mma;
} attention_job;

static inline attention_rows attention_rows_of(const tide_tensor *x) {
  return (attention_rows){x->data, x->stride[0], x->stride[1], x->stride[2]};
}

static inline attention_grid attention_grid_of(const tide_tensor *x) {
  return (attention_grid){x->data, x->stride[0], x->stride[1], x->stride[2], x->stride[3]};
}

void tide_attention_cpu(const attention_job *job); // backward if it has a gradient
void tide_attention_gpu(attention_job *job);       // likewise
