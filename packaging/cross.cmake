# What the toolchain files share. Each names its `target`, for which scripts/setup-cross has run.
get_filename_component(cross_root "${CMAKE_CURRENT_LIST_DIR}/../build/cross/${target}" ABSOLUTE)
set(CMAKE_FIND_ROOT_PATH "${cross_root}")
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
list(APPEND CMAKE_PREFIX_PATH /usr)
set(BATCHFIT_LICENCES "${cross_root}/usr/licences")
