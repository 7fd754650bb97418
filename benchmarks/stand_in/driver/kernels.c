/* This file answers for loading and launching kernels. A launch is counted, and then dropped. */
#include "driver.h"

#define MAX_THREADS 1024
#define REGISTERS 32

/* A grid that is empty, or beyond the device's limits, is refused as it would be on a GPU. */
static int launch(dim3 grid) {
    ADD(launches, 1);
    int fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
    return fits ? SUCCESS : INVALID_VALUE;
}

/* ATen's kernels, which nvcc compiled, go through the runtime. */

static __thread dim3 configured_grid;

int __cudaPushCallConfiguration(dim3 grid) {
    configured_grid = grid;
    return SUCCESS;
}

int __cudaPopCallConfiguration(dim3 *grid) {
    *grid = configured_grid;
    return SUCCESS;
}

int __cudaLaunchKernel(void *kernel, dim3 grid) { return launch(grid); }
int cudaLaunchKernel(void *kernel, dim3 grid) { return launch(grid); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = MAX_THREADS,
        .numRegs = REGISTERS,
        .ptxVersion = 90,
        .binaryVersion = 90,
    };
    return SUCCESS;
}

COUNTED(cudaLaunchKernelExC, launches)
CREATES(__cudaGetKernel)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
IGNORED(cudaFuncSetAttribute)
IGNORED(cudaKernelSetAttributeForDevice)

/* Triton's kernels, and those that torch compiles as it runs, go through the driver. */

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z) {
    return launch((dim3){x, y, z});
}

/* The launch's configuration begins with its grid. */
int cuLaunchKernelEx(const dim3 *configuration) { return launch(*configuration); }

int cuFuncGetAttribute(int *value, int which) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *value = which == MAX_THREADS_PER_BLOCK ? MAX_THREADS : which == NUM_REGS ? REGISTERS : 0;
    return SUCCESS;
}

COUNTED(cuLaunchCooperativeKernel, launches)
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
IGNORED(cuModuleUnload)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuTensorMapEncodeTiled)
IGNORED(cuLinkCreate_v2)
IGNORED(cuLinkAddData_v2)
IGNORED(cuLinkComplete)
