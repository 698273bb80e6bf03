-- A real tuner over made-up memory and time, for testing a policy. It decides nothing itself.
local batchfit = require "batchfit"

local MEMORY_DEFAULTS = {
  total_bytes = 1 << 30,
  other_bytes = 0,
  held_bytes = 0,
  sample_bytes = 1 << 20,
  update_bytes = 0,
  largest_slice = math.huge,
  readings = true,
}

-- A misspelt field would leave a test passing on the defaults.
local function refuse_field(_, field)
  error(("memory has no field '%s'"):format(field), 2)
end

local function make_memory(given)
  local memory = {}
  for field, value in pairs(MEMORY_DEFAULTS) do memory[field] = value end
  setmetatable(memory, { __index = refuse_field, __newindex = refuse_field })
  for field, value in pairs(given) do memory[field] = value end
  return memory
end

local function free_bytes(memory)
  return math.max(memory.total_bytes - memory.other_bytes - memory.held_bytes, 0)
end

local function measure(self)
  local memory = self.memory
  return memory.readings and {
    free_bytes = free_bytes(memory),
    total_bytes = memory.total_bytes,
    held_bytes = memory.held_bytes,
    peak_bytes = self._peak_bytes,
  }
end

local function take(self, bytes)
  local room = free_bytes(self.memory)
  self._peak_bytes = math.max(self._peak_bytes or 0, math.min(bytes, room))
  return bytes <= room and "ok" or "out_of_memory"
end

local function wait(self, seconds)
  self.seconds = self.seconds + seconds
  if self.on_wait then self.on_wait(self.seconds) end
end

-- The only warning that comes from a policy is that one of its hooks has failed.
local function keep_message(self, level, message)
  table.insert(self.log, message)
  if level == "warning" and message:find("^policy: ") then self._failure = message end
end

local function make_job(self, batch, tried)
  local job = { undoes_update = true }
  for field, value in pairs(batch) do job[field] = value end
  function job.run_slice(slice)
    if not tried[slice.attempt] then self._peak_bytes = 0 end
    tried[slice.attempt] = math.max(tried[slice.attempt] or 0, slice.count)
    if slice.count > self.memory.largest_slice then return "too_large" end
    return take(self, 1.0 * slice.count * math.max(batch.size or 0, 1) * self.memory.sample_bytes)
  end
  function job.update() return take(self, self.memory.update_bytes) end
  function job.roll_back() end
  return job
end

-- In a real run the built-in policy takes over from a broken hook. A test must not pass on that.
local function run(self, method, batch)
  local tried = {}
  local result = self.tuner[method](self.tuner, make_job(self, batch, tried))
  if self._failure then error(self._failure, 2) end
  result.tried = tried
  return result
end

local Simulation = {}
Simulation.__index = Simulation

function Simulation:step(batch) return run(self, "step", batch) end

function Simulation:map(batch) return run(self, "map", batch) end

function Simulation:__close() self.tuner:close() end

local function new(settings)
  local options = {}
  for name, value in pairs(settings or {}) do options[name] = value end
  local self = { memory = make_memory(options.memory or {}), log = {}, seconds = 0 }
  options.memory = nil
  function options.measure() return measure(self) end
  function options.wait(seconds) wait(self, seconds) end
  function options.on_log(level, message) keep_message(self, level, message) end
  self.tuner = batchfit.tuner(options)
  return setmetatable(self, Simulation)
end

return { new = new }
