/* The real kernels, compiled for the host. */
#include <cuda_runtime_api.h>

extern "C" {
#include "stand_in.h"
}

#define KERNEL(name) void name(const bf_launch &launch)
#define UNROLL

#include "kernels/cuda.cu" // NOLINT(bugprone-suspicious-include)
