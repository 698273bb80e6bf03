# Builds what the wheels carry, from the unpacked source packages in SOURCES.
cmake_minimum_required(VERSION 3.18)
project(libraries LANGUAGES C)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_POLICY_VERSION_MINIMUM 3.5)

file(GLOB lua_sources "${SOURCES}/lua5.4/src/*.c")
list(FILTER lua_sources EXCLUDE REGEX "/luac?\\.c$")
add_library(lua STATIC ${lua_sources})
if(UNIX)
  # Debian's luaconf.h asks for this, to look for modules. Policies load none.
  file(WRITE "${PROJECT_BINARY_DIR}/lua5.4-deb-multiarch.h" "#define DEB_HOST_MULTIARCH \"\"\n")
  target_include_directories(lua PRIVATE "${PROJECT_BINARY_DIR}")
  install(FILES "${PROJECT_BINARY_DIR}/lua5.4-deb-multiarch.h" TYPE INCLUDE)
endif()
install(TARGETS lua)
install(DIRECTORY "${SOURCES}/lua5.4/src/" TYPE INCLUDE FILES_MATCHING REGEX "/(lua[a-z]*|lauxlib)\\.h$")
install(FILES "${SOURCES}/lua5.4/debian/copyright" DESTINATION licences RENAME lua.txt)

set(JANSSON_BUILD_DOCS OFF CACHE BOOL "")
set(JANSSON_EXAMPLES OFF CACHE BOOL "")
set(JANSSON_WITHOUT_TESTS ON CACHE BOOL "")
add_subdirectory("${SOURCES}/jansson" jansson)
install(FILES "${SOURCES}/jansson/LICENSE" DESTINATION licences RENAME jansson.txt)

# For the tests. As a DLL, its allocations stay out of their counts.
if(WIN32)
  set(WITH_EXAMPLES OFF CACHE BOOL "")
  set(BUILD_SHARED_LIBS ON)
  add_subdirectory("${SOURCES}/cmocka" cmocka)
endif()
