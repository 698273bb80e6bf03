find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(batchfit_python MODULE extension/knowledge.c extension/machine.c)
target_compile_definitions(batchfit_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(batchfit_python PRIVATE batchfit_internal Python::Module)
# Otherwise its bf_ functions could be mixed up with those of a libbatchfit in the same process.
target_link_options(batchfit_python PRIVATE "LINKER:--exclude-libs,ALL")
set_target_properties(batchfit_python PROPERTIES
  OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so C_VISIBILITY_PRESET hidden INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS batchfit_python LIBRARY DESTINATION batchfit COMPONENT python EXCLUDE_FROM_ALL)
