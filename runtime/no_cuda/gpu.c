// The GPU of a build that found no CUDA headers: every use of it is refused.
#include "runtime/gpu.h"

#include "runtime/device.h"
#include "runtime/measure.h"
#include "runtime/ranks.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

const char *tide_gpu_absence(void) {
  return "this tide was built without the CUDA Toolkit; install 12.4 or later and run scripts/setup again";
}

static _Noreturn void refuse(void) { tide_fail("no GPU to use: %s", tide_gpu_absence()); }

bool tide_gpu_started(void) { return false; }
bool tide_graph_recording(void) { return false; }
int64_t tide_graph_writes(const tide_storage *storage) { return INT64_MAX; }
void tide_graph_drop(tide_graph *graph) {}
void tide_settle_kernels(bool wanted) {}

const tide_gpu_info *tide_gpu(void) { refuse(); }
void tide_gpu_compile_only(const char *target) { refuse(); }
void *tide_gpu_reserve(size_t bytes) { refuse(); }
void tide_gpu_unreserve(void *data) { refuse(); }
size_t tide_gpu_free_bytes(void) { refuse(); }
void tide_gpu_upload(void *to, const void *from, size_t bytes) { refuse(); }
void tide_gpu_download(void *to, const void *from, size_t bytes) { refuse(); }
void tide_gpu_wait(void) { refuse(); }
int64_t tide_gpu_milestone(void) { refuse(); }
void tide_gpu_download_at(int64_t milestone, void *to, const void *from, size_t bytes) { refuse(); }
void tide_launch(const tide_kernel *kernel, const void *params) { refuse(); }
double tide_timed_launch(const tide_kernel *kernel, const void *params) { refuse(); }
void tide_gpu_describe_tiles(void *map, const void *data, const int64_t sizes[5], const int64_t stride_bytes[4],
                             int box_rows) {
  refuse();
}
void tide_gpu_gemm(const tide_gemm *gemm) { refuse(); }
tide_graph *tide_graph_begin(void) { refuse(); }
void tide_graph_end(tide_graph *graph) { refuse(); }
void tide_graph_replay(tide_graph *graph) { refuse(); }
void tide_graph_abandon(tide_graph *graph) { refuse(); }
void tide_graph_hold(tide_storage *written) { refuse(); }
const char *tide_intern(const char *text) { return text; } // nothing is ever launched

int tide_gpu_ordinal(void) { refuse(); }
void tide_gpu_wait_for_all(void) { refuse(); }
void tide_nccl_start(const tide_transfer *transfers, int64_t count, uint64_t digest) { refuse(); }
void tide_nccl_await(void) {}
void tide_gpu_mark(int mark) { refuse(); }
double tide_gpu_between(int from, int to) { refuse(); }
int tide_gpu_cuda_version(void) { refuse(); }
void tide_trace_start(void) { refuse(); }
void tide_trace_tag(uint64_t tag) {}
void tide_trace_stop(void) {}
void tide_trace_read(const tide_trace_reader *reader) {}
