-- A program's own remedies, against a need for memory that follows their levels.
local batchfit = require "batchfit"
local support = require "support"
local same, contains, raises = support.same, support.contains, support.raises
local tests = {}

-- A sample takes 20 bytes, less one for each block that is recomputed, and half of that when it is
-- offloaded. The state takes its bytes until `spill` has moved it out, a quarter at each level.
local function open_program(options)
  local model = support.model(8)
  model.free, model.state_bytes, model.update_bytes, model.spilled, model.applied = 1000, 0, 0, 0, {}
  local function room() return model.free - model.state_bytes * (4 - model.spilled) / 4 end
  local function spill(level)
    table.insert(model.applied, level)
    if model.on_apply and level > 0 then return model.on_apply() end
    model.spilled = level
  end
  options = options or {}
  options.offers = {
    { name = "recompute", cost = 0.3, levels = 16, unit = "blocks" },
    { name = "offload", cost = 0.5, flags = { "helps_slices", "helps_evaluation" } },
    { name = "spill", cost = 1, levels = 4, flags = { "helps_slices", "helps_update" }, apply = spill },
    { name = "in_place", cost = 0.1, flags = { "helps_update" } },
  }
  local tuner, log = support.tuner(options)
  local job, add_gradients, update = model.job, model.job.run_slice, model.job.update
  function job.run_slice(slice)
    add_gradients(slice)
    if slice.remedies.offload and model.on_offload then return model.on_offload() end
    local bytes = slice.count * (20 - (slice.remedies.recompute or 0)) / (slice.remedies.offload and 2 or 1)
    return bytes <= room() and "ok" or "out_of_memory"
  end
  function job.update()
    if model.update_bytes / (1 + tuner:remedy_level("in_place")) > room() then return "out_of_memory" end
    update()
  end
  job.undoes_update = true
  return tuner, model, log
end

local function run(tuner, model, steps)
  local result
  for _ = 1, steps do
    local before = model.weight
    result = tuner:step(model.job)
    same({ result.status, model.weight - before }, { "ok", 36 })
  end
  return result
end

function tests.slices_come_first()
  local tuner <close>, model = open_program()
  model.free = 20
  local result = run(tuner, model, 1)
  same({ result.slice, result.remedies, model.applied }, { 1, {}, {} })
end

function tests.a_remedy_comes_is_trimmed_and_goes()
  local tuner <close>, model, log = open_program()
  model.free = 10
  same(run(tuner, model, 1).remedies, { "recompute", recompute = 12 })
  contains(log, "step 1: ran as 8 x 1 with recompute on 12 of 16 blocks")
  for _ = 1, 20 do run(tuner, model, 1) end
  same(tuner:remedy_level("recompute"), 10)
  model.free = 1000
  local result = run(tuner, model, 40)
  same({ result.slices, result.remedies }, { 1, {} })
end

function tests.remedies_combine_until_none_is_left()
  local tuner <close>, model = open_program()
  model.free = 2
  same(run(tuner, model, 1).remedies, { "recompute", "offload", recompute = 16, offload = 1 })
  model.free = 1
  contains(tuner:step(model.job).message, "remedies tried: recompute, offload, spill;")
  same(model.weight, 36)
end

function tests.the_update_and_evaluation_get_only_what_helps_them()
  local tuner <close>, model = open_program()
  model.update_bytes = 2000
  local result = run(tuner, model, 1)
  same({ result.slices, result.remedies }, { 1, { "in_place", in_place = 1 } })
  model.free = 10
  same(tuner:map({ samples = 8, run_slice = model.job.run_slice }).remedies, { "offload", offload = 1 })
end

function tests.an_early_remedy_is_tried_before_slices_shrink()
  local tuner <close> = support.tuner { offers = { { name = "lean", flags = { "helps_slices", "before_slicing" } } } }
  local result = tuner:step { samples = 8, roll_back = function() end, run_slice = function(slice)
    return slice.remedies.lean and "ok" or "out_of_memory"
  end }
  same({ result.slices, result.attempts }, { 1, 2 })
end

function tests.apply_runs_when_the_level_changes_and_only_then()
  local tuner <close>, model = open_program { remedies = { "spill" }, grow = false }
  model.state_bytes = 1800
  same(run(tuner, model, 5).remedies, { "spill", spill = 2 })
  same(model.applied, { 1, 2 })
  tuner:set_option("remedies", "none")
  model.free = 5000
  run(tuner, model, 2)
  same(model.applied, { 1, 2, 0 })
end

function tests.an_error_in_apply_is_raised_after_the_rollback()
  local tuner <close>, model = open_program { remedies = "spill" }
  model.state_bytes = 1000
  function model.on_apply() error("no such file") end
  raises("no such file", tuner.step, tuner, model.job)
  same({ model.weight, model.gradient }, { 0, 0 })
  function model.on_apply() return "full" end
  raises("apply may not return 'full'", tuner.step, tuner, model.job)
  model.on_apply = nil
  same(run(tuner, model, 1).remedies, { "spill", spill = 1 })
end

function tests.a_remedy_that_fails_makes_way_for_the_next()
  local journal <close> = support.temporary_file()
  local tuner <close>, model, log = open_program { journal = journal.path }
  model.free, model.state_bytes = 6, 4
  function model.on_offload() return tuner:fail_remedy("offload", "the disk is full") end
  same(run(tuner, model, 1).remedies, { "recompute", "spill", recompute = 16, spill = 2 })
  contains(log, "warning: step 1: going on without offload, which failed: the disk is full")
  contains(support.read(journal.path), '"failed_remedies":{"offload":1},"message":"the disk is full"')
  function model.on_apply() return tuner:fail_remedy("spill") end
  model.free = 1
  contains(tuner:step(model.job).message, "(offload, spill failed)")
end

function tests.a_blame_without_a_fault_is_forgotten()
  local tuner <close>, model, log = open_program { remedies = "offload" }
  model.free = 10
  function model.on_offload() tuner:fail_remedy("offload", "a false alarm") end
  function model.job.update() return "failed" end
  contains(tuner:step(model.job).message, "the update returned")
  assert(not table.concat(log):find("false alarm"))
end

function tests.only_a_remedy_in_force_can_fail()
  local tuner <close>, model = open_program()
  raises("'offload' is not in force", tuner.fail_remedy, tuner, "offload")
  model.free = 10
  run(tuner, model, 1)
  raises("'recompute' is not in force", tuner.fail_remedy, tuner, "recompute")
  function model.job.run_slice() return tuner:fail_remedy("offload") end
  raises("'offload' is not in force", tuner.step, tuner, model.job)
  raises("did you mean 'spill'", tuner.fail_remedy, tuner, "spil")
  raises("did you mean 'in_place'", tuner.remedy_level, tuner, "inplace")
end

function tests.a_wrong_offer_is_refused()
  local nine = {}
  for i = 1, 9 do nine[i] = { name = "r" .. i } end
  for _, case in ipairs {
    { "offers must be a table", "recompute" },
    { "offers must be a list", { name = "a" } },
    { "offers must be a list", { [2] = { name = "a" } } },
    { "at most 8", nine },
    { "each offer must be a table", { "recompute" } },
    { "needs a name", { {} } },
    { "not 'Big'", { { name = "Big" } } },
    { "zero byte", { { name = "a\0" } } },
    { "name of its own", { { name = "a" }, { name = "a" } } },
    { "did you mean 'levels'", { { name = "a", level = 2 } } },
    { "from 1 to 255 levels, not 256", { { name = "a", levels = 256 } } },
    { "not 1.5", { { name = "a", levels = 1.5 } } },
    { "not 4294967297", { { name = "a", levels = (1 << 32) + 1 } } },
    { "cost must be a number", { { name = "a", cost = "1" } } },
    { "cost of the remedy 'a'", { { name = "a", cost = 0 / 0 } } },
    { "unit must be a string", { { name = "a", unit = 1 } } },
    { "apply must be a function", { { name = "a", apply = true } } },
    { "flags must be a list", { { name = "a", flags = { helps_slices = true } } } },
    { "did you mean 'helps_update'", { { name = "a", flags = { "help_update" } } } },
    { "must help slices", { { name = "a", flags = { "before_slicing" } } } },
  } do
    raises(case[1], batchfit.tuner, { offers = case[2] })
  end
  raises("did you mean 'offers'", batchfit.tuner, { offer = {} })
  raises("did you mean 'spill'", batchfit.tuner, { offers = { { name = "spill" } }, remedies = "spil" })
end

support.run(tests)
