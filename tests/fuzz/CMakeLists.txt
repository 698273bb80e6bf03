# scripts/fuzz sets this, with the compiler and its flags. Otherwise the targets are only compiled,
# so that they keep up with the code.
option(BATCHFIT_FUZZ "Link the fuzzers with libFuzzer" OFF)
if(NOT TARGET batchfit_cli)
  return()
endif()

add_library(fuzz_support OBJECT input_file.c)
target_link_libraries(fuzz_support PUBLIC batchfit_cli)
add_custom_target(fuzzers)

# fuzz_<name>.c, which starts from the files in seeds/<name>, and may have <name>.dict.
function(add_fuzzer name quick_runs)
  if(BATCHFIT_FUZZ)
    add_executable(fuzz_${name} fuzz_${name}.c)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT fuzz_${name}.c)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
  file(APPEND "${CMAKE_CURRENT_BINARY_DIR}/fuzzers.txt" "${name} ${quick_runs}\n")
endfunction()
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/fuzzers.txt" "")

add_fuzzer(host 1000)
add_fuzzer(journal 800)
add_fuzzer(options 20000)
add_fuzzer(pattern 2000)
add_fuzzer(policy 1000)
add_fuzzer(profile 50000)
