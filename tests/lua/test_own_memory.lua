-- Fails each of Lua's allocations in turn. Lua collects and tries again, so failures come in twos.
local starve = require "starve"
local support = require "support"
local same = support.same
local tests = {}

local function ignore() end

local function make_tuner()
  local offers = { { name = ("a"):rep(9), apply = ignore }, { name = ("b"):rep(9), unit = "parts" } }
  return (support.tuner { policy = "shared_card", log = "debug", on_log = ignore, wait = ignore, offers = offers,
                          measure = function() return { free_bytes = 100, total_bytes = 100 } end })
end

local function each_allocation(check)
  local nth = 1
  while check(nth) do nth = nth + 1 end
  assert(nth > 10)
end

function tests.a_step_commits_whole_or_leaves_nothing()
  for _, failures in ipairs { 2, math.maxinteger } do
    each_allocation(function(nth)
      local tuner <close> = make_tuner()
      local model = support.model(8, 2)
      local reached, passed, result = starve(nth, failures, tuner.step, tuner, model.job)
      same(model.weight, passed and result.status == "ok" and 36 or 0)
      same(tuner:step(support.model(8).job).status, "ok")
      return reached
    end)
  end
end

function tests.a_step_with_remedies_commits_whole_or_leaves_nothing()
  for _, failures in ipairs { 2, math.maxinteger } do
    each_allocation(function(nth)
      local tuner <close> = make_tuner()
      local model = support.model(2)
      local run_slice = model.job.run_slice
      function model.job.run_slice(slice)
        return run_slice(slice) or #slice.remedies < 2 and "out_of_memory" or "ok"
      end
      collectgarbage()
      local reached, passed, result = starve(nth, failures, tuner.step, tuner, model.job)
      local has_committed = passed and result.status == "ok"
      same(model.weight, has_committed and 3 or 0)
      if has_committed then same(#result.remedies, 2) end
      return reached
    end)
  end
end

function tests.a_lack_of_luas_own_memory_is_a_fault()
  local tuner <close> = support.tuner()
  local result = tuner:map { samples = 8, run_slice = function(slice)
    if slice.count <= 2 then return end
    local _, _, failure = starve(1, math.maxinteger, string.rep, "x", 100)
    error(failure, 0)
  end }
  same({ result.status, result.slice }, { "ok", 2 })
end

function tests.creation_fails_cleanly()
  each_allocation(function(nth)
    local reached, passed, made = starve(nth, 2, make_tuner)
    if passed then made:close() else same(made, "not enough memory") end
    return reached
  end)
end

support.run(tests)
