// A libnccl.so.2 for nccl_spec.lua, built together with mock_driver.c. On the rank that has MOCK_LINK, the link breaks
// at the second transfer, which then holds up the GPU until it is aborted. With MOCK_LINK=stuck, it holds up the host.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REMOTE_ERROR = 6 };

static atomic_int transfers, aborted, destroyed;

static int broken(void) { return getenv("MOCK_LINK") && transfers >= 2; }

static int usable(void) {
  if (aborted || destroyed) abort();
  return 0;
}

int cuStreamSynchronize(void *stream) {
  while (broken() && !aborted) usleep(1000);
  return 0;
}
int cuEventCreate(void **event, unsigned flags) { return 0; }
int cuEventRecord(void *event, void *stream) { return 0; }

const char *ncclGetErrorString(int result) { return result == REMOTE_ERROR ? "mock network error" : "mock failure"; }
int ncclGetUniqueId(void *id) { return 0; }
int ncclCommInitRank(void **communicator) { return *communicator = &transfers, 0; }
int ncclCommGetAsyncError(void *communicator, int *error) { return *error = broken() ? REMOTE_ERROR : 0, usable(); }
int ncclCommAbort(void *communicator) { return usable(), aborted = 1, 0; }
int ncclCommDestroy(void *communicator) { return usable(), destroyed = 1, puts("destroyed"), 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) {
  transfers++;
  const char *link = getenv("MOCK_LINK");
  while (link && broken() && strcmp(link, "stuck") == 0) usleep(1000);
  return 0;
}
int ncclAllReduce(void) { return usable(); }
int ncclBroadcast(void) { return usable(); }
int ncclReduce(void) { return usable(); }
int ncclAllGather(void) { return usable(); }
int ncclReduceScatter(void) { return usable(); }
