-- For models with BatchNorm, whose statistics depend on the slice: when a size that used to fit
-- fails, wait up to a minute for the memory to come back, and only then shrink. Where the batch is
-- kept whole, remedies come before the wait.
local PATIENCE_SECONDS = 60

local dropped_in = {} -- by job name, the index of the step in which what used to fit has failed

return {
  min_slice = 2,

  on_oom = function(step)
    if step.had_fit then
      dropped_in[step.name] = step.index
    end
    local keeps_size = step.suggested == step.slice
    local may_wait = step.wait_seconds > 0 and step.waited_seconds < PATIENCE_SECONDS
    if dropped_in[step.name] == step.index and not keeps_size and may_wait then
      return "wait"
    end
  end,
}
