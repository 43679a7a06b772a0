// The delta rule, which each device implements. For each token, with a state S of [D,Dv]:
//
//   S = exp(decay) S;  S += k^T beta (v - k S);  out = scale q S
//
// Without the correction -k S it is linear attention, which comes here if it has a decay for each key channel.
#pragma once
#include "kernels/delta_rule/params.h"
#include "kernels/sequences/recurrence.h"

// Devices get only jobs with a sequence, and with D and Dv above 0. They must fill `final` even where L is 0.
typedef struct {
  recurrence in;
  bool corrects;
  tide_dtype out_dtype; // q's, unless linear attention normalises
  tide_tensor out;      // [B,L,H,Dv]: the forward pass makes it
  bool keeps;           // a backward pass will follow,
  tide_tensor kept;     // for which the forward one may leave a tensor here
} delta_job;

// The backward pass makes those from `q` to `decay`, in any floating-point dtype and with any strides.
typedef struct {
  tide_tensor out, final;  // given, with any strides; `final` may be none
  tide_tensor q, k;        // [B,L,G,D], or [B,L,H,D] to be summed
  tide_tensor v;           // of v's shape
  tide_tensor beta, decay; // of their inputs' shapes, if the job has those
  tide_tensor initial;     // contiguous, to be filled; or none
} delta_grads;

void delta_forward_cpu(delta_job *job);
void delta_forward_gpu(delta_job *job);
void delta_backward_cpu(const delta_job *job, delta_grads *grads);
void delta_backward_gpu(const delta_job *job, delta_grads *grads);

// The results are the output, the final state and what is kept.
void delta_forward(const recurrence_args *a, bool corrects, tide_tensor *results);
// The results are the gradients of q, k, v, the decay, the state and beta.
void delta_backward(const recurrence_args *a, bool corrects, tide_tensor *results);
