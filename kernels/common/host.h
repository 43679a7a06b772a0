// What the host side of every op uses: the runtime, common checks, and helpers that run no kernel.
#pragma once
#include <inttypes.h>
#include <omp.h>
#include <string.h>

#include "kernels/common/philox.h"
#include "runtime/device.h"
#include "runtime/gpu.h"
#include "runtime/op.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

enum { TIDE_VECTOR_BYTES = 16, TIDE_WARP = 32, TIDE_THREADS = 256 };
enum { TIDE_PARALLEL_WORK = 1 << 15 }; // elements; less is not worth waking the CPU's threads

// One of f16, bf16, f32 and f64, which kernels tell apart by name. An op that takes any other must say so itself.
void tide_check_floating(const tide_tensor *x, const char *name);
void tide_check_ids(const tide_tensor *x, const char *name); // an integer dtype
void tide_check_dtype(const tide_tensor *x, const char *name, tide_dtype dtype);
void tide_check_same_dtype(const tide_tensor *a, const char *a_name, const tide_tensor *b, const char *b_name);
void tide_check_sizes(const tide_tensor *x, const char *name, int rank, const int64_t *shape);
// Its dtype and its shape, unless it is absent.
void tide_check_array(const tide_tensor *x, const char *name, tide_dtype dtype, int rank, const int64_t *shape);
// Refuses an expanded, transposed or sliced tensor where a kernel walks raw memory.
void tide_check_dense(const tide_tensor *x, const char *name);
void tide_check_buffer(const tide_tensor *x, const char *name, tide_dtype dtype, int rank, const int64_t *shape);
// An optional buffer that a backward kernel adds a gradient to.
void tide_check_gradient_sums(const tide_tensor *sums, const char *name, int rank, const int64_t *shape);
const tide_key *tide_key_of(const tide_tensor *key);
tide_dropout tide_dropout_of(double probability, const tide_tensor *key);

tide_strided tide_strided_of(const tide_tensor *x); // of no tensor too
// Whether kernels may move the last axis `width` elements at a time. True for no tensor.
bool tide_moves_in_vectors(const tide_tensor *x, int64_t width);
int64_t tide_power_of_two_above(int64_t value); // the least that is no smaller
int64_t tide_full_gpu_threads(void);
#define TIDE_DEFINE(kernel, ...) tide_define_more(kernel, (const tide_define[]){__VA_ARGS__, {0}})
void tide_define_more(tide_kernel *kernel, const tide_define *more);

// For CPU kernels: one row of a [rows,columns] tensor as doubles, and `count` doubles for each OpenMP thread.
void tide_load_row(double *to, const tide_tensor *x, int64_t row);
void tide_store_row(const tide_tensor *x, int64_t row, const double *from);
double *tide_thread_buffers(int64_t count);
static inline double *tide_my_buffer(double *buffers, int64_t count) { return buffers + omp_get_thread_num() * count; }
static inline double tide_dot(const double *a, const double *b, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}
double tide_read(const tide_tensor *x, int64_t offset);
int64_t tide_read_integer(const tide_tensor *x, int64_t offset);
void tide_write(const tide_tensor *x, int64_t offset, double value);
// Drops from `count` values that start at `first` in the tensor's row-major order.
void tide_drop(double *values, int64_t count, tide_dropout dropout, int64_t first);
