if(CUDNN_FOUND AND TARGET gpu_network)
  enable_language(CXX)
  add_subdirectory(stand_in)
endif()
if(BATCHFIT_HAS_CUDA)
  add_subdirectory(gpu)
endif()

batchfit_find_library(cmocka)
if(MSVC OR NOT TARGET cmocka::cmocka)
  message(STATUS "Leaving out the tests: they need libcmocka-dev, and GCC or Clang")
  return()
endif()
find_package(Threads REQUIRED)

add_library(test_support OBJECT support/files.c support/kernel_cases.c support/mlp.c support/rig.c
            support/remedied.c support/runs.c support/scripted.c support/wrapped.c)
target_link_libraries(test_support PUBLIC batchfit_internal cmocka::cmocka Threads::Threads m)
target_compile_definitions(test_support PUBLIC SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set(wrapped bf_system_seconds bf_system_sleep bf_system_allocate bf_system_release malloc calloc realloc free)
if(WIN32)
  target_sources(test_support PRIVATE support/windows.c)
  list(APPEND wrapped __imp_WriteFile)
  get_filename_component(cmocka_dir "${cmocka_LIBRARY}" DIRECTORY)
  file(COPY "${cmocka_dir}/../bin/cmocka.dll" ${BATCHFIT_C_RUNTIME} DESTINATION "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
else()
  target_sources(test_support PRIVATE support/linux.c)
endif()
foreach(name IN LISTS wrapped)
  target_link_options(test_support PUBLIC "LINKER:--wrap=${name}")
endforeach()

function(add_c_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

foreach(name arguments coupling diagnosis drill exactness fill journal kernels lockstep machine
        model options own_memory ownership pace packing plan policy_endings policy_hooks policy_loading
        policy_reloading pool profile profile_kills profile_sharing properties ranks recovery remedies
        remedy_settings search shipped_policies soak spans verdicts)
  add_c_test(${name} test_support)
endforeach()

if(TARGET batchfit_cli)
  add_c_test(replay test_support batchfit_cli)
endif()
add_subdirectory(cli)
add_subdirectory(cpp)
if(WIN32)
  add_c_test(windows test_support)
  target_link_options(test_windows PRIVATE "LINKER:--wrap=__imp_QueryInformationJobObject,--wrap=__imp_Sleep")
  return()
endif()
add_c_test(host test_support)

# A locale with a decimal comma. Where it cannot be made, the one test that needs it skips.
if(NOT EXISTS "${CMAKE_CURRENT_BINARY_DIR}/comma/LC_NUMERIC")
  execute_process(COMMAND localedef -i de_DE -f ISO-8859-1 "${CMAKE_CURRENT_BINARY_DIR}/comma"
                  OUTPUT_QUIET ERROR_QUIET)
endif()
set_tests_properties(options PROPERTIES ENVIRONMENT "LOCPATH=${CMAKE_CURRENT_BINARY_DIR}")

if(TARGET stand_in)
  add_c_test(cuda gpu_scene batchfit_cuda_objects stand_in batchfit cmocka::cmocka)
  add_c_test(governor batchfit_cuda_objects stand_in batchfit cmocka::cmocka)
else()
  add_test(NAME cuda_needs_the_toolkit_and_cudnn COMMAND sh -c "exit 77")
  set_tests_properties(cuda_needs_the_toolkit_and_cudnn PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(TARGET stand_in AND TARGET batchfit_cuda)
  add_c_test(real_libraries batchfit_cuda cmocka::cmocka)
  target_sources(test_real_libraries PRIVATE ../runtime/cuda/convolution.c ../runtime/cuda/errors.c)
  target_include_directories(test_real_libraries PRIVATE .. ../runtime)
endif()

if(TARGET blas_linear)
  add_c_test(network batchfit cpu_network blas_linear cmocka::cmocka m)
  target_include_directories(test_network PRIVATE ../runtime)
  add_test(NAME trainer
           COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/trainer.sh" $<TARGET_FILE:train_fashion_mnist>)
endif()

# MPI's libraries leak, which the sanitiser would report.
if(TARGET mpi_regression AND NOT BATCHFIT_SANITIZE)
  add_test(NAME mpi COMMAND "${MPIEXEC_EXECUTABLE}" -n 2 $<TARGET_FILE:mpi_regression>)
  set_tests_properties(mpi PROPERTIES TIMEOUT 120 FAIL_REGULAR_EXPRESSION "rank 1: y = [^\n]* in 1 slices"
    ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1")
elseif(NOT BATCHFIT_SANITIZE)
  add_test(NAME mpi_needs_libopenmpi_dev COMMAND sh -c "exit 77")
  set_tests_properties(mpi_needs_libopenmpi_dev PROPERTIES SKIP_RETURN_CODE 77)
endif()

# An outside program cannot load a sanitised library without being built for it.
if(NOT BATCHFIT_SANITIZE)
  add_test(NAME installed COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/installed.sh" "${PROJECT_BINARY_DIR}")
endif()

add_subdirectory(fuzz)
