// What the host sides of the two GPU kernel families share.
#ifndef TIDE_ATTENTION_GPU_H
#define TIDE_ATTENTION_GPU_H

#include "kernels/attention/attention.h"

// A kernel with the constants of scores.cuh defined, to which a family adds its own.
tide_kernel attention_kernel(const attention_job *job, const char *source, const char *entry);
// How many tiles of `rows` cover the queries, or by key the keys, of one head. Packed input gets an upper bound.
int64_t attention_tiles(const attention_params *p, bool by_key, int64_t rows);
// If the job has `visible`, finds the steps that each of a kernel's tiles must take.
void attention_find_routes(const attention_job *job, attention_params *p, int64_t tiles, attention_tiling tiling);

void attention_forward_mma(const attention_job *job);
void attention_backward_mma(const attention_job *job, bool by_key); // by key, it adds to dq if the job has one

bool attention_suits_hopper(const attention_job *job);
// These two do nothing and return false for a call that they leave to other kernels.
bool attention_forward_hopper(const attention_job *job);
bool attention_backward_hopper(const attention_job *job);
void attention_passes_hopper(const attention_job *job);

#endif
