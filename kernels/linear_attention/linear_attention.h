// Both passes of linear attention are made of one scan, which each device implements.
#pragma once
#include "kernels/elementwise/copy.h"
#include "kernels/linear_attention/params.h"

// For each token: S *= exp(decay); S += write_scale k^T v; out = read_scale q S.
// In reverse, tokens are taken from the last, and each one's decay comes after its output.
//
// After a piece's last token, the decay's gradient is the dot product of the state and its gradient. From there each
// token back adds q.dq - k.dk, unrounded. Starting afresh in each piece keeps rounding errors from piling up. So the
// scan for dq writes q.dq to `terms` and makes the checkpoints, and the reversed one for dk reads both and finishes.
typedef struct {
  tide_sequences sequences;
  tide_tensor q, k, v;        // [B,L,a divisor of H,size]
  tide_tensor decay;          // [B,L,H], or none
  tide_tensor out;            // [B,L,H,Dv], contiguous; rows outside the sequences must start as 0
  tide_tensor initial, final; // [sequences,H,D,Dv], or none
  double read_scale, write_scale;
  bool reverse;
  tide_tensor partner;           // q in the scan for dq and k in that for dk, if they make the decay's gradient
  tide_tensor terms, decay_grad; // [B,L,H] in f32, or on the CPU f64
  tide_tensor checkpoints;       // S after each piece, in a layout of the device's own
} linear_scan;

void linear_scan_cpu(linear_scan *scan);
void linear_scan_gpu(linear_scan *scan);
