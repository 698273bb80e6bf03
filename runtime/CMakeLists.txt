find_package(Lua 5.4 EXACT)
if(NOT LUA_FOUND)
  message(FATAL_ERROR "batchfit needs Lua 5.4. On Debian or Ubuntu: apt-get install liblua5.4-dev")
endif()

# The shipped policies are compiled in, so that they are found wherever the library is.
file(GLOB policies CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/scripts/policies/*.lua")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${policies})
set(shipped "")
foreach(policy IN LISTS policies)
  get_filename_component(name "${policy}" NAME_WE)
  file(READ "${policy}" text HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" text "${text}")
  string(APPEND shipped "{\"${name}\", \"${text}\"},\n")
endforeach()
file(CONFIGURE OUTPUT shipped_policies.inc CONTENT "${shipped}" @ONLY)

# Tests link these objects directly, to reach the internal headers.
add_library(batchfit_objects OBJECT
  ../kernels/cpu.c
  core/error.c core/jobs.c core/ladder.c core/machine.c core/marks.c core/options.c core/plan.c
  core/search.c core/text.c
  memory/backend.c memory/caches.c memory/pool.c memory/registry.c
  policy/arena.c policy/hooks.c policy/library.c policy/load.c policy/sandbox.c policy/script.c
  system/system.c
  tuner/actions.c tuner/log.c tuner/messages.c tuner/settings.c tuner/step.c tuner/tuner.c)
set_target_properties(batchfit_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_compile_definitions(batchfit_objects PRIVATE BF_VERSION="${PROJECT_VERSION}")
target_include_directories(batchfit_objects
  PUBLIC include . "${PROJECT_SOURCE_DIR}" PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(batchfit_objects SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
target_link_libraries(batchfit_objects PUBLIC ${LUA_LIBRARIES} m)
# Below -O3, GCC leaves the kernels' loops scalar.
set_source_files_properties(../kernels/cpu.c PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)

add_library(batchfit SHARED)
add_library(batchfit::batchfit ALIAS batchfit)
target_link_libraries(batchfit PRIVATE $<BUILD_INTERFACE:batchfit_objects>)
target_include_directories(batchfit PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(batchfit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

include(CMakePackageConfigHelpers)
write_basic_package_version_file(batchfitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
# Relative to the .pc file, so that `cmake --install --prefix` and moving the tree both work.
file(RELATIVE_PATH include_from_pc
     "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(batchfit.pc.in batchfit.pc @ONLY)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/batchfit")
install(TARGETS batchfit EXPORT batchfit)
install(EXPORT batchfit NAMESPACE batchfit:: FILE batchfitConfig.cmake DESTINATION "${package_dir}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/batchfitConfigVersion.cmake" DESTINATION "${package_dir}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/batchfit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES ${policies} DESTINATION "${CMAKE_INSTALL_DATADIR}/batchfit/policies")
