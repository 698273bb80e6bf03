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
  failing_remedy = false,
}

local DEFAULT_SAVES = 0.5

-- A misspelt field would leave a test passing on the defaults.
local function refuse_field(_, field)
  error(("memory has no field '%s'"):format(field), 2)
end

local function copy(fields)
  local copied = {}
  for field, value in pairs(fields) do copied[field] = value end
  return copied
end

local function make_memory(given)
  local memory = copy(MEMORY_DEFAULTS)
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

-- The tuner gets the offers without `saves`, and is left to refuse whatever else is wrong.
local function without_savings(offers)
  if type(offers) ~= "table" then return offers end
  local copies = {}
  for key, offer in pairs(offers) do
    copies[key] = type(offer) == "table" and copy(offer) or offer
    if type(offer) == "table" then copies[key].saves = nil end
  end
  return copies
end

local function read_savings(offers)
  local savings = {}
  for place, offer in ipairs(offers) do
    local saves = offer.saves or DEFAULT_SAVES
    if type(saves) ~= "number" or not (saves >= 0 and saves <= 1) then -- luacheck: ignore 581
      error(("the share that '%s' saves must be from 0 to 1, not %s"):format(offer.name, saves), 3)
    end
    savings[place] = { name = offer.name, share = saves, levels = offer.levels or 1, flags = {} }
    for _, flag in ipairs(offer.flags or { "helps_slices" }) do savings[place].flags[flag] = true end
  end
  return savings
end

-- Each remedy that has `flag` saves its share of what the others leave.
local function take(self, bytes, flag)
  for _, saving in ipairs(self._savings) do
    local level = saving.flags[flag] and self.tuner:remedy_level(saving.name) or 0
    if level > 0 and saving.name == self.memory.failing_remedy then
      return self.tuner:fail_remedy(saving.name)
    end
    if level > 0 then bytes = bytes * (1 - saving.share * level / saving.levels) end
  end
  local room = free_bytes(self.memory)
  self._peak_bytes = math.max(self._peak_bytes or 0, math.min(bytes, room))
  return bytes <= room and "ok" or "out_of_memory"
end

local function wait(self, seconds)
  self.seconds = self.seconds + seconds
  if self.on_wait then self.on_wait(self.seconds) end
end

local function keep_message(self, level, message)
  table.insert(self.log, message)
  if level == "warning" and message:find("^policy: [%w_]+ failed in step ") then self._failure = message end
end

local function make_job(self, method, batch, tried, tried_remedies)
  local job = { undoes_update = true }
  for field, value in pairs(batch) do job[field] = value end
  function job.run_slice(slice)
    if not tried[slice.attempt] then self._peak_bytes = 0 end
    tried[slice.attempt] = math.max(tried[slice.attempt] or 0, slice.count)
    tried_remedies[slice.attempt] = slice.remedies
    if slice.count > self.memory.largest_slice then return "too_large" end
    local bytes = 1.0 * slice.count * math.max(batch.size or 0, 1) * self.memory.sample_bytes
    return take(self, bytes, method == "map" and "helps_evaluation" or "helps_slices")
  end
  function job.update() return take(self, self.memory.update_bytes, "helps_update") end
  function job.roll_back() end
  return job
end

-- In a real run the built-in policy takes over from a broken hook. A test must not pass on that.
local function run(self, method, batch)
  local tried, tried_remedies = {}, {}
  local result = self.tuner[method](self.tuner, make_job(self, method, batch, tried, tried_remedies))
  if self._failure then error(self._failure, 2) end
  result.tried, result.tried_remedies = tried, tried_remedies
  return result
end

local Simulation = {}
Simulation.__index = Simulation

function Simulation:step(batch) return run(self, "step", batch) end

function Simulation:map(batch) return run(self, "map", batch) end

function Simulation:__close() self.tuner:close() end

local function new(settings)
  local options = copy(settings or {})
  local self = { memory = make_memory(options.memory or {}), log = {}, seconds = 0 }
  local offers = options.offers
  options.memory, options.offers = nil, without_savings(offers)
  function options.measure() return measure(self) end
  function options.wait(seconds) wait(self, seconds) end
  function options.on_log(level, message) keep_message(self, level, message) end
  self.tuner = batchfit.tuner(options)
  self._savings = read_savings(offers or {})
  return setmetatable(self, Simulation)
end

return { new = new }
