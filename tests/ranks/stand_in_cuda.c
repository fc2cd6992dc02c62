// A stand-in for the CUDA driver, on host memory. It is built against cuda.h, which fixes every signature
// and symbol name. It has three GPUs, and the last has no peer access.
#include <cuda.h>
#include <string.h>
#include <sys/mman.h>

#define FIRST 100  // a CUdevice is not its ordinal
int retained, pushed, allocated, mapped, allocated_on = -1;
size_t allocated_bytes;
static char contexts[3];
static CUcontext current;

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = FIRST + ordinal;
    return ordinal < 3 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    *can = device != peer && device + peer == 2 * FIRST + 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (device < FIRST) return CUDA_ERROR_INVALID_DEVICE;
    *context = (CUcontext)(contexts + device - FIRST);
    retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    retained -= device >= FIRST;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    current = context;
    pushed++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    *context = current;
    current = NULL;
    pushed--;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (bytes > 1 << 24) return CUDA_ERROR_OUT_OF_MEMORY;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = (CUdeviceptr)memset(memory, 0xff, bytes);
    allocated++, allocated_bytes = bytes, allocated_on = (char *)current - contexts;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    allocated -= !munmap((void *)address, allocated_bytes);
    return CUDA_SUCCESS;
}

// The address lies at a handle's very end, after zeros, so a handle that was cut short loses it.
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    memset(handle, 0, sizeof *handle);
    memcpy((char *)(handle + 1) - sizeof address, &address, sizeof address);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    memcpy(address, (char *)(&handle + 1) - sizeof *address, sizeof *address);
    mapped++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    mapped -= !msync((void *)address, 1, MS_ASYNC);
    return CUDA_SUCCESS;
}
