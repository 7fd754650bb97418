/* This file hands out device memory and pinned host memory.
 *
 * Device memory is only a range of addresses. Touching it is a segmentation fault, as it would be
 * with a real GPU, and whatever is copied back from it is zero. Pinned memory is ordinary memory.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define PAGE (2UL << 20)

/* Every range of addresses that is in use is on one list, so that a pointer can be looked up. */

struct range {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    struct range *next;
};

static struct range *ranges;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(char *start, size_t size, enum cudaMemoryType type) {
    struct range *range = malloc(sizeof *range);
    pthread_mutex_lock(&lock);
    *range = (struct range){start, size, type, ranges};
    ranges = range;
    pthread_mutex_unlock(&lock);
}

/* Take the range that begins at `start` off the list. Return its size, or 0 if there is none. */
static size_t forget(char *start) {
    pthread_mutex_lock(&lock);
    struct range **link = &ranges;
    while (*link && (*link)->start != start) link = &(*link)->next;
    struct range *found = *link;
    size_t size = found ? found->size : 0;
    if (found) *link = found->next;
    pthread_mutex_unlock(&lock);
    free(found);
    return size;
}

static enum cudaMemoryType type_of(const char *pointer) {
    pthread_mutex_lock(&lock);
    struct range *each = ranges;
    while (each && (pointer < each->start || pointer >= each->start + each->size)) {
        each = each->next;
    }
    enum cudaMemoryType type = each ? each->type : cudaMemoryTypeUnregistered;
    pthread_mutex_unlock(&lock);
    return type;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
    *attributes = (struct cudaPointerAttributes){
        .type = type_of(pointer), .devicePointer = pointer, .hostPointer = pointer};
    return SUCCESS;
}

/* Triton asks this of each argument, and so refuses a tensor that the device could not read. */
int cuPointerGetAttribute(void **device_pointer, int which, void *pointer) {
    *device_pointer = pointer;
    return type_of(pointer) == cudaMemoryTypeUnregistered ? INVALID_VALUE : SUCCESS;
}

IGNORED(cuPointerGetAttributes)

/* Device memory. With expandable segments, torch reserves addresses and creates pages apart. */

static size_t device_used;

int cuMemAddressReserve(char **start, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *mapped = mmap(NULL, size + PAGE, PROT_NONE, flags, -1, 0);
    if (mapped == MAP_FAILED) return OUT_OF_MEMORY;
    *start = mapped + -(size_t)mapped % PAGE;
    remember(*start, size, cudaMemoryTypeDevice);
    return SUCCESS;
}

int cuMemAddressFree(char *start) {
    munmap(start, forget(start));
    return SUCCESS;
}

/* A page's handle is its size, which is all that releasing it needs. */
int cuMemCreate(size_t *handle, size_t size) {
    if (device_used + size > DEVICE_MEMORY) return OUT_OF_MEMORY;
    __sync_fetch_and_add(&device_used, size);
    *handle = size;
    return SUCCESS;
}

int cuMemRelease(size_t handle) {
    __sync_fetch_and_sub(&device_used, handle);
    return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *granularity) {
    *granularity = PAGE;
    return SUCCESS;
}

int cudaMalloc(char **start, size_t size) {
    size_t handle;
    int error = cuMemCreate(&handle, size);
    return error ? error : cuMemAddressReserve(start, size);
}

int cudaFree(char *start) {
    size_t size = forget(start);
    munmap(start, size);
    return cuMemRelease(size);
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = DEVICE_MEMORY - device_used;
    *total_bytes = DEVICE_MEMORY;
    return SUCCESS;
}

IGNORED(cuMemMap)
IGNORED(cuMemUnmap)
IGNORED(cuMemSetAccess)

/* Pinned host memory. */

int cudaHostRegister(char *start, size_t size) {
    if (!size) return INVALID_VALUE;
    if (type_of(start) == cudaMemoryTypeHost) return cudaErrorHostMemoryAlreadyRegistered;
    remember(start, size, cudaMemoryTypeHost);
    ADD(pinned_bytes, size);
    return SUCCESS;
}

int cudaHostUnregister(char *start) {
    long size = forget(start);
    ADD(pinned_bytes, -size);
    return size ? SUCCESS : cudaErrorHostMemoryNotRegistered;
}

int cudaHostAlloc(void **start, size_t size) {
    return posix_memalign(start, 4096, size) ? OUT_OF_MEMORY : cudaHostRegister(*start, size);
}

int cudaFreeHost(char *start) {
    int error = cudaHostUnregister(start);
    free(start);
    return error;
}

/* Copies and fills. */

int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    ADD(launches, 1);
    if (type_of(target) != cudaMemoryTypeDevice) memset(target, 0, size);
    return SUCCESS;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    ADD(waits, 1);
    return cudaMemcpyAsync(target, source, size);
}

COUNTED(cudaMemsetAsync, launches)
