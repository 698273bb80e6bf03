add_executable(goodput goodput.c)
add_executable(overhead overhead.c)
foreach(benchmark goodput overhead)
  target_link_libraries(${benchmark} PRIVATE batchfit ${maths})
  target_include_directories(${benchmark} PRIVATE "${PROJECT_SOURCE_DIR}")
endforeach()
target_link_libraries(goodput PRIVATE batchfit_traces)

# Goodput counts simulated cost, not time, so it can be a test.
if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME goodput COMMAND goodput 3)
endif()

if(TARGET batchfit_cuda)
  add_executable(gpu_speed gpu_speed.c)
  target_link_libraries(gpu_speed PRIVATE batchfit_cuda m)
endif()
