// What linear attention and the delta rule have in common: their arguments, the checks, and the layouts of results.
#pragma once
#include "kernels/elementwise/copy.h"
#include "kernels/sequences/sequences.h"

typedef struct {
  const tide_tensor *q, *k, *v, *beta, *decay, *offsets, *lengths, *state, *grad, *state_grad, *kept;
  tide_tensor *changed_state; // only an update has it, and then the inputs are of one token
  double scale, eps;
  bool normalize, unit, return_state, wants_decay_grad, keeps;
} recurrence_args;

// Checked arguments. Each tensor has a batch and a length, whatever the caller's layout, and any strides.
typedef struct {
  tide_sequences sequences;
  tide_tensor q, k;           // [B,L,G,D]
  tide_tensor v;              // [B,L,H,Dv], of their dtype, which on the GPU is not f64
  tide_tensor beta;           // [B,L,H] of any floating-point dtype, or none
  tide_tensor decay;          // [B,L,H] or [B,L,H,D] of any floating-point dtype, or none
  tide_tensor initial, final; // [sequences,H,D,Dv] in f32 or f64, or none; in an update they are the same
  double scale;
  bool unit; // q and k are first divided by their lengths
} recurrence;

// With `normalize`, v gets a column of ones, and f16 becomes f32.
recurrence recurrence_of(const recurrence_args *a);
tide_tensor recurrence_out_grad(const recurrence_args *a, const recurrence *job); // [B,L,H,Dv], of q's dtype
tide_tensor recurrence_final_grad(const recurrence_args *a, const recurrence *job);

// A contiguous [B,L,heads,size], whose rows outside the sequences are 0.
tide_tensor recurrence_new_rows(const recurrence *job, int64_t heads, int64_t size, tide_dtype dtype);

// x [B,L,heads,...] in the caller's layout, contiguous; or none for none.
tide_tensor recurrence_result(const recurrence_args *a, const tide_tensor *x, tide_dtype dtype);
// The same for the gradient of q or k, which is first summed over the value heads of each key head if it has those.
tide_tensor recurrence_key_result(const recurrence_args *a, const tide_tensor *x);
