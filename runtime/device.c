#include "runtime/device.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "runtime/gpu.h"
#include "runtime/plan.h"

const char *const tide_device_names[] = {"cpu", "cuda", NULL};
bool tide_deterministic, tide_inside_capture, tide_dry_run;
int64_t tide_gpu_uses;

static int default_device = -1;
static tide_fault cpu_fault;

// A machine with no GPU needs no warning, but one whose GPU cannot be used does.
static bool is_plain_absence(const char *reason) {
  return strstr(reason, "no NVIDIA driver") || strstr(reason, "no CUDA-capable device") ||
         strstr(reason, "built without");
}

tide_device tide_default_device(void) {
  if (default_device >= 0) return (tide_device)default_device;
  const char *absence = tide_gpu_absence();
  if (absence && !is_plain_absence(absence))
    fprintf(stderr, "tide: using the CPU, because %s. `tide doctor` says more; TIDE_DEVICE=cpu hides this.\n", absence);
  default_device = absence ? TIDE_CPU : TIDE_CUDA;
  return (tide_device)default_device;
}

void tide_set_default_device(tide_device device) {
  if (device == TIDE_CUDA) tide_gpu();
  default_device = (int)device;
}

static tide_fault *fault_record(tide_device device) { return device == TIDE_CPU ? &cpu_fault : tide_gpu()->fault; }

tide_fault_site tide_fault_site_for(tide_device device, const char *format) {
  if (format) tide_trace_log.may_fault = true;
  return (tide_fault_site){fault_record(device), tide_scope_name(), format};
}

void tide_raise_fault(tide_device device) {
  tide_fault *record = fault_record(device);
  if (!*(volatile int *)&record->raised) return;
  if (device == TIDE_CUDA) tide_gpu_wait(); // the kernel may still be filling the record
  record->raised = 0;
  static char origin[128];
  snprintf(origin, sizeof origin, "%s (an earlier call, found on the GPU)", record->op);
  if (device == TIDE_CUDA) tide_blame(origin);
  tide_fail(record->format, record->value, record->limit);
}

void tide_check_readable(void) {
  if (tide_inside_capture)
    tide_fail("cannot read values or wait for the GPU inside a captured function; return the tensor and read it after");
}

void tide_synchronize(void) {
  tide_check_readable();
  if (!tide_gpu_started()) return;
  tide_gpu_wait();
  tide_raise_fault(TIDE_CUDA);
}

void tide_note_use(const tide_tensor *x, const char *argument, bool written) {
  if (x->device == TIDE_CUDA) tide_gpu_uses++;
  if (x->device == TIDE_CPU && tide_gpu_only)
    tide_fail("%s is on cpu, but a captured function that uses the GPU replays only GPU work; move it to cuda first",
              argument);
  if (written && tide_graph_recording() && !x->storage->planned) tide_graph_hold(x->storage);
}

void *tide_open_library(const char *file, const char *remedy) {
  void *library = dlopen(file, RTLD_LAZY | RTLD_LOCAL);
  if (!library) tide_fail("%s (%s)", remedy, dlerror());
  return library;
}

void *tide_find_symbol(void *library, const char *name) {
  void *symbol = dlsym(library, name);
  if (!symbol) tide_fail("a library is too old: %s", dlerror());
  return symbol;
}
