# A project of its own, which tests/python/test_libtorch.py builds against an installed batchfit.
cmake_minimum_required(VERSION 3.18)
project(libtorch_tests CXX)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
find_package(Torch REQUIRED)
find_package(batchfit REQUIRED)
# The compiler would keep quiet about the headers of an imported target.
get_target_property(headers batchfit::batchfit INTERFACE_INCLUDE_DIRECTORIES)
set_target_properties(batchfit::batchfit PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
include_directories(${headers})

add_subdirectory(../../examples/libtorch example)
add_executable(test_torch test_torch.cpp)
target_link_libraries(test_torch PRIVATE ${TORCH_LIBRARIES} batchfit::batchfit cmocka)

# Reading LibTorch's headers is most of the work, so it is done once.
target_precompile_headers(plain PRIVATE <torch/torch.h>)
target_precompile_headers(sliced REUSE_FROM plain)
target_precompile_headers(test_torch REUSE_FROM plain)
