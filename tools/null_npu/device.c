/* The parts of CANN that must do something: a device that allocates and copies host memory.
 * build.py generates every other symbol as a function that reports success.
 *
 *   NULL_NPU_DEVICES     how many devices there are (8)
 *   NULL_NPU_SOC         the chip's name (Ascend910B3)
 *   NULL_NPU_LOG         a folder in which each process logs its launches, one on a line
 *   NULL_NPU_MAX_GRAPHS  how many captures succeed before streams run out (no limit) */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STREAM_IS_CAPTURED = 107027, OUT_OF_MEMORY = 207001, OUT_OF_STREAMS = 207008, NO_DRIVER = 507899 };

static const char *env(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

/* How many kernels a device would have run. A replay adds those of its capture, and an update adds none. */
int64_t null_npu_launches;
static int64_t *capturing;
static void count(const char *name) {
    static int updating;
    if (strstr(name, "TaskUpdate")) updating = strstr(name, "Begin") != 0;
    if (!updating && strncmp(name, "aclmdl", 6) && !strstr(name, "Synchronize")) ++*(capturing ? capturing : &null_npu_launches);
}

int null_npu_log(const char *line) {
    count(line);
    if (!getenv("NULL_NPU_LOG")) return 0;
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.log", getenv("NULL_NPU_LOG"), getpid());
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644);
    if (file >= 0) dprintf(file, "%s\n", line), close(file);
    return 0;
}

void *null_npu_handle(void) {
    static uintptr_t next = 4096;
    return (void *)__atomic_add_fetch(&next, 64, __ATOMIC_RELAXED);
}

/* A C++ object whose virtual methods all return 0. */
static long succeed(void) { return 0; }
int null_npu_object(void **out) {
    static long (*methods[32])(void) = {[0 ... 31] = succeed};
    static void *object = methods;
    *out = &object;
    return 0;
}

static int handle(void **out) { *out = null_npu_handle(); return 0; }

/* Devices */
static int device;
static int devices(void) { return atoi(env("NULL_NPU_DEVICES", "8")); }
int aclInit(void) { return devices() ? 0 : NO_DRIVER; }
int aclrtGetDeviceCount(uint32_t *n) { *n = devices(); return 0; }
int aclrtSetDevice(int id) { device = id; return 0; }
int aclrtGetDevice(int *id) { *id = device; return aclInit(); }
int aclrtGetCurrentContext(void **context) { *context = &device; return 0; }
int aclrtGetPrimaryCtxState(int id, uint32_t *flags, int *active) { *active = 1; return 0; }
const char *aclrtGetSocName(void) { return env("NULL_NPU_SOC", "Ascend910B3"); }
const char *aclGetRecentErrMsg(void) { return "null NPU"; }
int aclsysGetVersionStr(char *package, char *out) { strcpy(out, "9.2.1"); return 0; }
int aclsysGetCANNVersion(int package, char *out) { return aclsysGetVersionStr(0, out); }
size_t aclGetCompileoptSize(int option) { return 8; }
int aclGetCompileopt(int option, char *out) { strcpy(out, "disable"); return 0; }
int aclGetDeviceCapability(int id, int what, int64_t *value) { *value = 20; return 0; }
int aclrtGetDeviceResLimit(int id, int what, uint32_t *value) { *value = 20; return 0; }
int aclrtGetDeviceInfo(int id, int what, int64_t *value) {
    enum { VECTOR_CORES = 201, MEMORY = 301 };
    *value = what == MEMORY ? 64l << 30 : what == VECTOR_CORES ? 40 : 20;
    return 0;
}

/* Memory is zeroed, backed lazily, and never returned. */
static int pages(void **out, size_t n) {
    *out = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *out == MAP_FAILED ? OUT_OF_MEMORY : 0;
}
int aclrtGetMemInfo(int kind, size_t *free, size_t *total) { *free = *total = 64ul << 30; return 0; }
int aclrtMalloc(void **out, size_t n) { return pages(out, n); }
int aclrtMallocAlign32(void **out, size_t n) { return pages(out, n); }
int aclrtMallocHost(void **out, size_t n) { return pages(out, n); }
int aclrtMallocHostWithCfg(void **out, size_t n) { return pages(out, n); }
int aclrtReserveMemAddress(void **out, size_t n) { return pages(out, n); }
int aclrtMemGetAllocationGranularity(void *properties, int option, size_t *bytes) { *bytes = 2 << 20; return 0; }
int aclrtMallocPhysical(void **out) { return handle(out); }
int aclrtHostRegister(void *host, size_t n, int kind, void **out) { *out = host; return 0; }
int aclrtHostGetDevicePointer(void *host, void **out) { *out = host; return 0; }
int aclrtMemcpy(void *to, size_t most, void *from, size_t n) { memmove(to, from, n); return 0; }
int aclrtMemcpyAsync(void *to, size_t most, void *from, size_t n) { null_npu_log(__func__); return aclrtMemcpy(to, most, from, n); }
int aclrtMemcpyAsyncWithCondition(void *to, size_t most, void *from, size_t n) { return aclrtMemcpyAsync(to, most, from, n); }

enum { FLOAT32 = 0, INT8 = 2, INT32 = 3, INT64 = 9 };
typedef struct { int64_t sizes[8], offset; uint64_t dimensions; int dtype; void *data; } Tensor;
void *aclCreateTensor(const int64_t *sizes, uint64_t dimensions, int dtype, const int64_t *strides, int64_t offset,
                      int format, const int64_t *stored_sizes, uint64_t stored_dimensions, void *data) {
    Tensor *tensor = calloc(1, sizeof *tensor);
    *tensor = (Tensor){.offset = offset, .dimensions = dimensions < 8 ? dimensions : 8, .dtype = dtype, .data = data};
    memcpy(tensor->sizes, sizes, 8 * tensor->dimensions);
    return tensor;
}
int aclDestroyTensor(Tensor *tensor) { free(tensor); return 0; }

/* A result whose size depends on the data keeps the largest size that it could have, or has one distinct value. */
int aclGetViewShape(Tensor *tensor, int64_t **sizes, uint64_t *dimensions) {
    *sizes = memcpy(malloc(sizeof tensor->sizes), tensor->sizes, sizeof tensor->sizes);
    *dimensions = tensor->dimensions;
    return 0;
}
int aclnnUniqueConsecutiveGetWorkspaceSize(Tensor *x, int with_inverse, int with_counts, int64_t dim, Tensor *values,
                                           Tensor *inverse, Tensor *counts) {
    values->sizes[0] = counts->sizes[0] = 1;
    return 0;
}

/* Mamba's convolution splits a batch on the host, by differences of its int32 offsets. */
static int32_t *offsets(Tensor *t) { return t->dtype == INT32 && t->dimensions == 1 ? (int32_t *)t->data + t->offset : 0; }
int aclnnSubGetWorkspaceSize(Tensor *a, Tensor *b, void *alpha, Tensor *out) {
    if (offsets(a) && offsets(b) && offsets(out) && a->sizes[0] == b->sizes[0])
        for (int64_t i = 0; i < a->sizes[0]; i++) offsets(out)[i] = offsets(a)[i] - offsets(b)[i];
    return 0;
}
void *aclCreateScalar(void *value, int dtype) {
    return (void *)(dtype == INT64 ? *(int64_t *)value << 8 | 1 : 1); /* a handle that holds its value */
}
int aclnnSubsGetWorkspaceSize(Tensor *a, int64_t scalar, void *alpha, Tensor *out) {
    if (offsets(a) && offsets(out))
        for (int64_t i = 0; i < a->sizes[0]; i++) offsets(out)[i] = offsets(a)[i] - (scalar >> 8);
    return 0;
}

/* The sampler's last kernels choose token 0. Whatever their memory held before could stop the scheduler. */
static int choose_zero(Tensor *out) {
    int64_t count = 1;
    for (uint64_t i = 0; i < out->dimensions; i++) count *= out->sizes[i];
    if (out->dtype == INT64) memset((int64_t *)out->data + out->offset, 0, 8 * count);
    return 0;
}
int aclnnGatherGetWorkspaceSize(Tensor *x, int64_t dim, Tensor *index, Tensor *out) { return choose_zero(out); }
int aclnnArgMaxGetWorkspaceSize(Tensor *x, int64_t dim, int keep, Tensor *out) { return choose_zero(out); }

/* A weight in the NZ format is stored in tiles of 16 rows and 32 bytes, so its storage has another shape. */
int aclnnNpuFormatCastCalculateSizeAndFormat(Tensor *tensor, int format, int dtype, int64_t **out, uint64_t *count, int *actual) {
    enum { FRACTAL_NZ = 29 };
    int64_t *sizes = *out = memcpy(calloc(10, 8), tensor->sizes, sizeof tensor->sizes);
    *count = tensor->dimensions, *actual = format;
    if (format == FRACTAL_NZ) {
        int64_t *last = sizes + *count - 2, rows = last[0], columns = last[1];
        int64_t tile = tensor->dtype == INT8 ? 32 : tensor->dtype == FLOAT32 || tensor->dtype == INT32 ? 8 : 16;
        last[0] = (columns + tile - 1) / tile, last[1] = (rows + 15) / 16, last[2] = 16, last[3] = tile;
        *count += 2;
    }
    return 0;
}

/* Streams and events have always finished. */
int aclrtCreateStream(void **out) { return handle(out); }
int aclrtCreateStreamWithConfig(void **out) { return handle(out); }
int aclrtCreateEventWithFlag(void **out) { return handle(out); }
int aclrtCreateEventExWithFlag(void **out) { return handle(out); }
int aclrtQueryEventStatus(void *event, int *status) { *status = 1; return 0; }
int aclrtQueryEventWaitStatus(void *event, int *status) { *status = 0; return 0; }
int aclrtStreamQuery(void *stream, int *status) { *status = 0; return 0; }

/* One capture at a time, seen by every stream. Like CANN, and unlike torch_npu, we refuse to wait during it. */
static int wait(const char *name) { return capturing ? STREAM_IS_CAPTURED : null_npu_log(name); }
int aclrtSynchronizeStream(void) { return wait(__func__); }
int aclrtSynchronizeStreamWithTimeout(void) { return wait(__func__); }
int aclrtSynchronizeDevice(void) { return wait(__func__); }
int aclrtSynchronizeDeviceWithTimeout(void) { return wait(__func__); }
int aclmdlRICaptureBegin(void) {
    static int graphs;
    if (getenv("NULL_NPU_MAX_GRAPHS") && graphs >= atoi(getenv("NULL_NPU_MAX_GRAPHS"))) return OUT_OF_STREAMS;
    graphs++;
    capturing = calloc(1, sizeof *capturing);
    return null_npu_log(__func__);
}
int aclmdlRICaptureEnd(void *stream, void **model) { *model = capturing; capturing = 0; return null_npu_log(__func__); }
int aclmdlRIExecuteAsync(int64_t *model) { null_npu_launches += *model; return null_npu_log(__func__); }
int aclmdlRICaptureGetInfo(void *stream, int *status, void **model) {
    *status = capturing != 0;
    if (model) *model = capturing;
    return 0;
}
int aclmdlRICaptureTaskGrpEnd(void *stream, void **out) { handle(out); return null_npu_log(__func__); }

/* Collectives move nothing, but the fused ones are addressed by their communicator's name. */
int HcclGetCommName(void *communicator, char *out) { strcpy(out, "null_npu_communicator"); return 0; }
