/* The C side of the stand-in for CANN. It describes the chip, and hands every call that does work to Python.
 * build.py lists the calls in forwarded.h, and says which of them are known to do no work. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INTERNAL_ERROR = 500000, NO_DRIVER = 507899 };

char null_npu_error[4096];
const char *aclGetRecentErrMsg(void) { return null_npu_error; }

/* It prints too, since not every caller asks for the message. */
int null_npu_refuse(const char *name) {
    snprintf(null_npu_error, sizeof null_npu_error, "the stand-in NPU cannot run %s", name);
    fprintf(stderr, "%s\n", null_npu_error);
    return INTERNAL_ERROR;
}

/* On x86-64 and AArch64 Linux, integers and pointers fill one set of registers and then the stack, and floats
 * fill another set. So a function of 64 integers and 8 doubles sees the arguments of any call, each kind in order. */
#define EIGHT(f, p) f(p##0), f(p##1), f(p##2), f(p##3), f(p##4), f(p##5), f(p##6), f(p##7)
#define WORDS(f) EIGHT(f, a), EIGHT(f, b), EIGHT(f, c), EIGHT(f, d), EIGHT(f, e), EIGHT(f, g), EIGHT(f, h), EIGHT(f, i)
#define WORD(name) int64_t name
#define REAL(name) double name
#define NAME(name) name

/* Python replaces this hook when it starts, and clears it when it ends. */
static int64_t without_python(const char *name, int64_t *words, double *reals) { return null_npu_refuse(name); }
int64_t (*null_npu_hook)(const char *name, int64_t *words, double *reals) = without_python;

/* A call that does no work goes to Python only once Python has set its flag. Every other call always does. */
#define FORWARD(function, may_work)                                      \
    char null_npu_handles_##function = may_work;                         \
    int64_t function(WORDS(WORD), EIGHT(REAL, x)) {                      \
        if (!null_npu_hook || !null_npu_handles_##function) return 0;    \
        int64_t words[] = {WORDS(NAME)};                                 \
        double reals[] = {EIGHT(NAME, x)};                               \
        return null_npu_hook(#function, words, reals);                   \
    }
#include "forwarded.h"

static const char *env(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

/* For GE, whose C++ names have no place in forwarded.h. */
void null_npu_log(const char *name) {
    int64_t words[64] = {(int64_t)name};
    if (null_npu_hook) null_npu_hook(__func__, words, 0);
}

void *null_npu_handle(void) {
    static uintptr_t next = 4096;
    return (void *)__atomic_add_fetch(&next, 64, __ATOMIC_RELAXED);
}

/* ATB's C++ objects. The numbers are places in the virtual tables of atb::Context and atb::Operation. */
enum { SET_EXECUTE_STREAM = 2, EXECUTE = 7, METHODS = 16 };
typedef struct { void **methods, *stream; } Context;
typedef struct { void **methods; const char *name; char parameters[16]; } Operation;

static long succeed(void) { return 0; }
static int set_execute_stream(Context *context, void *stream) { context->stream = stream; return 0; }

char null_npu_handles_null_npu_atb_execute;
static int execute(Operation *operation, void *tensors, void *workspace, uint64_t size, Context *context) {
    int64_t words[64] = {
        (int64_t)operation->name, (int64_t)operation->parameters, (int64_t)tensors, (int64_t)context->stream};
    return null_npu_hook ? null_npu_hook("null_npu_atb_execute", words, 0) : 0;
}

int null_npu_atb_context(void **out) {
    static void *methods[METHODS] = {[0 ... METHODS - 1] = succeed, [SET_EXECUTE_STREAM] = set_execute_stream};
    Context *context = *out = calloc(1, sizeof *context);
    context->methods = methods;
    return 0;
}

int null_npu_atb_operation(const char *name, void *parameters, void **out) {
    static void *methods[METHODS] = {[0 ... METHODS - 1] = succeed, [EXECUTE] = execute};
    Operation *operation = *out = malloc(sizeof *operation);
    *operation = (Operation){methods, name};
    memcpy(operation->parameters, parameters, sizeof operation->parameters);
    return 0;
}

static int device;
static int devices(void) {
  return atoi(env("NULL_NPU_DEVICES", strstr(env("NULL_NPU_SOC", ""), "910_93") ? "16" : "8"));  // a node's
}
int aclInit(void) { return devices() ? 0 : NO_DRIVER; }
int aclrtGetDeviceCount(uint32_t *n) { *n = devices(); return 0; }
int aclrtSetDevice(int id) { device = id; return 0; }
int aclrtGetDevice(int *id) { *id = device; return aclInit(); }
int aclrtGetCurrentContext(void **context) { *context = &device; return 0; }
int aclrtGetPrimaryCtxState(int id, uint32_t *flags, int *active) { *active = 1; return 0; }
const char *aclrtGetSocName(void) { return env("NULL_NPU_SOC", "Ascend910B3"); }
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
int aclrtMemGetAllocationGranularity(void *properties, int option, size_t *bytes) { *bytes = 2 << 20; return 0; }
int aclrtMallocPhysical(void **out) { *out = null_npu_handle(); return 0; }
int aclrtHostGetDevicePointer(void *host, void **out) { *out = host; return 0; }
