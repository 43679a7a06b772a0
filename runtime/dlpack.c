// Lends tensors to other libraries and borrows theirs, through DLPack.
//
// A loan ends where little is allowed: in a finaliser, or on another library's thread. Ending it therefore only puts it
// on a list, and tide_settle_loans does the rest on tide's thread.
#include <dlpack/dlpack.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/device.h"
#include "runtime/gpu.h"
#include "runtime/storage.h"
#include "runtime/tensor.h"

typedef struct loan {
  DLManagedTensor *borrowed; // or NULL, for a tensor of ours
  tide_tensor tensor;
  DLManagedTensor lent;
  struct loan *next;
} loan;

static loan *_Atomic ended;

static void end_loan(void *data) {
  loan *over = data;
  over->next = atomic_load(&ended);
  while (!atomic_compare_exchange_weak(&ended, &over->next, over)) continue;
}

static void delete_lent(DLManagedTensor *managed) { end_loan(managed->manager_ctx); }

static void wait_for_all(void *unused) { (void)unused, tide_gpu_wait_for_all(); }

static void settle_loans(void) {
  if (!atomic_load_explicit(&ended, memory_order_relaxed) || tide_inside_capture || tide_graph_recording()) return;
  for (loan *over = atomic_exchange(&ended, NULL), *next = NULL; over; over = next) {
    // Kernels may still be using the memory, and a copy may still be reading a lender's pinned host memory. If the
    // wait fails nothing is running, and the next use of the GPU reports why.
    if (tide_gpu_started() && (over->borrowed || over->tensor.device == TIDE_CUDA))
      tide_protect("dlpack", wait_for_all, NULL);
    if (!over->borrowed) tide_release(over->tensor.storage);
    if (over->borrowed && over->borrowed->deleter) over->borrowed->deleter(over->borrowed);
    next = over->next;
    free(over);
  }
}

static loan *new_loan(void) {
  tide_settle_loans = settle_loans;
  return tide_checked(calloc(1, sizeof(loan)));
}

typedef struct {
  tide_tensor tensor;
  DLManagedTensor *managed;
} exchange;

static void hand_over(tide_device device) {
  if (tide_inside_capture)
    tide_fail("cannot share memory inside a captured function; do it before, or with its result");
  if (device == TIDE_CPU) return;
  tide_gpu_wait_for_all();
  tide_raise_fault(TIDE_CUDA);
}

static void lend(void *data) {
  exchange *e = data;
  const tide_tensor *x = &e->tensor;
  if (!x->storage) tide_fail("x is no tensor");
  hand_over(x->device);
  DLDevice device = x->device == TIDE_CUDA ? (DLDevice){kDLCUDA, tide_gpu_ordinal()} : (DLDevice){kDLCPU, 0};
  DLDataType dtype = {(uint8_t)tide_traits[x->dtype].dlpack, (uint8_t)(8 * tide_dtype_size(x->dtype)), 1};
  loan *made = new_loan();
  made->tensor = *x;
  made->lent = (DLManagedTensor){
      {x->data, device, x->rank, dtype, made->tensor.shape, made->tensor.stride, 0}, made, delete_lent};
  tide_retain(x->storage);
  e->managed = &made->lent;
}

const char *tide_to_dlpack(const tide_tensor *x, DLManagedTensor **managed) {
  exchange e = {*x};
  const char *failure = tide_protect("to_dlpack", lend, &e);
  *managed = e.managed;
  return failure;
}

static tide_dtype dtype_of(DLDataType type) {
  static const char *const codes[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  if (type.lanes != 1) tide_fail("dtype has %d lanes, and tide has no vector types", type.lanes);
  for (int dtype = 0; dtype < TIDE_DTYPE_COUNT; dtype++)
    if (type.code == tide_traits[dtype].dlpack && type.bits == 8 * tide_dtype_size(dtype)) return dtype;
  if (type.code >= sizeof codes / sizeof *codes)
    tide_fail("dtype has code %d and %d bits, which tide lacks", type.code, type.bits);
#define LISTED(id, name, ...) ", " #name
  tide_fail("dtype is %s%d, but tide has only %s", codes[type.code], type.bits, &TIDE_DTYPE_TABLE(LISTED)[2]);
}

static tide_device device_of(DLDevice device) {
  static const char *const names[] = {[kDLCUDAHost] = "CUDA pinned",
                                      [kDLOpenCL] = "OpenCL",
                                      [kDLVulkan] = "Vulkan",
                                      [kDLMetal] = "Metal",
                                      [kDLROCM] = "ROCm",
                                      [kDLROCMHost] = "ROCm pinned",
                                      [kDLCUDAManaged] = "CUDA managed"};
  unsigned type = device.device_type;
  if (type == kDLCPU) return TIDE_CPU;
  if (type != kDLCUDA)
    tide_fail("device is %s memory (type %u), but must be the CPU or a CUDA GPU",
              type < sizeof names / sizeof *names && names[type] ? names[type] : "unknown", type);
  if (device.device_id != tide_gpu_ordinal())
    tide_fail("device is GPU %d, but tide uses GPU %d", device.device_id, tide_gpu_ordinal());
  return TIDE_CUDA;
}

// Gives the bytes from the first element to the end of the last.
static int64_t read_layout(const DLTensor *from, tide_tensor *x) {
  if (from->ndim < 0 || (from->ndim > 0 && !from->shape)) tide_fail("ndim is %d, with no shape to match", from->ndim);
  tide_check_shape(from->ndim, from->shape);
  x->rank = from->ndim;
  for (int axis = 0; axis < x->rank; axis++) x->shape[axis] = from->shape[axis];
  if (tide_count(x) == 0) return 0;
  double span = 1;
  int64_t dense = 1;
  for (int axis = x->rank - 1; axis >= 0; dense *= x->shape[axis--]) {
    x->stride[axis] = from->strides && x->shape[axis] > 1 ? from->strides[axis] : dense;
    if (x->stride[axis] < 0)
      tide_fail("strides %s has a negative entry; make a contiguous copy first",
                tide_sizes_text(x->rank, from->strides).chars);
    span += (double)(x->shape[axis] - 1) * (double)x->stride[axis];
  }
  if (span >= 0x1p53) tide_fail("shape %s and its strides span 2^53 elements or more", TIDE_SHAPE_TEXT(x));
  return (int64_t)span * tide_dtype_size(x->dtype);
}

static void borrow(void *data) {
  exchange *e = data;
  if (!e->managed) tide_fail("the pointer is NULL");
  const DLTensor *from = &e->managed->dl_tensor;
  tide_tensor x = {.dtype = dtype_of(from->dtype), .device = device_of(from->device)};
  size_t bytes = (size_t)read_layout(from, &x);
  if (bytes && !from->data) tide_fail("data is NULL");
  x.data = bytes ? (char *)from->data + from->byte_offset : NULL;
  if ((uintptr_t)x.data % (uintptr_t)tide_dtype_size(x.dtype))
    tide_fail("data is misaligned: %s needs a multiple of %" PRId64 " bytes, got %p", tide_dtype_names[x.dtype],
              tide_dtype_size(x.dtype), (void *)x.data);
  hand_over(x.device);

  if (e->managed->deleter == delete_lent && bytes) { // our own again, so that overlaps and writes are still seen
    x.storage = ((loan *)e->managed->manager_ctx)->tensor.storage;
    delete_lent(e->managed);
  } else {
    tide_count_borrowed(x.device, bytes);
    if (bytes) x.storage = tide_storage_borrow(x.data, bytes);
    if (!bytes) x = tide_empty_like(&x, x.dtype);
    loan *taken = new_loan();
    taken->borrowed = e->managed;
    x.storage->give_back = end_loan;
    x.storage->lender = taken;
  }
  tide_retain(x.storage);
  e->tensor = x;
}

const char *tide_from_dlpack(DLManagedTensor *managed, tide_tensor *x) {
  exchange e = {.managed = managed};
  const char *failure = tide_protect("from_dlpack", borrow, &e);
  *x = e.tensor;
  return failure;
}
