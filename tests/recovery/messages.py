"""Error texts as users have met them, by what they mean."""

import torch
from torch import OutOfMemoryError

AcceleratorError = torch.AcceleratorError
_WORKER = 'Caught {0} in {1}.\nOriginal Traceback (most recent call last):\n  File "a.py", line 1, in f\n    {2}\n{3}\n'
_ARRAY = "Unable to allocate 1.37 GiB for an array with shape (1, 546, 820, 820) and data type float32"

OUT_OF_MEMORY = [
    RuntimeError("cuda runtime error (2) : out of memory at /pytorch/aten/src/THC/THCTensorRandom.cu:25"),
    RuntimeError("CUDA out of memory. Tried to allocate 1024.00 MiB (GPU 0; 15.90 GiB total capacity; 14.25 GiB already allocated; 991.56 MiB free; 607.00 KiB cached)"),
    OutOfMemoryError("CUDA out of memory. Tried to allocate 4.98 GiB (GPU 0; 14.75 GiB total capacity; 12.11 GiB already allocated; 1.03 GiB free; 12.29 GiB reserved in total by PyTorch)"),
    OutOfMemoryError("CUDA out of memory. Tried to allocate 30.00 GiB. GPU 0 has a total capacty of 15.99 GiB of which 0 bytes is free."),
    OutOfMemoryError("CUDA out of memory. Tried to allocate 7.45 GiB. GPU 0 has a total capacity of 14.56 GiB of which 3.24 GiB is free."),
    OutOfMemoryError("Allocation on device 0 would exceed allowed memory. (out of memory)"),
    RuntimeError("CUDA error: out of memory"),
    AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in the documentation.\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830, please report a bug to PyTorch.'),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`"),
    RuntimeError("CUDA error: CUSPARSE_STATUS_ALLOC_FAILED when calling `cusparseCreate(handle)`"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 MiB. GPU 7 has a total capacity of 287.98 GiB of which 203.49 GiB is free."),
    RuntimeError("HIP error: out of memory"),
    RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`"),
    RuntimeError("miopenStatusAllocFailed"),
    RuntimeError("rocblas_status_memory_error"),
    RuntimeError("hipErrorOutOfMemory"),
    RuntimeError("MPS backend out of memory (MPS allocated: 33.48 GB, other allocations: 2.45 GB, max allowed: 36.27 GB). Tried to allocate 600.15 MB on private pool."),
    RuntimeError("Invalid buffer size: 9.75 GB"),
    RuntimeError("Invalid buffer size: 9.75 GiB"),
    OutOfMemoryError("XPU out of memory. Tried to allocate 4.66 GiB. GPU 0 has a total capacity of 5.65 GiB of which 5.65 GiB is free."),
    RuntimeError("Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    RuntimeError("UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
    RuntimeError("Current platform can NOT allocate memory block with size larger than 4GB! Tried to allocate 5.46 GiB"),
    RuntimeError("Resource exhausted: From /job:tpu_worker/replica:0/task:0:\nAttempting to reserve 3.95G at the bottom of memory. That was not possible."),
    RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 29.80G of 7.98G hbm. Exceeded hbm capacity by 21.82G."),
    RuntimeError("Bad StatusOr access: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space vmem."),
    ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 8.00M. That was not possible. There are 6.43M free.; (0x0x1_HBM0)"),
    RuntimeError("[enforce fail at alloc_cpu.cpp:75] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 132426121216 bytes. Error code 12 (Cannot allocate memory)"),
    RuntimeError("[enforce fail at ..\\c10\\core\\impl\\alloc_cpu.cpp:72] data. DefaultCPUAllocator: not enough memory: you tried to allocate 26214400 bytes."),
    RuntimeError("[enforce fail at CPUAllocator.cpp:56] posix_memalign(&data, gAlignment, nbytes) == 0. 12 vs 0"),
    RuntimeError("std::bad_alloc"),
    MemoryError(_ARRAY),
    MemoryError(_WORKER.format("MemoryError", "DataLoader worker process 0", "load()", "MemoryError")),
    RuntimeError(_WORKER.format("MemoryError", "DataLoader worker process 2", "load()", f"numpy._core._exceptions._ArrayMemoryError: {_ARRAY}")),
    RuntimeError(_WORKER.format("RuntimeError", "pin memory thread for device 0", "pin()", "RuntimeError: CUDA error: out of memory")),
    AcceleratorError(_WORKER.format("AcceleratorError", "pin memory thread for device 0", "pin()", "torch.AcceleratorError: CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'")),
    OutOfMemoryError(_WORKER.format("OutOfMemoryError", "replica 0 on device 0", "run()", "torch.OutOfMemoryError: CUDA out of memory.")),
    RuntimeError("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.37 GiB."),
]

MAYBE_MEMORY = [
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."),
    RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
    RuntimeError("FIND was unable to find an engine to execute this computation"),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
    RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
    RuntimeError("run_func_( container_handle_, inputs ) API call failed at /pytorch/torch/csrc/inductor/aoti_runner/model_container_runner.cpp, line 145"),
]

SIZE_LIMIT = [
    RuntimeError("Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false."),
    RuntimeError("input tensor must fit into 32-bit index math"),
    RuntimeError("upsample_nearest_nhwc only supports output tensors with less than INT_MAX elements"),
    RuntimeError("upsample_nearest3d only supports output tensors with less than INT_MAX elements, but got [1, 1, 1178, 1367, 1367]"),
    RuntimeError("upsample_bilinear2d_nhwc only supports input tensors with less than INT_MAX elements, but got [9, 9]"),
    RuntimeError("nonzero is not supported for tensors with more than INT_MAX elements"),
    RuntimeError("CUDA error: invalid configuration argument"),
    RuntimeError("Efficient attention cannot produce valid seed and offset outputs when the batch size exceeds (65535)."),
    RuntimeError("Efficient attention cannot produce valid seed, logsumexp and offset outputs when the batch size exceeds (65535)."),
]

DEVICE_LOST = [
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    AcceleratorError("CUDA error: an illegal memory access was encountered"),
    AcceleratorError("CUDA error: device-side assert triggered"),
    RuntimeError("CUDA error: unspecified launch failure"),
    RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
    RuntimeError('!handles_.at(i) INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":487'),
    RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"),
    RuntimeError("Native API failed. Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)"),
    torch.distributed.DistBackendError("NCCL error in: a.cpp, unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.20.5\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'"),
    RuntimeError("Cuda failure 'out of memory'"),
    RuntimeError("Failed to CUDA calloc 6291456 bytes"),
    RuntimeError("NCCL communicator was aborted on rank 0."),
    RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)"),
]

SOMETHING_ELSE = [
    RuntimeError("Error: total bytes of NDArray > 2**32"),
    RuntimeError("Error: product of dimension sizes > 2**31"),
    Exception("out of resource: shared memory, Required: 66560, Hardware limit: 65536. Reducing block sizes or `num_stages` may help."),
    RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 294912 Hardware limit:232448"),
    OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory"),
    RuntimeError("DataLoader worker (pid 11011) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory. Please try to raise your shared memory limit."),
    RuntimeError("ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm)."),
    RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2>"),
    RuntimeError("Couldn't open shared file mapping: <torch_1_2>, error code: <1455>"),
    RuntimeError("DataLoader worker (pid 1285) is killed by signal: Killed."),
    RuntimeError("DataLoader worker (pid(s) 3216) exited unexpectedly"),
    RuntimeError("Pin memory thread exited unexpectedly"),
    RuntimeError("miopenStatusUnknownError"),
    ValueError("Expected more than 1 value per channel when training, got input size torch.Size([1, 4])"),
    ValueError("the cache ran out of memory slots"),
    RuntimeError(_WORKER.format("RuntimeError", "pin memory thread for device 0", "pin('out of memory')", "RuntimeError: bad stride")),
    KeyboardInterrupt(),
]
