-- For a job with a time limit: stop while there is still time for a checkpoint. Set the option
-- deadline_time or deadline_seconds, and checkpoint_seconds if saving takes over two minutes.
local longest = 0 -- from one chance to stop until the next, without waits
local latest -- the step that gave the last chance

local function busy_since_latest(step)
  if not latest then return 0 end
  local waited = math.max(step.totals.waited_seconds - latest.totals.waited_seconds, 0)
  return step.elapsed_seconds - latest.elapsed_seconds - waited - step.waited_seconds
end

local function stop_unless_time_for(step, seconds)
  local needed = seconds + step.checkpoint_seconds
  if step.seconds_left and step.seconds_left <= needed then
    return "stop", ("%.0f s are left until the deadline, and a step and a checkpoint may take %.0f s")
      :format(math.max(step.seconds_left, 0), needed)
  end
end

return {
  plan = function(step)
    -- A trainer's whole evaluation thus counts as a part of the step before it.
    if not step.can_stop then return end
    if not (latest or step.seconds_left) then
      print("there is no deadline to stop for; set deadline_time or deadline_seconds")
    end
    -- A step may be planned twice, and its first plan is when it began.
    if not (latest and latest.name == step.name and latest.index == step.index) then
      longest = math.max(longest, busy_since_latest(step))
      latest = step
    end
    return stop_unless_time_for(step, longest)
  end,

  -- An evaluation may be the one that follows the stop, so only its waits are cut short.
  on_oom = function(step)
    if step.suggested == "wait" then
      local done = step.can_stop and 0 or math.min(busy_since_latest(step), longest)
      return stop_unless_time_for(step, step.wait_seconds + longest - done)
    elseif not step.evaluates then
      return stop_unless_time_for(step, longest)
    end
  end,
}
