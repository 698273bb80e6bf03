local batchfit = require "batchfit"
local support = require "support"
local same, raises = support.same, support.raises
local tests = {}

function tests.bad_settings_are_refused_by_name()
  local broken <close> = support.temporary_file "return {\n  min_slice = ,\n}"
  for message, settings in pairs {
    ["did you mean 'max_slice'"] = { max_slise = 4 },
    ["did you mean 'measure'"] = { mesure = print },
    ["min_slice must be a whole number"] = { min_slice = 1.5 },
    ["drill must be a number"] = { drill = 0 / 0 },
    ["journal must be a path, not 'false'"] = { journal = false },
    ["grow must be true or false, not a table"] = { grow = {} },
    ["wait must be a function, not a number"] = { wait = 3 },
    ["policy must not hold a zero byte"] = { policy = "patient\0" },
    ["set twice"] = { grow = true, GROW = false },
    ["the name of an option must be a string"] = { "patient" },
    ["table expected"] = "patient",
    [":2: unexpected symbol"] = { policy = broken.path },
  } do
    raises(message, batchfit.tuner, settings)
  end
end

function tests.options_take_any_form_of_their_type()
  for value, slice in pairs { [4] = 4, ["2"] = 2, [2 ^ 40] = 8, [math.huge] = 8, none = 8 } do
    local tuner <close> = batchfit.tuner { max_slice = value }
    same(tuner:step(support.model(8).job).slice, slice)
  end
end

function tests.bad_jobs_are_refused_before_anything_runs()
  local tuner <close> = batchfit.tuner()
  for message, job in pairs {
    ["samples must be from 1"] = { run_slice = error },
    ["samples must be a whole number"] = { samples = 2.5, run_slice = error },
    ["samples must be a number, not a string"] = { samples = "8", run_slice = error },
    ["size must be 0 or more"] = { samples = 8, size = -1, run_slice = error },
    ["name is longer"] = { samples = 8, name = ("x"):rep(128), run_slice = error },
    ["needs a run_slice"] = { samples = 8 },
    ["update must be a function"] = { samples = 8, run_slice = error, update = true },
    ["did you mean 'roll_back'"] = { samples = 8, run_slice = error, rollback = error },
    ["undoes_update needs a roll_back"] = { samples = 8, run_slice = error, undoes_update = true },
    ["table expected"] = 8,
  } do
    raises(message, tuner.step, tuner, job)
  end
  raises("batchfit.tuner expected", tuner.step, support.model(8).job)
  same(tuner:stats().attempts, 0)
end

function tests.a_misspelt_status_is_an_error()
  local tuner <close> = batchfit.tuner()
  raises("did you mean 'out_of_memory'", tuner.step, tuner,
         { samples = 8, run_slice = function() return "out of memory" end })
end

function tests.bad_readings_are_errors()
  for message, reading in pairs {
    ["must return a table"] = 100,
    ["did you mean 'free_bytes'"] = { free_byte = 1 },
    ["free_bytes must be from 0"] = { free_bytes = -1 },
    ["total_bytes must be from 0"] = { total_bytes = math.huge },
    ["peak_bytes must be from 0"] = { peak_bytes = 0 / 0 },
  } do
    local tuner <close> = support.tuner { measure = function() return reading end }
    raises(message, tuner.step, tuner, support.model(8, 4).job)
  end
end

support.run(tests)
