set(sources backend.c errors.c launches.c memory.c visit.c)
set(headers ../include/batchfit/cuda.h)
set(include_dirs ${CUDAToolkit_INCLUDE_DIRS})
if(CUDNN_FOUND)
  list(APPEND sources convolution.c governor.c workspace.c)
  list(APPEND headers ../include/batchfit/cudnn.h)
  list(APPEND include_dirs "${CUDNN_INCLUDE_DIR}")
  list(REMOVE_DUPLICATES include_dirs)
endif()

# Tests link these objects against a stand-in for CUDA and cuDNN.
add_library(batchfit_cuda_objects OBJECT ${sources})
target_include_directories(batchfit_cuda_objects PUBLIC ../include .. "${PROJECT_SOURCE_DIR}")
target_include_directories(batchfit_cuda_objects SYSTEM PUBLIC ${include_dirs})
set_target_properties(batchfit_cuda_objects PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_compile_definitions(batchfit_cuda_objects PRIVATE BF_BUILDING_DLL)
# The CUDA driver does not start under AddressSanitizer.
if(BATCHFIT_SANITIZE)
  return()
endif()

add_library(batchfit_cuda SHARED ../core/error.c ../../kernels/cuda.cu)
add_library(batchfit::cuda ALIAS batchfit_cuda)
get_target_property(cudart CUDA::cudart IMPORTED_LOCATION)
get_filename_component(cudart_dir "${cudart}" DIRECTORY)
target_link_libraries(batchfit_cuda PUBLIC batchfit "${cudart}" PRIVATE $<BUILD_INTERFACE:batchfit_cuda_objects> ${maths})
target_include_directories(batchfit_cuda SYSTEM PUBLIC ${include_dirs})
if(CUDNN_FOUND)
  target_link_libraries(batchfit_cuda PUBLIC "${CUDNN_LIBRARY}")
endif()
# Without fused multiply-adds, the kernels give the same bits as the CPU's.
target_compile_options(batchfit_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0>")
if(BATCHFIT_WERROR)
  target_compile_options(batchfit_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xptxas=--warn-on-local-memory-usage>")
endif()
target_link_options(batchfit_cuda PRIVATE ${hide_archives})
# A static runtime would have a last error of its own, which is not the one to clear.
set_target_properties(batchfit_cuda PROPERTIES
  EXPORT_NAME cuda VERSION ${PROJECT_VERSION} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared C_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)

list(TRANSFORM include_dirs PREPEND "-isystem " OUTPUT_VARIABLE cuda_include_flags)
list(JOIN cuda_include_flags " " cuda_include_flags)
configure_file(batchfit-cuda.pc.in batchfit-cuda.pc @ONLY)
install(TARGETS batchfit_cuda EXPORT batchfit)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/batchfit-cuda.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
install(FILES ${headers} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/batchfit")
