#include "runtime/cuda/compiler.h"

#include <ctype.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <nvrtc.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/driver.h"
#include "runtime/embedded.h"
#include "runtime/storage.h"

// clang-format off
#define NVRTC_SYMBOLS(X)                                                                                               \
  X(nvrtcVersion) X(nvrtcCreateProgram) X(nvrtcCompileProgram) X(nvrtcDestroyProgram) X(nvrtcGetErrorString)           \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

static struct nvrtc_symbols { NVRTC_SYMBOLS(TIDE_DECLARE_SYMBOL) } nvrtc;

enum { MAX_COMPILERS = 16, MAX_FILES = 32, MAX_OPTIONS = TIDE_MAX_DEFINES + 4 };

typedef struct {
  tide_cleanup cleanup; // destroys the program
  nvrtcProgram program; // NULL if the cache or an earlier job has its code
  XXH128_hash_t key;
  int first; // of the jobs with this key, as one source may hold several kernels
  nvrtcResult result;
  int file_count, option_count;
  const char *paths[MAX_FILES], *texts[MAX_FILES]; // the kernel's source, then all that it includes
  const char *options[MAX_OPTIONS];
} job;

static void load_nvrtc(void) {
  if (nvrtc.nvrtcVersion) return;
  void *library = tide_open_library("libnvrtc.so." TIDE_CUDA_MAJOR,
                                    "cannot load NVRTC; add the CUDA Toolkit's lib64 folder to LD_LIBRARY_PATH");
  struct nvrtc_symbols loaded;
  NVRTC_SYMBOLS(TIDE_LOAD_SYMBOL)
  nvrtc = loaded;
  // NVRTC opens this by name and has no search path of its own, so load it first through ours.
  int major = 0, minor = 0;
  nvrtc.nvrtcVersion(&major, &minor);
  char builtins[64];
  snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", major, minor);
  dlopen(builtins, RTLD_LAZY | RTLD_LOCAL);
}

static void add_file(job *j, const char *path, size_t length) {
  const tide_embedded *file = tide_kernel_sources;
  while (file->path && (strncmp(file->path, path, length) != 0 || file->path[length])) file++;
  if (!file->path) tide_fail("the kernel source %.*s is not built in", (int)length, path);
  for (int i = 0; i < j->file_count; i++)
    if (j->paths[i] == file->path) return;
  if (j->file_count == MAX_FILES) tide_fail("%s includes more than %d files", j->paths[0], MAX_FILES);
  j->paths[j->file_count] = file->path;
  j->texts[j->file_count++] = file->text;
}

static void add_sources(job *j, const char *path) {
  static const char directive[] = "#include \"";
  if (path[0] == '#') {
    j->paths[0] = "the source";
    j->texts[j->file_count++] = path;
  } else {
    add_file(j, path, strlen(path));
  }
  for (int i = 0; i < j->file_count; i++) {
    for (const char *at = j->texts[i]; (at = strstr(at, directive));) {
      at += strlen(directive);
      add_file(j, at, strcspn(at, "\""));
    }
  }
}

static const char *option_text(const char *prefix, const char *name, const char *text, int64_t number) {
  size_t bytes = strlen(prefix) + strlen(name) + (text ? strlen(text) : 0) + 32;
  char *option = tide_scratch(bytes);
  if (text) snprintf(option, bytes, "%s%s=%s", prefix, name, text);
  if (!text) snprintf(option, bytes, "%s%s=%" PRId64, prefix, name, number);
  return option;
}

static void add_options(job *j, const tide_kernel *kernel) {
  int architecture = tide_gpu()->architecture;
  char target[16];
  snprintf(target, sizeof target, "%s_%d%s", tide_emulating ? "compute" : "sm", architecture,
           architecture == 90 ? "a" : "");
  j->options[j->option_count++] = option_text("--", "gpu-architecture", target, 0);
  j->options[j->option_count++] = "--std=c++20";
  j->options[j->option_count++] = "--device-as-default-execution-space";
  j->options[j->option_count++] = "--ptxas-options=--verbose";
  for (const tide_define *define = kernel->defines; define < kernel->defines + TIDE_MAX_DEFINES && define->name;
       define++)
    j->options[j->option_count++] = option_text("-D", define->name, define->text, define->number);
}

static XXH128_hash_t cache_key(const job *j) {
  int version[2] = {0};
  nvrtc.nvrtcVersion(&version[0], &version[1]);
  XXH3_state_t state;
  XXH3_128bits_reset(&state);
  XXH3_128bits_update(&state, version, sizeof version);
  for (int i = 0; i < j->file_count; i++) XXH3_128bits_update(&state, j->texts[i], strlen(j->texts[i]) + 1);
  for (int i = 0; i < j->option_count; i++) XXH3_128bits_update(&state, j->options[i], strlen(j->options[i]) + 1);
  return XXH3_128bits_digest(&state);
}

// The largest number that stands before `unit` in the log, which covers every kernel of the source.
static long largest_in(const char *log, const char *unit) {
  long largest = 0;
  for (const char *at = log; (at = strstr(at, unit)); at++) {
    const char *digits = at;
    while (digits > log && isdigit(digits[-1])) digits--;
    long number = strtol(digits, NULL, 10);
    if (number > largest) largest = number;
  }
  return largest;
}

// One line for each kernel, kept out of the script's own output, and the whole log only if it warns of something.
static void print_report(const tide_kernel *kernel, const job *j, const char *log) {
  fprintf(stderr, "compiled %s%s", kernel->tuned ? "tuned " : "",
          kernel->source[0] == '#' ? kernel->entry : kernel->source);
  for (int i = 0; i < j->option_count; i++)
    if (strncmp(j->options[i], "-D", 2) == 0) fprintf(stderr, " %s", j->options[i] + 2);
  fprintf(stderr, ": %ld registers, %ld bytes spilled\n%s", largest_in(log, " registers"),
          largest_in(log, " bytes spill stores"), strstr(log, "warning") || strstr(log, "Performance Loss") ? log : "");
}

static void destroy_program(tide_cleanup *first_field) { nvrtc.nvrtcDestroyProgram(&((job *)first_field)->program); }

static void create_program(job *j) {
  nvrtcResult result =
      nvrtc.nvrtcCreateProgram(&j->program, j->texts[0], j->paths[0], j->file_count - 1, j->texts + 1, j->paths + 1);
  if (result != NVRTC_SUCCESS) tide_fail("NVRTC cannot start: %s", nvrtc.nvrtcGetErrorString(result));
  j->cleanup.run = destroy_program;
  tide_defer(&j->cleanup);
}

static tide_cubin take_code(const tide_kernel *kernel, const job *j) {
  size_t log_bytes = 0;
  nvrtc.nvrtcGetProgramLogSize(j->program, &log_bytes);
  char *log = tide_scratch(log_bytes);
  nvrtc.nvrtcGetProgramLog(j->program, log);
  if (j->result != NVRTC_SUCCESS)
    tide_fail("%s does not compile (%s):\n%s", j->paths[0], nvrtc.nvrtcGetErrorString(j->result), log);
  tide_cubin cubin = {0};
  (tide_emulating ? nvrtc.nvrtcGetPTXSize : nvrtc.nvrtcGetCUBINSize)(j->program, &cubin.bytes);
  cubin.data = tide_scratch(cubin.bytes);
  (tide_emulating ? nvrtc.nvrtcGetPTX : nvrtc.nvrtcGetCUBIN)(j->program, cubin.data);
  if (tide_compile_only) print_report(kernel, j, log);
  tide_cache_write(j->key, cubin);
  return cubin;
}

// OMP_NUM_THREADS is for CPU ops, and is often 1 where a GPU does the work.
static int compilers(void) { return omp_get_num_procs() < MAX_COMPILERS ? omp_get_num_procs() : MAX_COMPILERS; }

const tide_cubin *tide_compile(const tide_kernel *kernels, int count) {
  load_nvrtc();
  job *jobs = tide_scratch((size_t)count * sizeof *jobs);
  tide_cubin *cubins = tide_scratch((size_t)count * sizeof *cubins);
  int uncached = 0;
  for (int i = 0; i < count; i++) {
    jobs[i] = (job){0};
    add_sources(&jobs[i], kernels[i].source);
    add_options(&jobs[i], &kernels[i]);
    jobs[i].key = cache_key(&jobs[i]);
    while (!XXH128_isEqual(jobs[jobs[i].first].key, jobs[i].key)) jobs[i].first++;
    if (jobs[i].first < i) continue;
    cubins[i] = tide_cache_read(jobs[i].key);
    if (!cubins[i].data) create_program(&jobs[i]), uncached++;
  }
#pragma omp parallel for schedule(dynamic) num_threads(compilers()) if (uncached > 1)
  for (int i = 0; i < count; i++)
    if (jobs[i].program)
      jobs[i].result = nvrtc.nvrtcCompileProgram(jobs[i].program, jobs[i].option_count, jobs[i].options);
  for (int i = 0; i < count; i++)
    cubins[i] = jobs[i].program ? take_code(&kernels[i], &jobs[i]) : cubins[jobs[i].first];
  return cubins;
}
