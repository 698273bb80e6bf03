# Linux on aarch64, with glibc 2.28.
set(target aarch64)
include("${CMAKE_CURRENT_LIST_DIR}/linux.cmake")
