if(PKG_CONFIG_FOUND)
  pkg_check_modules(CMOCKA QUIET IMPORTED_TARGET cmocka)
endif()
if(NOT CMOCKA_FOUND)
  message(STATUS "Leaving out the tests: they need pkg-config and libcmocka-dev")
  return()
endif()
find_package(Threads REQUIRED)

add_library(test_support OBJECT support/kernel_cases.c support/mlp.c support/rig.c support/wrapped.c)
target_link_libraries(test_support PUBLIC batchfit_internal PkgConfig::CMOCKA Threads::Threads m)
target_compile_definitions(test_support PUBLIC SOURCE_DIR="${PROJECT_SOURCE_DIR}")
foreach(wrapped bf_system_seconds bf_system_sleep malloc calloc aligned_alloc realloc free)
  target_link_options(test_support PUBLIC "LINKER:--wrap=${wrapped}")
endforeach()

function(add_c_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

foreach(name arguments exactness kernels machine options own_memory plan policy_hooks
        policy_loading pool properties recovery search shipped_policies)
  add_c_test(${name} test_support)
endforeach()

if(TARGET cpu_network)
  add_c_test(network cpu_network PkgConfig::CMOCKA)
  target_include_directories(test_network PRIVATE ../runtime)
  add_test(NAME trainer
           COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/trainer.sh" $<TARGET_FILE:train_fashion_mnist>)
endif()

# An outside program cannot load a sanitised library without being built for it.
if(NOT BATCHFIT_SANITIZE)
  add_test(NAME installed COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/installed.sh" "${PROJECT_BINARY_DIR}")
endif()
