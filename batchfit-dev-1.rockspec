-- Build it in a clone: luarocks --lua-version 5.4 make
rockspec_format = "3.0"
package = "batchfit"
version = "dev-1"
-- The format demands a source, which `luarocks make` does not fetch.
source = { url = "." }

description = {
  summary = "Training steps that survive running out of memory, at the same batch size",
  license = "MIT",
}

dependencies = { "lua ~> 5.4" }

build = {
  type = "cmake",
  variables = {
    BATCHFIT_ROCK = "ON",
    BATCHFIT_LUA_CPATH = "$(LIBDIR)",
    BATCHFIT_LUA_PATH = "$(LUADIR)",
    LUA_INCLUDE_DIR = "$(LUA_INCDIR)",
  },
  copy_directories = {},
}
