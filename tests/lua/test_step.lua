local support = require "support"
local same, contains = support.same, support.contains
local tests = {}

function tests.every_sample_counts_once_whatever_the_room()
  for room = 1, 37 do
    local tuner <close> = support.tuner()
    local model = support.model(37, room)
    for step = 1, 8 do
      same(tuner:step(model.job).status, "ok")
      same(model.weight, step * 37 * 38 // 2)
    end
  end
end

function tests.slices_count_from_one_and_carry_their_share()
  local tuner <close> = support.tuner { max_slice = 4 }
  local slices = {}
  local result = tuner:step { samples = 10, run_slice = function(slice) table.insert(slices, slice) end }
  same(slices, {
    { first = 1, last = 4, count = 4, weight = 0.4, index = 1, slices = 3, attempt = 1, remedies = {} },
    { first = 5, last = 7, count = 3, weight = 0.3, index = 2, slices = 3, attempt = 1, remedies = {} },
    { first = 8, last = 10, count = 3, weight = 0.3, index = 3, slices = 3, attempt = 1, remedies = {} },
  })
  same(result, { status = "ok", slices = 3, slice = 4, samples_done = 10, attempts = 1, waited_seconds = 0.0,
                 remedies = {} })
end

function tests.slices_of_short_samples_hold_more_of_them()
  local tuner <close> = support.tuner()
  local sizes, counts = { 8, 8, 4, 4, 4, 4, 1, 1 }, {}
  local job = { samples = 8, sizes = sizes, roll_back = function() counts = {} end }
  function job.run_slice(slice)
    if slice.count * sizes[slice.first] > 16 then return "out_of_memory" end
    table.insert(counts, slice.count)
  end
  same(tuner:step(job).slices, 3)
  same(counts, { 2, 4, 2 })
  for wrong, message in pairs { [-1] = "0 or more", [1.5] = "sizes[8]", ["1"] = "sizes[8]" } do
    sizes[8] = wrong
    contains(select(2, pcall(tuner.step, tuner, job)), message)
  end
  sizes[8] = nil
  contains(select(2, pcall(tuner.step, tuner, job)), "one size for each sample")
end

function tests.map_keeps_finished_slices_and_has_no_update()
  local tuner <close> = support.tuner { max_slice = 4 }
  local done = {}
  local result = tuner:map {
    samples = 8,
    run_slice = function(slice)
      if slice.first > 4 and slice.count > 2 then return "too_large" end
      table.insert(done, { slice.index, slice.first, slice.last })
    end,
    update = error,
  }
  same(done, { { 1, 1, 4 }, { 2, 5, 6 }, { 3, 7, 8 } })
  same({ result.status, result.slices, result.attempts }, { "ok", 3, 2 })
  same(tuner:stats("eval").steps, 1)
end

function tests.map_tells_how_far_it_came()
  local tuner <close> = support.tuner { max_slice = 4 }
  local result = tuner:map { samples = 8, run_slice = function(slice) return slice.first == 1 end }
  same({ result.status, result.samples_done }, { "failed", 4 })
end

function tests.giving_up_is_orderly()
  local tuner <close>, log = support.tuner()
  local model, told = support.model(8, 0), nil
  function model.job.give_up(message) told = { message, model.gradient } end
  local result = tuner:step(model.job)
  same(result.status, "gave_up")
  same(told, { result.message, 0 })
  contains(log, "warning: step 1: gave up on a batch of 8")
  model.room = 8
  same(tuner:step(model.job).status, "ok")
  same(model.weight, 36)
end

function tests.skips_are_logged_and_counted()
  local tuner <close>, log = support.tuner { on_exhausted = "skip" }
  same(tuner:step(support.model(1, 0).job).status, "skipped")
  tuner:step(support.model(8, 4).job)
  contains(log, "warning: step 1: skipped a batch of 1")
  same(tuner:stats(), { steps = 1, samples = 8, attempts = 3, faults = 2, faults_recovered = 1,
                        skips = 1, samples_skipped = 1, give_ups = 0, waited_seconds = 0.0 })
end

function tests.other_failures_are_not_retried()
  for _, status in ipairs { "failed", "device_lost", "interrupted" } do
    local tuner <close> = support.tuner()
    local model = support.model(8)
    function model.job.run_slice() return status end
    local result = tuner:step(model.job)
    same({ result.status, result.attempts, model.roll_backs }, { status, 1, 1 })
  end
end

function tests.the_usual_ways_to_fail_are_not_success()
  local tuner <close> = support.tuner()
  same(tuner:step { samples = 1, run_slice = function() return nil, "no file" end }.status, "failed")
  same(tuner:step { samples = 1, run_slice = function() return false end }.status, "failed")
  same(tuner:step { samples = 1, run_slice = function() return 0.25 end }.status, "ok")
end

function tests.a_failed_update_is_torn_unless_it_can_be_undone()
  for undoes, wanted in pairs { [false] = { "torn_update", 1 }, [true] = { "ok", 2 } } do
    local tuner <close> = support.tuner()
    local job, updates = support.model(8).job, 0
    job.undoes_update, job.give_up = undoes, error
    function job.update()
      updates = updates + 1
      return updates == 1 and "out_of_memory" or "ok"
    end
    same({ tuner:step(job).status, updates }, wanted)
  end
end

function tests.a_freed_cache_saves_the_slice_size()
  local model = support.model(8)
  local tuner <close> = support.tuner { reclaim = function()
    model.room = 8
    return true
  end }
  tuner:step(model.job)
  model.room = 4
  local result = tuner:step(model.job)
  same({ result.slice, result.attempts }, { 8, 2 })
end

function tests.what_a_failed_attempt_dropped_is_finalized_before_the_retry()
  local tuner <close> = support.tuner()
  local tensors = 0
  local tensor_type = { __gc = function() tensors = tensors - 1 end }
  collectgarbage("stop")
  local result = tuner:map { samples = 2, run_slice = function(slice)
    if slice.attempt > 1 then return tensors == 0 end
    tensors = tensors + 1
    setmetatable({}, tensor_type)
    return "out_of_memory"
  end }
  collectgarbage("restart")
  same(result.status, "ok")
end

function tests.a_retry_without_roll_back_is_warned_of_once()
  local tuner <close>, log = support.tuner { log = "quiet" }
  local job = support.model(8, 1).job
  job.roll_back = nil
  tuner:step(job)
  same(#log, 1)
  contains(log, "no roll_back")
end

function tests.without_a_wait_function_it_sleeps()
  local tuner <close> = support.tuner { max_wait_seconds = 1.1 }
  local began_at = os.time()
  same(tuner:step(support.model(1, 0).job).waited_seconds, 1.1)
  assert(os.time() > began_at)
end

function tests.a_wait_function_can_end_the_step()
  local tuner <close> = support.tuner { max_wait_seconds = 300, wait = function() return "interrupted" end }
  same(tuner:step(support.model(1, 0).job).status, "interrupted")
end

function tests.the_drill_leaves_no_trace()
  local tuner <close> = support.tuner { drill = 1 }
  local model = support.model(8)
  for _ = 1, 5 do tuner:step(model.job) end
  same(model.weight, 5 * 36)
  assert(model.roll_backs >= 5)
end

support.run(tests)
