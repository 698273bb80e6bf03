add_library(batchfit_traces STATIC EXCLUDE_FROM_ALL simulate/hindsight.c simulate/traces.c)
target_include_directories(batchfit_traces PUBLIC . PRIVATE ../../runtime)
target_link_libraries(batchfit_traces PRIVATE m)

if(PKG_CONFIG_FOUND)
  pkg_check_modules(JANSSON QUIET IMPORTED_TARGET jansson>=2.11)
endif()
if(NOT JANSSON_FOUND)
  message(STATUS "Leaving out the batchfit command: it needs pkg-config and libjansson-dev")
  return()
endif()

# All but main, so that the fuzzers can link it.
add_library(batchfit_cli STATIC EXCLUDE_FROM_ALL
  arguments.c document.c list_options.c output.c phrase.c
  check/check.c check/situations.c
  journal/fields.c journal/reader.c
  replay/replay.c replay/replayer.c replay/restore.c
  report/advice.c report/axis.c report/charts.c report/inputs.c report/json.c report/page.c
  report/picture.c report/plot.c report/prose.c report/remedies.c report/report.c report/runs.c
  report/summary.c report/tally.c report/timeline.c
  simulate/failure.c simulate/offer_flag.c simulate/oracle.c simulate/recording.c
  simulate/savings.c simulate/score.c simulate/simulate.c simulate/simulator.c simulate/track.c)
target_link_libraries(batchfit_cli PUBLIC batchfit_traces batchfit_internal PkgConfig::JANSSON m)

add_executable(batchfit_command main.c)
target_link_libraries(batchfit_command PRIVATE batchfit_cli)
set_target_properties(batchfit_command PROPERTIES
  OUTPUT_NAME batchfit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
if(SKBUILD)
  set_target_properties(batchfit_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(batchfit_python batchfit_command)
  # Inside the package, where auditwheel can point it to the libraries that the wheel carries.
  install(TARGETS batchfit_command DESTINATION batchfit/bin COMPONENT python)
else()
  install(TARGETS batchfit_command)
endif()
