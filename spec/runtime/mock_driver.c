// A libcuda.so.1 for doctor_spec.lua: MOCK_VERSION, MOCK_MAJOR and MOCK_INIT choose what it reports. It runs nothing.
// The card has 1 GiB, but grants any amount, as GB10 does. A module loads while at most MOCK_MODULE_MIB are granted.
#include <stdio.h>
#include <stdlib.h>

enum { MAJOR_ATTRIBUTE = 75, SHARED_ATTRIBUTE = 97, OUT_OF_MEMORY = 2, NO_DEVICE = 100 };

static int setting(const char *name) {
  const char *value = getenv(name);
  return value ? (int)strtol(value, NULL, 10) : 0;
}

int cuDriverGetVersion(int *version) { return *version = setting("MOCK_VERSION"), 0; }
int cuInit(unsigned flags) { return setting("MOCK_INIT"); }
int cuDeviceGet(int *card, int ordinal) { return *card = ordinal, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name, int bytes, int card) { return snprintf(name, bytes, "Mock card"), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int card) { return *bytes = (size_t)1 << 30, 0; }
int cuDeviceGetAttribute(int *value, int which, int card) {
  return *value = which == MAJOR_ATTRIBUTE ? setting("MOCK_MAJOR") : which == SHARED_ATTRIBUTE ? 227 << 10 : 0, 0;
}
int cuGetErrorString(int result, const char **text) {
  return *text = result == NO_DEVICE ? "no CUDA-capable device is detected" : "mock failure", 0;
}

static size_t granted;
int cuMemAlloc_v2(size_t *address, size_t bytes) { return granted += bytes, *address = bytes, 0; }
int cuMemFree_v2(size_t address) { return granted -= address, 0; }
int cuModuleLoadData(void **module, const void *image) {
  return granted <= (size_t)setting("MOCK_MODULE_MIB") << 20 ? 0 : OUT_OF_MEMORY;
}
int cuGetExportTable(const void **table, const void *id) { return 1; } // NVRTC asks
int cuModuleGetFunction(void **function, void *module, const char *name) { return 0; }
int cuLaunchKernelEx(const void *config, void *function, void **arguments, void **extra) { return 0; }

// The spec's link command makes every other function of the driver one of these two.
int mock_success(void) { return 0; }
int mock_failure(void) { return 1; }

int cuMemHostAlloc(void **data, size_t bytes, unsigned flags) {
  static long long memory[64];
  return *data = memory, 0;
}
