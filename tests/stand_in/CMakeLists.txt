add_library(stand_in STATIC ../../runtime/core/error.c convolution.c descriptors.c kernels.cpp layers.c
            memory.c runtime.c)
target_include_directories(stand_in PUBLIC $<TARGET_PROPERTY:batchfit_cuda_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} "${CUDNN_INCLUDE_DIR}")
target_link_libraries(stand_in PUBLIC m)
set_target_properties(stand_in PROPERTIES CXX_STANDARD 17)
# CUDA's headers for 16-bit floats read one type as another.
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
