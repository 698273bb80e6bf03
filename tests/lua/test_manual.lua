-- Runs the examples of docs/lua.md.
local support = require "support"
local tests = {}

local manual = support.read("docs/lua.md")
local examples = {}
for code in manual:gmatch("```lua\n(.-)```") do table.insert(examples, code) end
local training, remedy, policy, policy_test = table.unpack(examples)
support.same(#examples, 4)

local function output_of(code)
  local lines = {}
  local globals = { print = function(line) table.insert(lines, line .. "\n") end }
  assert(load(code, "=docs/lua.md", "t", setmetatable(globals, { __index = _G })))()
  return table.concat(lines)
end

local function test_policy(text)
  local file <close> = support.temporary_file(text)
  output_of((policy_test:gsub("quarters%.lua", file.path)))
end

function tests.the_examples_print_what_they_say()
  local next_output = manual:gmatch("```text\n(.-)```")
  support.same(output_of(training), next_output())
  support.same(output_of(remedy), next_output())
end

function tests.the_policy_passes_its_test_and_another_does_not()
  test_policy(policy)
  support.raises("assertion failed", test_policy, "return {}")
end

support.run(tests)
