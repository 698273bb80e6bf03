set(BATCHFIT_LUA_CPATH "lib/lua/5.4" CACHE STRING "Where the Lua module is installed")
set(BATCHFIT_LUA_PATH "share/lua/5.4" CACHE STRING "Where the module's Lua files are installed")

add_library(batchfit_lua MODULE
  extension/actions.c extension/call.c extension/module.c extension/remedies.c
  extension/services.c extension/settings.c extension/step.c extension/values.c)
# The archive is linked as a file, since the target would bring liblua along. The module and the
# policy's sandbox both use the Lua of the program that loads them.
add_dependencies(batchfit_lua batchfit_internal)
target_link_libraries(batchfit_lua PRIVATE $<TARGET_FILE:batchfit_internal> m)
target_include_directories(batchfit_lua PRIVATE ../../runtime ../../runtime/include)
target_include_directories(batchfit_lua SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
target_link_options(batchfit_lua PRIVATE ${hide_archives})
set_target_properties(batchfit_lua PROPERTIES OUTPUT_NAME batchfit PREFIX "" C_VISIBILITY_PRESET hidden)

install(TARGETS batchfit_lua LIBRARY DESTINATION "${BATCHFIT_LUA_CPATH}")
install(DIRECTORY batchfit DESTINATION "${BATCHFIT_LUA_PATH}")

if(PROJECT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR AND NOT BATCHFIT_ROCK)
  add_subdirectory(../../tests/lua tests)
endif()
