/* This file describes the device, and answers for its context, streams and events. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>

#include "driver.h"

#define CUDA_VERSION 13000

struct counters stand_in_counters;

size_t new_handle(void) {
    static size_t last = 4096;
    return __sync_add_and_fetch(&last, 16);
}

/* The device: one H100 SXM. */

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100 80GB HBM3",
    .major = 9,
    .minor = 0,
    .totalGlobalMem = DEVICE_MEMORY,
    .memoryBusWidth = 5120,
    .l2CacheSize = 50 << 20,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsPerMultiProcessor = 2048,
    .maxThreadsPerBlock = 1024,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT_MAX, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
};

static int attribute(int which) {
    enum { VIRTUAL_MEMORY_SUPPORTED = 102 }; /* only the driver's header names it */
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return H100.l2CacheSize;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return H100.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return H100.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return H100.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return H100.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return H100.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return H100.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: return 1980000; /* in kHz */
    case cudaDevAttrMemoryClockRate: return 2619000;
    case VIRTUAL_MEMORY_SUPPORTED: return 1;
    default: return 0;
    }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = H100;
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int which) {
    *value = attribute(which);
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

ANSWERS(cudaGetDeviceCount, 1)
ANSWERS(cuDeviceGetCount, 1)
ANSWERS(cudaGetDevice, 0)
ANSWERS(cuDeviceGet, 0)
IGNORED(cudaSetDevice)

/* The driver, and the device's one context. */

/* torch looks the driver's functions up by name, including some that it never calls. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)abort;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cuGetExportTable(void) { return NOT_SUPPORTED; }

int cuGetErrorString(int error, const char **text) {
    *text = "the stand-in CUDA driver refused a call";
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return SUCCESS;
}

int cuCtxGetCurrent(size_t *context) {
    *context = 16; /* anything but null */
    return SUCCESS;
}

ANSWERS(cudaDriverGetVersion, CUDA_VERSION)
ANSWERS(cudaRuntimeGetVersion, CUDA_VERSION)
ANSWERS(cuDriverGetVersion, CUDA_VERSION)
ANSWERS(cuCtxGetDevice, 0)
CREATES(cuDevicePrimaryCtxRetain)
IGNORED(cuInit)
IGNORED(cuCtxSetCurrent)
IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetLimit)
IGNORED(cuLogsRegisterCallback)
IGNORED(cuLogsUnregisterCallback)
IGNORED(cudaGetLastError)
IGNORED(cudaPeekAtLastError)

/* NVML, which torch asks for the number of devices and how they are linked. */

ANSWERS(nvmlDeviceGetCount_v2, 1)
ANSWERS(nvmlSystemGetCudaDriverVersion_v2, CUDA_VERSION)
ANSWERS_ABOUT(nvmlDeviceGetComputeRunningProcesses, 0)
IGNORED(nvmlInit)
IGNORED(nvmlInit_v2)
IGNORED(nvmlDeviceGetHandleByPciBusId_v2)
IGNORED(nvmlDeviceGetGpuFabricInfoV)
IGNORED(nvmlDeviceGetNvLinkRemoteDeviceType)
IGNORED(nvmlDeviceGetNvLinkRemotePciInfo_v2)

/* Streams and events. Queued work is always complete, so only the waits for it matter. */

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return SUCCESS;
}

/* The autotuner divides by this time, so it cannot be zero. */
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 10;
    return SUCCESS;
}

COUNTED(cudaDeviceSynchronize, waits)
COUNTED(cudaStreamSynchronize, waits)
COUNTED(cudaEventSynchronize, waits)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
ANSWERS_ABOUT(cudaStreamGetPriority, 0)
ANSWERS_ABOUT(cudaStreamIsCapturing, cudaStreamCaptureStatusNone)
ANSWERS_ABOUT(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone)
IGNORED(cudaThreadExchangeStreamCaptureMode)
IGNORED(cudaStreamQuery)
IGNORED(cudaStreamWaitEvent)
IGNORED(cudaStreamDestroy)
IGNORED(cudaEventRecord)
IGNORED(cudaEventRecordWithFlags)
IGNORED(cudaEventQuery)
IGNORED(cudaEventDestroy)
