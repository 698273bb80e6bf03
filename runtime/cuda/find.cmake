# Sets BATCHFIT_HAS_CUDA and CUDNN_FOUND, and enables the CUDA language.

# 12.1 is the first whose kernels take more than 4 KB of parameters.
find_package(CUDAToolkit 12.1 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart)
  message(STATUS "Leaving out libbatchfit_cuda: it needs the CUDA Toolkit, 12.1 or later")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # A card runs the code of an earlier minor version, and any later card compiles the PTX.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT BATCHFIT_SANITIZE)
  enable_language(CUDA)
endif()
set(BATCHFIT_HAS_CUDA ON)

# The pip package has no unversioned library. CUDNN_ROOT or the Python on the path leads to it.
execute_process(COMMAND python3 -c "import nvidia.cudnn as c; print(list(c.__path__)[0])"
                OUTPUT_VARIABLE pip_cudnn OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
set(places HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT "${CUDAToolkit_BIN_DIR}/.." PATHS ${pip_cudnn})
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h ${places} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 HINTS "${CUDNN_INCLUDE_DIR}/.." PATH_SUFFIXES lib lib64)
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  set(CUDNN_FOUND ON)
else()
  message(STATUS "Leaving out the cuDNN governor: it needs cuDNN 9; set CUDNN_ROOT to its folder")
endif()
