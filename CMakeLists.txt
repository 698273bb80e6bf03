cmake_minimum_required(VERSION 3.18)
project(batchfit VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Training steps that survive running out of memory")

option(BATCHFIT_WERROR "Treat warnings as errors" OFF)
option(BATCHFIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Callbacks often ignore a parameter. Fused multiply-adds would make bits depend on the processor.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes
                    -Wno-unused-parameter -ffp-contract=off)
add_compile_definitions(_POSIX_C_SOURCE=200809L)
if(BATCHFIT_WERROR)
  add_compile_options(-Werror)
endif()
if(BATCHFIT_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(GNUInstallDirs)
add_subdirectory(runtime)

if(PROJECT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  enable_testing()
  find_package(PkgConfig QUIET)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
