// The ways to run a checked job on the GPU, among which gpu.c chooses, and the steps that they share.
#pragma once
#include "kernels/attention/attention.h"
#include "kernels/common/tiles.h"

enum { STRIP = 16, GROUP_ROWS = 64 }; // the rows of a tensor core's product: of one warp, and of Hopper's warpgroup
enum { WIDEST_SUMS = 256 };           // the columns of a strip's results that fit in its warp's registers

void attention_mma_forward(const attention_job *job);
void attention_mma_one_pass(const attention_job *job);
void attention_mma_two_passes(const attention_job *job);
int64_t attention_mma_value_columns(const attention_job *job); // the most that one launch takes
void attention_hopper_forward(const attention_job *job);
void attention_hopper_backward(const attention_job *job);

// A kernel with the constants of scores.cuh defined, to which a family adds its own.
tide_kernel attention_kernel(const attention_job *job, const char *source, const char *entry);
// If the job has `visible`, lists the steps that each of a kernel's tiles must take.
void attention_list_steps(const attention_job *job, attention_params *p, int64_t tiles, attention_tiling tiling);
// With more than one part, the forward pass writes each one's results in f32, and a second launch merges them.
void attention_split_keys(const attention_job *job, attention_params *p, int64_t splits);
void attention_merge_parts(const attention_job *job, const attention_params *parts);
// Gives the job's parameters with the RowTerms filled in, and as dq these f32 sums, cleared, or none.
attention_params attention_prepare_rows(const attention_job *job, const tide_tensor *dq_sums);

static inline int64_t round_up(int64_t value, int64_t unit) { return tide_ceil_div(value, unit) * unit; }

// How many tiles of `rows` cover the queries, or by key the keys, of one head.
static inline int64_t attention_tiles(const attention_params *p, bool by_key, int64_t rows) {
  return tide_tile_count(by_key ? &p->keys : &p->queries, (int)rows);
}
