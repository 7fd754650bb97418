/* This file answers for cuBLAS, cuDNN and NCCL. They accept every call, so only torch's checks of
 * their arguments apply, and not their own.
 */
#include <stdint.h>

#include "driver.h"

/* cuBLAS. */

#define MATMUL(name) \
    int name(void) { ADD(launches, 1); ADD(matmuls, 1); return SUCCESS; }

MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasSgemv_v2)
MATMUL(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *algorithms,
                                   int *found) {
    *found = 1;
    return SUCCESS;
}

CREATES(cublasCreate_v2)
ANSWERS_ABOUT(cublasGetMathMode, 0)
ANSWERS_ABOUT(cublasGetPointerMode_v2, 0)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetStream_v2)
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasDestroy_v2)

/* cuDNN, which torch uses for attention. */

int cudnnBackendCreateDescriptor(int type, size_t *descriptor) {
    *descriptor = new_handle();
    return SUCCESS;
}

int cudnnGetStream(void *handle, size_t *stream) {
    *stream = new_handle();
    return SUCCESS;
}

/* Every graph has one engine, which has no tuning knobs and needs no workspace. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count,
                             void *values) {
    enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
    enum { KNOB_CHOICES = 302 }; /* the lists of engines have lower numbers */
    if (count) *count = type == INT64 || (type == DESCRIPTOR && name < KNOB_CHOICES);
    if (wanted && values && type == INT64) *(int64_t *)values = 0;
    if (wanted && values && type == INT32) *(int32_t *)values = 0;
    return SUCCESS;
}

COUNTED(cudnnBackendExecute, launches)
CREATES(cudnnCreate)
IGNORED(cudnnSetStream)
IGNORED(cudnnBackendSetAttribute)
IGNORED(cudnnBackendFinalize)
IGNORED(cudnnBackendDestroyDescriptor)
IGNORED(cudnnDestroy)

/* NCCL. This process is rank 0 of every communicator, and no other rank is ever contacted. */

/* The upper half of a communicator's handle holds its number of ranks. */
int ncclCommInitRankConfig(size_t *communicator, int ranks) {
    *communicator = (size_t)ranks << 32 | new_handle();
    return SUCCESS;
}

int ncclCommCount(size_t communicator, int *ranks) {
    *ranks = communicator >> 32;
    return SUCCESS;
}

COUNTED(ncclAllGather, collectives)
COUNTED(ncclAllReduce, collectives)
COUNTED(ncclAlltoAll, collectives)
COUNTED(ncclBcast, collectives)
COUNTED(ncclBroadcast, collectives)
COUNTED(ncclReduceScatter, collectives)
COUNTED(ncclSend, collectives)
COUNTED(ncclRecv, collectives)
ANSWERS_ABOUT(ncclCommUserRank, 0)
ANSWERS_ABOUT(ncclCommGetAsyncError, SUCCESS)
IGNORED(ncclGetUniqueId)
IGNORED(ncclGroupStart)
IGNORED(ncclGroupEnd)
IGNORED(ncclRedOpCreatePreMulSum)
IGNORED(ncclRedOpDestroy)
IGNORED(ncclCommFinalize)
IGNORED(ncclCommAbort)
IGNORED(ncclCommDestroy)
