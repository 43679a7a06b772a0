// The GPU, with no CUDA type in sight: runtime/cuda implements it, or runtime/no_cuda in a build without CUDA.
#pragma once
#include "runtime/fault.h"
#include "runtime/tide.h"

typedef struct {
  char name[128];
  int architecture; // 90 for sm_90
  int multiprocessors;
  int shared_bytes; // the most that one block may have
  size_t memory_bytes;
  tide_fault *fault; // host memory that kernels can write
} tide_gpu_info;

const char *tide_gpu_absence(void);  // why there is no GPU to use, or NULL
const tide_gpu_info *tide_gpu(void); // starts it on first use
bool tide_gpu_started(void);
// Stands in for a card such as "sm_90a": kernels are compiled into the cache, nothing runs, and values read as 0.
void tide_gpu_compile_only(const char *target);

size_t tide_gpu_free_bytes(void);     // those that no process has reserved
void *tide_gpu_reserve(size_t bytes); // NULL when full
void tide_gpu_unreserve(void *data);
void tide_reclaim_gpu_memory(void); // the pool gives back all that it can, for the driver or a library to use
void tide_gpu_upload(void *to, const void *from, size_t bytes);   // `from` is free for reuse on return
void tide_gpu_download(void *to, const void *from, size_t bytes); // waits
void tide_gpu_wait(void);
int64_t tide_gpu_milestone(void); // names the work that has been queued so far
void tide_gpu_download_at(int64_t milestone, void *to, const void *from, size_t bytes); // waits for no later work

// A compile-time constant: `text` if that is set, else `number`. Variants are told apart by the addresses of the
// strings, which keeps a launch cheap, so those must never change or be freed.
typedef struct {
  const char *name, *text;
  int64_t number;
} tide_define;
// clang-format off
#define TIDE_INT(label, value) {(label), NULL, (value)}
#define TIDE_TYPE(label, dtype) {(label), tide_dtype_names[dtype], 0}
#define TIDE_TEXT(label, value) {(label), (value), 0}
// clang-format on
enum { TIDE_MAX_DEFINES = 32 };
const char *tide_intern(const char *text); // a lasting copy, at one address for equal texts

typedef struct {
  const char *source; // a path such as "kernels/rotary/rotary.cu"; or, if it starts with #, the text itself
  const char *entry;  // an extern "C" kernel that takes one struct
  tide_define defines[TIDE_MAX_DEFINES];
  int64_t blocks; // grids have one dimension, the only one whose limit is far off
  int threads;
  int shared_bytes;
  bool starts_early;    // in a graph, even though it has tiles in shared memory: see tide_launch
  bool wide_clusters;   // of more than 8 blocks
  bool tuned;           // a register spill in it is a defect
  bool may_not_compile; // a user wrote it, so even a dry run tries at once
} tide_kernel;

void tide_launch(const tide_kernel *kernel, const void *params);
// A dry run notes the kernels that are not loaded yet. This forgets them, after compiling them in parallel if `wanted`.
void tide_settle_kernels(bool wanted);
double tide_timed_launch(const tide_kernel *kernel, const void *params); // waits, and gives its seconds on the GPU

// Describes five dimensions of 16-bit elements to Hopper's copy engine, which then moves boxes of 64 x `box_rows` into
// shared memory with the 128-byte swizzle, and gives zeros for what lies outside. The first dimension is dense.
void tide_gpu_describe_tiles(void *map, const void *data, const int64_t sizes[5], const int64_t stride_bytes[4],
                             int box_rows);

// Row-major c = a b + bias, or c += a b. A matrix that is `transposed` is stored with its columns dense.
typedef struct {
  int64_t leading, batch_stride, transposed;
} tide_matrix_layout;

typedef struct {
  const void *a, *b, *bias;
  void *c;
  struct tide_gemm_problem { // all 64-bit, so that it has no padding and can be a key
    int64_t m, n, k, batches, dtype, c_dtype, accumulate;
    tide_matrix_layout a, b, c;
    int64_t b_dtype, fast_sums; // if a is of 8-bit floats
  } problem;
  const float *a_scale, *b_scale; // likewise; on the device, or NULL for 1
} tide_gemm;

void tide_gpu_gemm(const tide_gemm *gemm);

typedef struct tide_graph tide_graph;
tide_graph *tide_graph_begin(void);
void tide_graph_end(tide_graph *graph);
void tide_graph_replay(tide_graph *graph);
void tide_graph_abandon(tide_graph *graph); // ends a recording that went wrong
void tide_graph_drop(tide_graph *graph);    // never calls CUDA
bool tide_graph_recording(void);
void tide_graph_hold(tide_storage *written); // each replay counts as a write to it
// How many ops of the graph being recorded write this memory, the current one included; INT64_MAX if that is not known.
// A kernel may read what no earlier op writes before it awaits the earlier kernels.
int64_t tide_graph_writes(const tide_storage *storage);
