#ifndef TIDE_ATTENTION_H
#define TIDE_ATTENTION_H

#include "kernels/attention/params.h"
#include "kernels/common/host.h"

// `score` and `visible`, as CUDA or for the CPU as programs, or NULL.
typedef struct {
  const char *score, *visible, *bounds; // bounds is `visible` in interval arithmetic
  bool bends;                           // the derivative of `score` is not just 1
  bool by_head;                         // `visible` depends on the head
  bool gathers;                         // either reads a tensor by position, which takes many registers
  int tensor_count;
  tide_tensor tensors[ATTENTION_MAX_CAPTURES];
} attention_code;

// A checked call. Tensors have the four dimensions of params.h, and a missing one has no storage. On the GPU, heads
// are padded to whole vectors and aligned.
typedef struct {
  tide_tensor q, k, v, out, grad, dq, dk, dv, bias, mask, mask_cells, bias_grad, alibi, statistics, lse, lse_grad;
  attention_params params; // attention_params_of fills in the tensors
  attention_code code;
  int64_t splits; // 0 to choose
  bool deterministic, force_mma;
} attention_job;

attention_params attention_params_of(const attention_job *job);
void tide_attention_cpu(const attention_job *job); // backward if it has a gradient
void tide_attention_gpu(attention_job *job);       // likewise

#endif
