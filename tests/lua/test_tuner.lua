local batchfit = require "batchfit"
local support = require "support"
local same, contains, raises = support.same, support.contains, support.raises
local tests = {}

local function count_openings(path)
  local process = support.read("/proc/self/stat"):match("%d+")
  local listing <close> = assert(io.popen(("LD_PRELOAD= ls -l /proc/%d/fd"):format(process)))
  return select(2, listing:read("a"):gsub(path:gsub("%p", "%%%0"), ""))
end

function tests.the_version_is_the_projects()
  contains(support.read("CMakeLists.txt"), "project(batchfit VERSION " .. batchfit.version .. " ")
end

function tests.a_closed_tuner_refuses_all_but_closing()
  local tuner = batchfit.tuner()
  do local _ <close> = tuner end
  for _, method in ipairs { "step", "map", "stats", "set_option", "forget" } do
    raises("the tuner is closed", tuner[method], tuner)
  end
  tuner:close()
end

function tests.the_collector_closes_a_tuner_that_its_own_functions_refer_to()
  local journal <close> = support.temporary_file()
  do
    local holder = {}
    holder.tuner = batchfit.tuner { journal = journal.path, on_log = function() return holder end }
    holder.tuner:step(support.model(8, 4).job)
    same(count_openings(journal.path), 1)
  end
  collectgarbage()
  same(count_openings(journal.path), 0)
  contains(support.read(journal.path), '"host":"lua"')
end

function tests.options_can_change_between_steps()
  local tuner <close> = support.tuner()
  tuner:set_option("max_slice", 2)
  raises("max_slice must be", tuner.set_option, tuner, "max_slice", 0)
  raises("the policy is fixed", tuner.set_option, tuner, "policy", "patient")
  same(tuner:step(support.model(8).job).slice, 2)
end

function tests.sizes_are_kept_by_name_until_forgotten()
  local tuner <close> = support.tuner { grow = false }
  tuner:step(support.model(8, 2).job)
  local job = support.model(8).job
  same(tuner:step(job).slice, 2)
  job.name = "other"
  same(tuner:step(job).slice, 8)
  job.name = nil
  tuner:forget()
  same(tuner:step(job).slice, 8)
  same({ tuner:stats("train").steps, tuner:stats("other").steps, tuner:stats().steps }, { 3, 1, 4 })
end

function tests.the_sandbox_and_the_program_share_nothing()
  local policy <close> = support.temporary_file [[
    assert(io == nil and require == nil and ("").dump == nil)
    left_by_policy = true
    return {}]]
  batchfit.tuner { policy = policy.path }:close()
  assert(rawget(_G, "left_by_policy") == nil and ("").dump)
end

support.run(tests)
