-- Errors, yields and calls from inside callbacks.
local support = require "support"
local same, contains, raises = support.same, support.contains, support.raises
local tests = {}

local MARK = setmetatable({}, { __tostring = error })
local function raise() error(MARK) end

local function raises_mark(tuner, job)
  local passed, failure = pcall(tuner.step, tuner, job)
  assert(not passed and rawequal(failure, MARK))
end

local function still_works(tuner)
  local model = support.model(8, 4)
  same({ tuner:step(model.job).status, model.weight }, { "ok", 36 })
end

function tests.an_error_is_rolled_back_and_raised_unchanged()
  for _, case in ipairs { { MARK }, { "text" }, { "out_of_memory" }, { 7 }, { false }, {} } do
    local tuner <close> = support.tuner { max_slice = 4 }
    local model = support.model(8)
    local run_slice = model.job.run_slice
    function model.job.run_slice(slice)
      run_slice(slice)
      if slice.index == 2 then error(case[1], 0) end
    end
    local passed, failure = pcall(tuner.step, tuner, model.job)
    assert(not passed and rawequal(failure, case[1]))
    same({ model.weight, model.gradient, model.roll_backs }, { 0, 0, 1 })
    still_works(tuner)
  end
end

function tests.an_error_in_the_update_is_logged_as_torn()
  local tuner <close>, log = support.tuner()
  local job = support.model(8).job
  job.update = raise
  raises_mark(tuner, job)
  contains(log, "the weights may be half updated")
  still_works(tuner)
end

function tests.an_error_in_roll_back_wins_and_ends_the_step()
  for _, run_slice in ipairs { error, function() return "out_of_memory" end } do
    local tuner <close>, log = support.tuner()
    raises_mark(tuner, { samples = 8, run_slice = run_slice, roll_back = raise })
    contains(log, "warning: step 1: roll_back raised an error, so state was not restored")
    same(tuner:stats().attempts, 1)
  end
end

function tests.an_error_in_give_up_is_raised()
  local tuner <close> = support.tuner()
  local job = support.model(8, 0).job
  job.give_up = raise
  raises_mark(tuner, job)
  still_works(tuner)
end

function tests.an_error_in_a_service_ends_the_step_without_an_update()
  for service, room in pairs { on_log = 4, measure = 4, reclaim = 4, wait = 0 } do
    local is_broken = true
    local tuner <close> = support.tuner {
      max_wait_seconds = 300,
      [service] = function() if is_broken then raise() end end,
    }
    local model = support.model(8, room)
    raises_mark(tuner, model.job)
    same({ model.weight, model.gradient }, { 0, 0 })
    is_broken = false
    still_works(tuner)
  end
end

function tests.an_error_in_on_log_does_not_reach_the_policy()
  local policy <close> = support.temporary_file "return { plan = function() print('hello') return 2 end }"
  local is_broken = true
  local tuner <close> = support.tuner { policy = policy.path, on_log = function() if is_broken then raise() end end }
  raises_mark(tuner, support.model(8).job)
  is_broken = false
  same(tuner:step(support.model(8).job).slice, 2)
end

function tests.an_error_in_on_log_is_raised_from_any_call()
  assert(rawequal(select(2, pcall(support.tuner, { drill = 1, on_log = raise })), MARK))
  local tuner <close> = support.tuner { on_log = raise }
  assert(rawequal(select(2, pcall(tuner.set_option, tuner, "drill", 1)), MARK))
end

-- The interpreter's handler for Ctrl-C sets a hook like this one.
function tests.ctrl_c_ends_a_wait()
  local tuner <close> = support.tuner { max_wait_seconds = 300, on_log = function(_, message)
    if not message:find("waiting") then return end
    debug.sethook(function()
      debug.sethook()
      raise()
    end, "c")
  end }
  raises_mark(tuner, support.model(1, 0).job)
  same(tuner:stats().attempts, 1)
end

function tests.a_yield_is_an_error_and_is_rolled_back()
  local tuner <close> = support.tuner()
  local model = support.model(8)
  model.job.run_slice = coroutine.yield
  raises("attempt to yield", coroutine.wrap(tuner.step), tuner, model.job)
  same(model.roll_backs, 1)
  coroutine.wrap(still_works)(tuner)
end

function tests.an_error_that_follows_retries_is_raised_after_give_up()
  local tuner <close> = support.tuner()
  local job, told = support.model(8).job, nil
  function job.run_slice(slice) return slice.attempt == 1 and "out_of_memory" or raise() end
  function job.give_up(message) told = message end
  raises_mark(tuner, job)
  contains(told, "gave up at attempt 2")
end

function tests.calls_are_not_re_entrant()
  local tuner <close> = support.tuner()
  local job = support.model(8).job
  local calls = { step = { job }, map = { job }, set_option = { "grow", false }, forget = {}, close = {} }
  local result = tuner:step { samples = 1, run_slice = function()
    for method, arguments in pairs(calls) do
      raises("not re-entrant", tuner[method], tuner, table.unpack(arguments))
      raises("not re-entrant", coroutine.wrap(tuner[method]), tuner, table.unpack(arguments))
    end
    same(tuner:stats().steps, 0)
    local other <close> = support.tuner()
    still_works(other)
  end }
  same(result.status, "ok")
end

function tests.a_job_that_changes_during_its_step_runs_as_it_began()
  local tuner <close> = support.tuner { max_slice = 4 }
  local job, samples = { samples = 8, name = ("long"):rep(20) }, 0
  function job.run_slice(slice)
    samples, job.run_slice, job.name, job.samples = samples + slice.count, nil, nil, 1
    collectgarbage()
  end
  same({ tuner:step(job).status, samples }, { "ok", 8 })
end

function tests.a_tuner_that_is_closed_while_its_job_is_read_is_refused()
  local tuner = support.tuner()
  local job = setmetatable({ samples = 1, run_slice = error }, { __index = function() tuner:close() end })
  raises("closed", tuner.step, tuner, job)
end

support.run(tests)
