find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT TARGET batchfit_command OR NOT Python3_FOUND)
  add_test(NAME command_needs_jansson_and_python COMMAND sh -c "exit 77")
  set_tests_properties(command_needs_jansson_and_python PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

set(command ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:batchfit_command>)
list(JOIN command "|" command)
set(names check input pictures replay report usage)
# These only calculate, and each start under Wine is slow.
if(NOT CMAKE_CROSSCOMPILING)
  list(APPEND names annotations exactness report_remedies simulate simulate_remedies)
endif()
foreach(name IN LISTS names)
  add_test(NAME command_${name} COMMAND Python3::Interpreter -B -m unittest test_${name}
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(command_${name} PROPERTIES
    ENVIRONMENT "COMMAND_UNDER_TEST=${command}")
endforeach()
