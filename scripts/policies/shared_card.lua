-- For a card that others use too: leave a margin of its memory free, so that their next allocation
-- does not fail. It needs memory readings, and starts once a step has shown what a sample costs.
local MARGIN = 0.15

local unit_bytes = {} -- by job name, the memory for one sample of size 1

return {
  max_wait_seconds = 15 * 60,

  on_commit = function(step)
    if step.peak_bytes then
      unit_bytes[step.name] = step.peak_bytes / (step.slice * math.max(step.size, 1))
    end
  end,

  plan = function(step)
    if not (unit_bytes[step.name] and step.free_bytes and step.total_bytes) then
      return nil
    end
    -- Where slices change the result, the margin is no reason to cut a batch that runs whole.
    if step.exact == false and step.suggested >= step.samples then
      return nil
    end
    -- Where others have left less than twice the margin, take half of it.
    local room = math.max(step.free_bytes - MARGIN * step.total_bytes, step.free_bytes / 2)
    return math.min(step.suggested, room / (unit_bytes[step.name] * math.max(step.size, 1)))
  end,
}
