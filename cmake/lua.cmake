# Finds Lua 5.4, or stops with the one command that installs it on this system.
find_package(Lua 5.4 EXACT QUIET)

# A conda environment is searched second, so that a program does not come to depend on it by chance.
if(NOT LUA_FOUND AND DEFINED ENV{CONDA_PREFIX})
  unset(LUA_INCLUDE_DIR CACHE)
  unset(LUA_LIBRARY CACHE)
  set(Lua_ROOT "$ENV{CONDA_PREFIX}" "$ENV{CONDA_PREFIX}/Library")
  find_package(Lua 5.4 EXACT QUIET)
endif()
if(LUA_FOUND)
  return()
endif()

function(name_lua_install result)
  set(commands
    "sudo apt-get install liblua5.4-dev" "sudo dnf install lua-devel" "sudo zypper install lua54-devel"
    "sudo apk add lua5.4-dev" "conda install -c conda-forge lua=5.4")
  if(WIN32)
    set(commands "conda install -c conda-forge lua=5.4")
  endif()
  list(GET commands 0 ${result})
  foreach(command IN LISTS commands)
    string(REGEX REPLACE "^(sudo )?([^ ]+).*" "\\2" manager "${command}")
    find_program(BATCHFIT_${manager} ${manager})
    if(BATCHFIT_${manager})
      set(${result} "${command}")
      break()
    endif()
  endforeach()
  set(${result} "${${result}}" PARENT_SCOPE)
endfunction()

name_lua_install(command)
message(FATAL_ERROR "batchfit needs Lua 5.4 with its headers. Install it with\n  ${command}\n"
                    "or set LUA_DIR to where it is. A release wheel has Lua inside.")
