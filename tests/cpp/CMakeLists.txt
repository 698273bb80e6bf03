enable_language(CXX)
add_executable(test_cpp test_cpp.cpp)
set_target_properties(test_cpp PROPERTIES CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF)
# Optimising would take several times as long as compiling and running together.
target_compile_options(test_cpp PRIVATE -O0)
target_link_libraries(test_cpp PRIVATE batchfit cmocka::cmocka)
add_test(NAME cpp COMMAND test_cpp)
