# Defines the imported target `name`::`name`, if the library is found. Windows has no pkg-config.
function(batchfit_find_library name)
  set(conda "$ENV{CONDA_PREFIX}" "$ENV{CONDA_PREFIX}/Library")
  find_path(${name}_INCLUDE_DIR ${name}.h PATHS ${conda} PATH_SUFFIXES include)
  find_library(${name}_LIBRARY ${name} PATHS ${conda} PATH_SUFFIXES lib)
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY AND NOT CMAKE_DISABLE_FIND_PACKAGE_${name})
    add_library(${name}::${name} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(${name}::${name} PROPERTIES
      IMPORTED_LOCATION "${${name}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
  endif()
endfunction()
