// The driver's calls for KV offload, on host memory. NVIDIA's header checks their names and types.
// A copy happens only when an event after it is awaited, and any misuse is an error.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define CONTEXT ((CUcontext)0x123400000000)

struct CUstream_st { struct { void *to; const void *from; size_t size; } copies[999]; int n, done; };
struct CUevent_st { CUstream stream; int n; };
static __thread int depth;
static struct { char *start; size_t size; } pinned[99];
int allocations, held, copies;

static int is_pinned(const char *at, size_t size) {
  for (int i = 0; i < allocations; i++)
    if (pinned[i].start <= at && at + size <= pinned[i].start + pinned[i].size) return 1;
  return 0;
}
static CUresult enqueue(void *to, const void *from, size_t size, CUstream s) {
  REQUIRE(depth);
  s->copies[s->n].to = to, s->copies[s->n].from = from, s->copies[s->n++].size = size, copies++;
  return 0;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { *c = CONTEXT, held++; return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { held--; return 0; }
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) { return 0; }
CUresult cuCtxPushCurrent(CUcontext c) { REQUIRE(c == CONTEXT); depth++; return 0; }
CUresult cuCtxPopCurrent(CUcontext *c) { REQUIRE(depth--); *c = CONTEXT; return 0; }
CUresult cuMemHostAlloc(void **at, size_t size, unsigned flags) {
  REQUIRE(depth && flags == CU_MEMHOSTALLOC_PORTABLE);
  *at = pinned[allocations].start = malloc(size), pinned[allocations++].size = size, held++;
  return 0;
}
CUresult cuMemFreeHost(void *at) { REQUIRE(depth && is_pinned(at, 1)); free(at), held--; return 0; }
CUresult cuStreamCreate(CUstream *s, unsigned flags) {
  REQUIRE(depth && flags == CU_STREAM_NON_BLOCKING);
  *s = calloc(1, sizeof **s), held++;
  return 0;
}
CUresult cuStreamDestroy(CUstream s) { REQUIRE(depth && s->done == s->n); free(s), held--; return 0; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream s) {
  REQUIRE(is_pinned(from, size));
  return enqueue((void *)to, from, size, s);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream s) {
  REQUIRE(is_pinned(to, size));
  return enqueue(to, (void *)from, size, s);
}
CUresult cuEventCreate(CUevent *e, unsigned flags) {
  REQUIRE(depth && flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
  *e = calloc(1, sizeof **e), held++;
  return 0;
}
CUresult cuEventRecord(CUevent e, CUstream s) { REQUIRE(depth); e->stream = s, e->n = s->n; return 0; }
CUresult cuEventSynchronize(CUevent e) {
  for (CUstream s = e->stream; s->done < e->n; s->done++)
    memcpy(s->copies[s->done].to, s->copies[s->done].from, s->copies[s->done].size);
  return 0;
}
CUresult cuEventDestroy(CUevent e) { free(e), held--; return 0; }
