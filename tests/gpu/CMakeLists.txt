# These need no test framework, so that a GPU machine can build them.
add_library(gpu_scene OBJECT scene.c)
add_library(gpu_case_list OBJECT ../support/kernel_cases.c kernel_cases.c main.c recovery_cases.c)
foreach(objects gpu_scene gpu_case_list)
  target_link_libraries(${objects} PRIVATE batchfit_cuda_objects)
endforeach()
set(cases gpu_case_list gpu_scene batchfit m)
if(TARGET gpu_network)
  target_sources(gpu_case_list PRIVATE network_cases.c plain_linear.c)
  target_compile_definitions(gpu_case_list PRIVATE HAS_GPU_NETWORK)
  list(APPEND cases cpu_network gpu_network)
endif()

# Only scripts/gpu-check runs this one, since it fills the card.
if(TARGET batchfit_cuda)
  add_executable(gpu_cases)
  target_link_libraries(gpu_cases PRIVATE ${cases} batchfit_cuda $<TARGET_NAME_IF_EXISTS:CUDA::cublas>)
endif()

if(TARGET stand_in)
  add_executable(stand_in_cases)
  target_link_libraries(stand_in_cases PRIVATE ${cases} batchfit_cuda_objects stand_in)
  add_test(NAME gpu_cases_on_the_stand_in COMMAND stand_in_cases)
endif()
