add_library(batchfit_python MODULE extension/knowledge.c extension/machine.c)
target_compile_definitions(batchfit_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(batchfit_python PRIVATE batchfit_internal)
target_link_options(batchfit_python PRIVATE ${hide_archives})

# A toolchain file names the other system's Python, which cannot be run to ask it.
if(NOT BATCHFIT_PYTHON_HEADERS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  set(BATCHFIT_PYTHON_HEADERS ${Python_INCLUDE_DIRS})
endif()
target_include_directories(batchfit_python SYSTEM PRIVATE ${BATCHFIT_PYTHON_HEADERS})

set_target_properties(batchfit_python PROPERTIES
  OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so C_VISIBILITY_PRESET hidden INSTALL_RPATH_USE_LINK_PATH ON)
if(WIN32)
  # python3.dll serves every version.
  list(GET BATCHFIT_PYTHON_HEADERS 0 headers)
  target_link_libraries(batchfit_python PRIVATE "${headers}/../libs/python3.lib")
  set_target_properties(batchfit_python PROPERTIES SUFFIX .pyd)
endif()
install(TARGETS batchfit_python LIBRARY DESTINATION batchfit COMPONENT python EXCLUDE_FROM_ALL)
if(SKBUILD AND BATCHFIT_LICENCES)
  install(DIRECTORY "${BATCHFIT_LICENCES}/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
endif()
