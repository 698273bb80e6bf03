# Linux on x86_64, with glibc 2.17.
set(target x86_64)
include("${CMAKE_CURRENT_LIST_DIR}/linux.cmake")
