# Linux on aarch64, with glibc 2.17.
set(target aarch64)
include("${CMAKE_CURRENT_LIST_DIR}/linux.cmake")
