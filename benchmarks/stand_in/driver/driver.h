/* The files of this folder make one library that poses as an H100 and computes nothing.
 *
 * Preloaded into Python, it answers in place of the CUDA runtime and driver, NVML, cuBLAS, cuDNN
 * and NCCL. Everything above those libraries is real: torch's argument checks, its choice of
 * kernels, its allocator, Inductor and Triton.
 *
 * Each function declares only the leading arguments that it reads. That is safe because the C
 * calling conventions of x86-64 and Arm leave the rest to the caller. If a newer torch crashes
 * inside one of NVIDIA's libraries, it has called a function that is missing here.
 */
#pragma once

#include <driver_types.h>
#include <stddef.h>

/* Every one of the libraries uses 0 for success. The runtime and the driver share the rest. */
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

#define DEVICE_MEMORY (81000UL << 20)

/* counters.py reads these. */
struct counters {
    long launches;     /* kernels, copies and fills that were queued on the device */
    long matmuls;      /* those of the launches that were calls to cuBLAS */
    long waits;        /* times that the host waited for the device */
    long collectives;  /* calls to NCCL */
    long pinned_bytes; /* host memory that is page-locked at present */
};
extern struct counters stand_in_counters;

/* Autograd runs backward in a thread of its own, so the counters change atomically. */
#define ADD(counter, amount) __sync_fetch_and_add(&stand_in_counters.counter, amount)

/* Return a value for an opaque handle that differs from all earlier ones. */
size_t new_handle(void);

/* These macros define the many functions that have nothing to do, or only one thing. */
#define IGNORED(name) \
    int name(void) { return SUCCESS; }
#define COUNTED(name, counter) \
    int name(void) { ADD(counter, 1); return SUCCESS; }
#define ANSWERS(name, value) \
    int name(int *answer) { *answer = (value); return SUCCESS; }
#define ANSWERS_ABOUT(name, value) \
    int name(void *subject, int *answer) { *answer = (value); return SUCCESS; }
#define CREATES(name) \
    int name(size_t *handle) { *handle = new_handle(); return SUCCESS; }
