add_library(batchfit_traces STATIC EXCLUDE_FROM_ALL simulate/hindsight.c simulate/traces.c)
target_include_directories(batchfit_traces PUBLIC . PRIVATE ../../runtime)
target_link_libraries(batchfit_traces PRIVATE ${maths})

batchfit_find_library(jansson)
if(NOT TARGET jansson::jansson)
  message(STATUS "Leaving out the batchfit command: it needs libjansson-dev")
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
target_link_libraries(batchfit_cli PUBLIC batchfit_traces batchfit_internal jansson::jansson ${maths})

add_executable(batchfit_command main.c)
target_link_libraries(batchfit_command PRIVATE batchfit_cli)
set_target_properties(batchfit_command PROPERTIES
  OUTPUT_NAME batchfit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
# On Windows it is the program that expands run.*.jsonl, not the shell.
if(MSVC)
  target_sources(batchfit_command PRIVATE batchfit.manifest)
  target_link_options(batchfit_command PRIVATE setargv.obj)
elseif(WIN32)
  enable_language(RC)
  target_sources(batchfit_command PRIVATE batchfit.rc)
  execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=CRT_glob.o
                  OUTPUT_VARIABLE wildcards OUTPUT_STRIP_TRAILING_WHITESPACE)
  target_link_options(batchfit_command PRIVATE "${wildcards}")
endif()
if(SKBUILD)
  set_target_properties(batchfit_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(batchfit_python batchfit_command)
  install(TARGETS batchfit_command DESTINATION batchfit/bin COMPONENT python)
else()
  install(TARGETS batchfit_command)
endif()
