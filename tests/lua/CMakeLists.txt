find_program(LUA_INTERPRETER NAMES lua5.4 lua54)
if(NOT LUA_INTERPRETER)
  add_test(NAME lua_needs_the_interpreter COMMAND sh -c "exit 77")
  set_tests_properties(lua_needs_the_interpreter PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

find_package(Threads REQUIRED)
foreach(module elsewhere starve)
  add_library(${module} MODULE ${module}.c)
  target_include_directories(${module} SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
  set_target_properties(${module} PROPERTIES PREFIX "")
endforeach()
target_link_libraries(elsewhere PRIVATE Threads::Threads)

set(cpath "$<TARGET_FILE_DIR:batchfit_lua>/?.so\;$<TARGET_FILE_DIR:starve>/?.so")
set(path "${PROJECT_SOURCE_DIR}/bindings/lua/?.lua\;${CMAKE_CURRENT_SOURCE_DIR}/?.lua")
# The stock interpreter is not sanitised, so the sanitiser's library has to be loaded ahead of it.
if(BATCHFIT_SANITIZE)
  execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=libasan.so
                  OUTPUT_VARIABLE sanitiser OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

foreach(name arguments errors manual own_memory ownership remedies simulation step tuner)
  add_test(NAME lua_${name} COMMAND "${LUA_INTERPRETER}" -W "tests/lua/test_${name}.lua"
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(lua_${name} PROPERTIES TIMEOUT 60
    ENVIRONMENT "LUA_CPATH_5_4=${cpath};LUA_PATH_5_4=${path};LD_PRELOAD=${sanitiser}")
endforeach()
