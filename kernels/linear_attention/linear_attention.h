// Both passes of linear attention are made of one scan, which each device implements.
#pragma once
#include "kernels/elementwise/copy.h"
#include "kernels/linear_attention/params.h"

// For each token: S *= exp(decay); S += write_scale k^T v; out = read_scale q S.
// In reverse, tokens are taken from the last, and each one's decay comes after its output.
typedef struct {
  tide_sequences sequences;
  tide_tensor q, k, v;        // [B,L,a divisor of H,size]
  tide_tensor decay;          // [B,L,H], or none
  tide_tensor out;            // [B,L,H,Dv], contiguous; rows outside the sequences must start as 0
  tide_tensor initial, final; // [sequences,H,D,Dv], or none; they may be the same if L is 1
  tide_tensor checkpoints;    // [pieces,H,D,Dv], or none: gets S at the edge before each piece's first token
  double read_scale, write_scale;
  bool reverse;
} linear_scan;

void linear_scan_cpu(const linear_scan *scan);
void linear_scan_gpu(const linear_scan *scan);

// At a piece's first token, the decay's gradient is the dot product of the state and its gradient, which are the
// checkpoints of the scans for dq and dk. From one token to the next it changes by k.dk - q.dq, so those scans' outputs
// must be unrounded. Starting afresh in each piece keeps rounding errors from piling up. `out` is [B,L,H].
typedef void linear_decay_grad(const linear_scan *forward, const linear_scan *dq, const linear_scan *dk,
                               const tide_tensor *out);
linear_decay_grad linear_decay_grad_cpu, linear_decay_grad_gpu;
