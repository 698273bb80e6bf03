# Linux on x86_64, with glibc 2.28.
set(target x86_64)
include("${CMAKE_CURRENT_LIST_DIR}/linux.cmake")
