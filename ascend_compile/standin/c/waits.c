/* Lets go of Python's lock while a thread waits for torch_npu's task queue.
 * That queue's thread launches each kernel, which on a real device needs no Python. Here it does, and
 * torch_npu waits for it with the lock held. A process that has the queue on preloads this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <unistd.h>

int Py_IsInitialized(void) __attribute__((weak));
int PyGILState_Check(void) __attribute__((weak));
void *PyEval_SaveThread(void) __attribute__((weak));
void PyEval_RestoreThread(void *) __attribute__((weak));

static void *let_go(void) {
    return Py_IsInitialized && Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : 0;
}

static int take_back(void *state, int result) {
    if (state) PyEval_RestoreThread(state);
    return result;
}

/* It waits so for the queue to empty, */
int eventfd_read(int file, uint64_t *value) {
    void *state = let_go();
    return take_back(state, read(file, value, sizeof *value) == sizeof *value ? 0 : -1);
}

/* and so for an event's record to leave the queue. */
int usleep(useconds_t microseconds) {
    int (*original)(useconds_t) = dlsym(RTLD_NEXT, "usleep");
    void *state = let_go();
    return take_back(state, original(microseconds));
}
