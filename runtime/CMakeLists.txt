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

set(sources
  ../kernels/cpu.c
  claim/claim.c
  core/advice.c
  core/causes.c core/curve.c core/drill.c core/error.c core/exactness.c core/fill.c core/jobs.c
  core/knowledge.c core/ladder.c core/lockstep.c core/machine.c core/model.c core/observations.c core/options.c
  core/pace.c core/packing.c core/padded.c core/plan.c core/remedies.c core/remedy_search.c
  core/search.c core/speed.c core/status.c core/steady.c core/text.c core/votes.c
  diagnosis/diagnosis.c diagnosis/findings.c diagnosis/trend.c
  host/host.c host/own_remedies.c host/readings.c host/records.c host/reload.c host/settings.c
  memory/backend.c memory/caches.c memory/pool.c memory/registry.c memory/spans.c
  policy/answer.c policy/arena.c policy/hooks.c policy/library.c policy/load.c policy/pattern.c
  policy/question.c policy/sandbox.c policy/script.c policy/values.c
  record/buffer.c record/entries.c record/journal.c record/lines.c record/log.c record/messages.c
  record/profile.c record/proven.c record/store.c
  system/files.c system/$<IF:$<BOOL:${WIN32}>,windows,linux>.c
  tuner/actions.c tuner/agreement.c tuner/step.c tuner/tuner.c)
if(NOT MSVC)
  # Below -O3, GCC leaves the kernels' loops scalar.
  set_source_files_properties(../kernels/cpu.c PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
  # GCC's inline memset takes a quarter of a quiet step.
  set_source_files_properties(core/machine.c PROPERTIES COMPILE_OPTIONS -fno-builtin-memset)
endif()

add_library(batchfit SHARED ${sources})
add_library(batchfit::batchfit ALIAS batchfit)
# The same code, for those who need the internal headers.
add_library(batchfit_internal STATIC EXCLUDE_FROM_ALL ${sources})
target_include_directories(batchfit_internal SYSTEM INTERFACE ${LUA_INCLUDE_DIR})
target_include_directories(batchfit_internal INTERFACE include . "${PROJECT_SOURCE_DIR}")
foreach(library batchfit batchfit_internal)
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
  target_compile_definitions(${library} PRIVATE BF_VERSION="${PROJECT_VERSION}")
  target_include_directories(${library} PRIVATE include . "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}")
  target_include_directories(${library} SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
  target_link_libraries(${library} PRIVATE ${LUA_LIBRARIES} ${maths})
  if(NOT WIN32)
    # Before glibc 2.34 it is a library of its own.
    target_link_libraries(${library} PRIVATE pthread)
  endif()
endforeach()

include(CheckIPOSupported)
if(NOT MINGW)
  check_ipo_supported(RESULT has_link_time_optimisation LANGUAGES C)
  set_target_properties(batchfit PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ${has_link_time_optimisation})
endif()
target_include_directories(batchfit PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(batchfit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 DEFINE_SYMBOL BF_BUILDING_DLL
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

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
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" PATTERN "cud*.h" EXCLUDE)
install(FILES ${policies} DESTINATION "${CMAKE_INSTALL_DATADIR}/batchfit/policies")
install(DIRECTORY ../scripts/policies/annotations DESTINATION "${CMAKE_INSTALL_DATADIR}/batchfit/policies")
