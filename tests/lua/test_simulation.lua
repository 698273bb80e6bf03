local simulation = require "batchfit.simulation"
local support = require "support"
local same, contains, raises = support.same, support.contains, support.raises
local tests = {}

local function card(policy, memory)
  memory = memory or {}
  memory.total_bytes, memory.sample_bytes = 1000, 10
  return simulation.new { policy = policy, memory = memory }
end

function tests.a_slice_fits_in_what_is_free()
  local run <close> = card(nil, { other_bytes = 500, held_bytes = 180 })
  same(run:step { samples = 256 }.tried, { 256, 128, 64, 32 })
  same(run:map { samples = 64, size = 2 }.tried, { 64, 32, 16 })
  contains(run.log, "step 1: out of memory at slice 256")
end

function tests.slices_grow_when_readings_show_room()
  for readings, grows in pairs { [true] = true, [false] = false } do
    local run <close> = card(nil, { other_bytes = 840, readings = readings })
    for _ = 1, 50 do run:step { samples = 64 } end
    run.memory.other_bytes = 0
    same(run:step { samples = 64 }.slice > 16, grows)
  end
end

function tests.hours_of_waiting_take_no_time()
  local run <close> = card("overnight", { other_bytes = 1000 })
  local statuses = {}
  for step = 1, 4 do statuses[step] = run:step { samples = 8 }.status end
  same(statuses, { "skipped", "skipped", "skipped", "gave_up" })
  same(run.seconds, 4 * 1800.0)
end

function tests.memory_can_come_back_during_a_wait()
  local run <close> = card("patient")
  run:step { samples = 64 }
  run.memory.other_bytes = 600
  function run.on_wait(seconds) if seconds > 20 then run.memory.other_bytes = 0 end end
  local result = run:step { samples = 64 }
  assert(result.slice == 64 and result.waited_seconds > 20 and result.waited_seconds < 60)
end

function tests.hooks_see_the_readings_and_the_pretended_time()
  local policy <close> = support.temporary_file [[return { on_commit = function(step)
    print(step.free_bytes .. "/" .. step.total_bytes .. "/" .. step.peak_bytes)
    assert(step.waited_seconds > 100 and step.seconds >= step.waited_seconds)
  end }]]
  local run <close> = card(policy.path, { other_bytes = 1000 })
  function run.on_wait(seconds) if seconds > 100 then run.memory.other_bytes = 300 end end
  run:step { samples = 1 }
  contains(run.log, "policy: 700/1000/10")
end

function tests.a_deadline_stops_a_pretended_wait()
  local run <close> = card("deadline", { other_bytes = 1000 })
  run.tuner:set_option("deadline_seconds", 200)
  same(run:step { samples = 4 }.status, "stopped")
  assert(run.seconds > 50 and run.seconds <= 80)
end

function tests.a_changed_policy_is_reloaded_and_an_ignored_answer_is_no_failure()
  local policy <close> = support.temporary_file "return {}"
  local run <close> = card(policy.path)
  local function rewrite(text)
    local file <close> = assert(io.open(policy.path, "w"))
    file:write(text)
  end
  rewrite "return { max_slice = 8, reload_seconds = 0, on_commit = function() return 1 end }"
  run.tuner:reload_policy()
  same(run:step { samples = 16 }.slice, 8)
  contains(run.log, "on_commit returned a value that is ignored")
  rewrite "return { max_slice = 4 }"
  same(run:step { samples = 16 }.slice, 4)
  rewrite "return 4"
  contains(select(2, pcall(run.tuner.reload_policy, run.tuner)), "must return a table")
end

function tests.too_large_slices_and_faults_in_the_update_can_be_made()
  local run <close> = card(nil, { largest_slice = 16 })
  same(run:step { samples = 64 }.slice, 16)
  contains(run.log, "too large at slice 64")
  run.memory.update_bytes = 1001
  contains(run:step { samples = 64 }.message, "out of memory in the update")
end

local function card_with_remedies(policy)
  return simulation.new {
    policy = policy,
    max_wait_seconds = 0,
    memory = { total_bytes = 1000, sample_bytes = 10 },
    offers = {
      { name = "recompute", cost = 0.3, levels = 4, saves = 0.8 },
      { name = "spill", cost = 0.5, flags = { "helps_slices", "helps_update", "helps_evaluation" } },
    },
  }
end

function tests.remedies_save_their_share_of_the_work_that_they_help()
  local run <close> = card_with_remedies()
  same(run:step { samples = 1, size = 160 }.tried_remedies,
       { {}, { "recompute", recompute = 1 }, { "recompute", recompute = 2 } })
  same(run:step { samples = 1, size = 900 }.remedies, { "recompute", "spill", recompute = 4, spill = 1 })
  same(run:step { samples = 1, size = 1100 }.status, "gave_up")
  same(run:map { samples = 1, size = 200 }.remedies, { "spill", spill = 1 })
  same(run:map { samples = 1, size = 201 }.status, "gave_up")
  run.memory.update_bytes = 2000
  same(run:step { samples = 1 }.remedies, { "spill", spill = 1 })
end

function tests.a_job_says_whether_its_samples_meet_and_the_result_whether_it_is_exact()
  for _, case in ipairs {
    { size = 1, slices = 1, exact = true },
    { size = 40, slices = 2 },
    { size = 40, slices = 2, exact = true, samples_meet = false },
    { size = 40, slices = 1, exact = true, samples_meet = true },
    { size = 400, slices = 4, exact = false, samples_meet = true },
  } do
    local run <close> = card_with_remedies()
    local result = run:step { samples = 4, size = case.size, samples_meet = case.samples_meet }
    same({ result.slices, exact = result.exact }, { case.slices, exact = case.exact })
    same(table.concat(run.log):find("is not exact") ~= nil, case.exact == false)
  end
  local run <close> = card()
  raises("samples_meet must be a boolean", run.step, run, { samples = 4, samples_meet = "yes" })
end

function tests.a_policy_sees_a_remedy_fail_and_chooses_another()
  local policy <close> = support.temporary_file [[return { on_oom = function(step)
    if step.failed_remedies.spill then return { remedies = { "recompute" } } end
    return { slice = step.slice, remedies = { "spill" } }
  end }]]
  local run <close> = card_with_remedies(policy.path)
  run.memory.failing_remedy = "spill"
  local result = run:step { samples = 200 }
  same(result.tried, { 200, 200, 200 })
  same(result.tried_remedies, { {}, { "spill", spill = 1 }, { "recompute", recompute = 4 } })
end

function tests.a_wrong_saving_is_refused()
  for _, saves in ipairs { -0.1, 2, 0 / 0, "half" } do
    raises("'spill' saves must be from 0 to 1", simulation.new, { offers = { { name = "spill", saves = saves } } })
  end
  raises("each offer must be a table", simulation.new, { offers = { "spill" } })
end

function tests.a_broken_hook_fails_the_test()
  for message, body in pairs { ["global 'io'"] = "io.write()", ["too much work"] = "while true do end" } do
    local policy <close> = support.temporary_file(("return { plan = function() %s end }"):format(body))
    local run <close> = simulation.new { policy = policy.path, log = "quiet" }
    raises(message, run.step, run, { samples = 8 })
  end
end

function tests.a_misspelt_field_of_memory_is_refused()
  raises("no field 'total'", simulation.new, { memory = { total = 1 } })
  local run <close> = simulation.new()
  raises("no field 'free_bytes'", function() run.memory.free_bytes = 0 end)
end

support.run(tests)
