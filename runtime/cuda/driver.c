#include "runtime/cuda/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/ranks.h"

enum { LEAST_ARCHITECTURE = 80, MILESTONES = 8 };

tide_driver_symbols tide_driver;
CUstream tide_stream;
bool tide_compile_only, tide_emulating;
const char *_Atomic tide_link_error;

static CUdevice card;
static tide_gpu_info info;
static bool started;

void tide_check_driver(CUresult result, const char *call) {
  if (result == CUDA_SUCCESS) return;
  const char *reason = "unknown error";
  tide_driver.cuGetErrorString(result, &reason);
  tide_fail("%s failed: %s", call, reason ? reason : "unknown error");
}

static int attribute(CUdevice_attribute which) {
  int value = 0;
  TIDE_DRIVER(cuDeviceGetAttribute, &value, which, card);
  return value;
}

static const tide_gpu_info *known_card(const char *what, const char *name) {
  static tide_fault fault;
  static const tide_gpu_info cards[] = {
      {"sm_80", 80, 108, 163 << 10, 0, &fault},   {"sm_86", 86, 82, 99 << 10, 0, &fault},
      {"sm_89", 89, 128, 99 << 10, 0, &fault},    {"sm_90a", 90, 132, 227 << 10, 0, &fault},
      {"sm_100", 100, 148, 227 << 10, 0, &fault}, {"sm_120", 120, 170, 99 << 10, 0, &fault},
  };
  for (size_t i = 0; i < sizeof cards / sizeof *cards; i++)
    if (strcmp(cards[i].name, name) == 0) return &cards[i];
  tide_fail("%s must be sm_80, sm_86, sm_89, sm_90a, sm_100 or sm_120, got '%s'", what, name);
}

// Caps shared memory and instructions at an older card's, so that the tiles and code which that one gets can be tested.
static void emulate(const char *name) {
  const tide_gpu_info *older = known_card("TIDE_EMULATE", name);
  if (older->architecture == info.architecture) return;
  if (older->architecture > 89 || older->architecture > info.architecture || older->shared_bytes > info.shared_bytes)
    tide_fail("TIDE_EMULATE must name a card up to sm_89 that is older and has less shared memory than %s, got %s",
              info.name, name);
  info.architecture = older->architecture, info.shared_bytes = older->shared_bytes;
  tide_emulating = true;
}

static void find_card(void *unused) {
  (void)unused;
  void *library = tide_open_library("libcuda.so.1", "no NVIDIA driver is installed");
  int version = 0;
  ((__typeof__(&cuDriverGetVersion))tide_find_symbol(library, "cuDriverGetVersion"))(&version);
  if (version / 1000 < CUDA_VERSION / 1000)
    tide_fail("the NVIDIA driver supports CUDA %d, but tide was built for %d; update the driver", version / 1000,
              CUDA_VERSION / 1000);
  tide_driver_symbols loaded;
  TIDE_DRIVER_SYMBOLS(TIDE_LOAD_SYMBOL)
  tide_driver = loaded;
  TIDE_DRIVER(cuInit, 0);
  int cards = 0;
  TIDE_DRIVER(cuDeviceGetCount, &cards);
  TIDE_DRIVER(cuDeviceGet, &card, cards > 0 ? tide_launched_as()->local_rank % cards : 0);
  TIDE_DRIVER(cuDeviceGetName, info.name, sizeof info.name, card);
  TIDE_DRIVER(cuDeviceTotalMem, &info.memory_bytes, card);
  info.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (info.architecture < LEAST_ARCHITECTURE)
    tide_fail("%s is sm_%d, and tide needs sm_%d or later", info.name, info.architecture, LEAST_ARCHITECTURE);
}

const char *tide_gpu_absence(void) {
  static bool searched;
  static char absence[512];
  if (!searched && !tide_compile_only) {
    const char *failure = tide_protect("cuda", find_card, NULL);
    if (failure) snprintf(absence, sizeof absence, "%s", failure + strlen("cuda: "));
    searched = true;
  }
  return absence[0] ? absence : NULL;
}

const tide_gpu_info *tide_gpu(void) {
  if (started) return &info;
  if (tide_gpu_absence()) tide_fail("no GPU to use: %s", tide_gpu_absence());
  const char *emulated = getenv("TIDE_EMULATE");
  if (emulated && emulated[0]) emulate(emulated);
  CUcontext context = NULL;
  TIDE_DRIVER(cuDevicePrimaryCtxRetain, &context, card);
  TIDE_DRIVER(cuCtxSetCurrent, context);
  TIDE_DRIVER(cuStreamCreate, &tide_stream, CU_STREAM_NON_BLOCKING);
  TIDE_DRIVER(cuMemHostAlloc, (void **)&info.fault, sizeof *info.fault, CU_MEMHOSTALLOC_DEVICEMAP);
  *info.fault = (tide_fault){0};
  started = true;
  return &info;
}

bool tide_gpu_started(void) { return started; }

void tide_gpu_compile_only(const char *target) {
  if (started) tide_fail("the GPU is already in use");
  info = *known_card("the target", target);
  tide_compile_only = true;
}

void *tide_gpu_reserve(size_t bytes) {
  tide_gpu();
  static CUdeviceptr unused_address = 1ULL << 40;
  CUdeviceptr data = unused_address;
  if (tide_compile_only) {
    unused_address += (bytes + 511) / 512 * 512;
  } else {
    CUresult result = tide_driver.cuMemAlloc(&data, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return NULL;
    tide_check_driver(result, "cuMemAlloc");
  }
  return (void *)data; // NOLINT(performance-no-int-to-ptr)
}

void tide_gpu_unreserve(void *data) {
  tide_gpu_wait();
  TIDE_DRIVER(cuMemFree, (CUdeviceptr)data);
}

size_t tide_gpu_free_bytes(void) {
  size_t total = tide_gpu()->memory_bytes, unreserved = total;
  TIDE_DRIVER(cuMemGetInfo, &unreserved, &total);
  return unreserved;
}

void tide_gpu_upload(void *to, const void *from, size_t bytes) {
  if (bytes && !tide_dry_run) TIDE_DRIVER(cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, tide_stream);
}

void tide_gpu_download(void *to, const void *from, size_t bytes) {
  tide_check_readable();
  if (tide_compile_only) memset(to, 0, bytes);
  if (bytes) TIDE_DRIVER(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, tide_stream);
  tide_synchronize();
}

// An old milestone's event may have been recorded again, which only makes its wait longer.
static CUevent milestones[MILESTONES];

int64_t tide_gpu_milestone(void) {
  static int64_t count;
  tide_check_readable();
  tide_gpu();
  CUevent *event = &milestones[count % MILESTONES];
  if (!*event) TIDE_DRIVER(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
  TIDE_DRIVER(cuEventRecord, *event, tide_stream);
  return count++;
}

void tide_gpu_download_at(int64_t milestone, void *to, const void *from, size_t bytes) {
  static CUstream beside;
  if (tide_compile_only) memset(to, 0, bytes);
  if (!beside) TIDE_DRIVER(cuStreamCreate, &beside, CU_STREAM_NON_BLOCKING);
  TIDE_DRIVER(cuEventSynchronize, milestones[(uint64_t)milestone % MILESTONES]);
  if (bytes) TIDE_DRIVER(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, beside);
  TIDE_DRIVER(cuStreamSynchronize, beside);
  tide_raise_fault(TIDE_CUDA);
}

void tide_nccl_check(void) {
  const char *cause = tide_link_error;
  if (cause) tide_fail(TIDE_BROKEN_LINK, cause);
}

void tide_gpu_wait(void) {
  TIDE_DRIVER(cuStreamSynchronize, tide_stream);
  tide_nccl_check();
}

void tide_gpu_describe_tiles(void *map, const void *data, const int64_t sizes[5], const int64_t stride_bytes[4],
                             int box_rows) {
  if (tide_dry_run) return;
  const cuuint32_t box[] = {64, (cuuint32_t)box_rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  TIDE_DRIVER(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, (void *)data, (const cuuint64_t *)sizes,
              (const cuuint64_t *)stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
