add_library(batchfit_traces STATIC EXCLUDE_FROM_ALL simulate/traces.c)
target_include_directories(batchfit_traces PUBLIC . PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(batchfit_traces PRIVATE m)
