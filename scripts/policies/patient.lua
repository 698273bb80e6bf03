-- For models with BatchNorm, whose statistics depend on the slice: when a size that used to fit
-- fails, wait up to a minute for the memory to come back, and only then shrink.
local PATIENCE_SECONDS = 60

local waiting_in = {} -- by job name, the index of the step that is waiting

return {
  min_slice = 2,

  on_oom = function(step)
    local is_retry = step.suggested == step.slice
    if step.had_fit and not is_retry then
      waiting_in[step.name] = step.index
    end
    if waiting_in[step.name] == step.index and step.waited_seconds < PATIENCE_SECONDS then
      return "wait"
    end
  end,
}
