-- What the tests share: checks, a runner, and a model whose right answer is known.
local batchfit = require "batchfit"

local support = {}

local function show(value)
  if type(value) ~= "table" then return ("%s (%s)"):format(value, math.type(value) or type(value)) end
  local entries = {}
  for key, entry in pairs(value) do table.insert(entries, ("%s = %s"):format(key, show(entry))) end
  table.sort(entries)
  return "{" .. table.concat(entries, ", ") .. "}"
end

function support.same(found, wanted)
  if show(found) ~= show(wanted) then error(("%s is not %s"):format(show(found), show(wanted)), 2) end
end

function support.contains(text, part)
  if type(text) == "table" then text = table.concat(text, "\n") end
  if not text:find(part, 1, true) then error(("no '%s' in '%s'"):format(part, text), 2) end
end

function support.raises(part, ...)
  local passed, failure = pcall(...)
  if passed then error("no error, where one should say: " .. part, 2) end
  support.contains(failure, part)
end

function support.read(path)
  local file <close> = assert(io.open(path))
  return file:read("a")
end

-- To be closed, which removes it.
function support.temporary_file(text)
  local path = os.tmpname()
  assert(assert(io.open(path, "w")):write(text or "")):close()
  return setmetatable({ path = path }, { __close = function() os.remove(path) end })
end

-- One that does not wait unless told to, and the list of its messages.
function support.tuner(options)
  local log = {}
  options = options or {}
  options.max_wait_seconds = options.max_wait_seconds or 0
  options.on_log = options.on_log or function(level, text) table.insert(log, level .. ": " .. text) end
  return batchfit.tuner(options), log
end

-- Sample i has the gradient i, so each update adds samples * (samples + 1) / 2 to the weight.
-- A slice does its work before it fails, as a real one does a part of it.
function support.model(samples, room)
  local model = { weight = 0, gradient = 0, room = room or samples, roll_backs = 0 }
  model.job = {
    samples = samples,
    run_slice = function(slice)
      for sample = slice.first, slice.last do model.gradient = model.gradient + sample end
      if slice.count > model.room then return "out_of_memory" end
    end,
    update = function() model.weight, model.gradient = model.weight + model.gradient, 0 end,
    roll_back = function() model.gradient, model.roll_backs = 0, model.roll_backs + 1 end,
  }
  return model
end

function support.run(tests)
  local names, failures = {}, 0
  for name in pairs(tests) do table.insert(names, name) end
  table.sort(names)
  for _, name in ipairs(names) do
    local passed, failure = xpcall(tests[name], debug.traceback)
    print(passed and "ok" or "FAILED", name, failure or "")
    if not passed then failures = failures + 1 end
  end
  assert(#names > 0 and failures == 0, "some tests failed")
end

return support
