# Flags for GCC, Clang and MSVC.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)

if(MSVC)
  # It fuses no multiply-adds unless it is told to.
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:/W3;/utf-8>"
                      "$<$<COMPILE_LANG_AND_ID:C,MSVC>:/experimental:c11atomics;/wd4116>")
  add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
else()
  # Callbacks often ignore a parameter. Fused multiply-adds would make bits depend on the processor.
  # MSVC has no arrays of variable length.
  set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wvla -Wno-unused-parameter)
  if(MINGW)
    # Its isfinite macro sets this off.
    list(APPEND warnings -Wno-float-conversion)
  endif()
  if(BATCHFIT_WERROR)
    list(APPEND warnings -Werror)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${warnings};-ffp-contract=off>")
endif()

if(WIN32)
  # MinGW would otherwise put a printf of its own in the place of the system's.
  add_compile_definitions(_WIN32_WINNT=0x0A00 __USE_MINGW_ANSI_STDIO=0)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
else()
  add_compile_definitions(_POSIX_C_SOURCE=200809L)
  set(maths m)
  # Keeps the names in static libraries inside a module, where they could be mixed up with those of
  # a libbatchfit or a Lua in the same process. A DLL does that by itself.
  set(hide_archives "LINKER:--exclude-libs,ALL")
endif()

if(BATCHFIT_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
