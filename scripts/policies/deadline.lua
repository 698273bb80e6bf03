-- For a job with a time limit: stop while there is still time for a checkpoint. Set the option
-- deadline_time or deadline_seconds, and checkpoint_seconds if saving takes over two minutes.
local longest = 0 -- from the start of one step to the start of the next, without waits
local latest -- the step that began last

local function stop_unless_time_for(step, wait_seconds)
  local needed = wait_seconds + longest + step.checkpoint_seconds
  if step.seconds_left and step.seconds_left <= needed then
    return "stop", ("%.0f s are left until the deadline, and a step and a checkpoint may take %.0f s")
      :format(math.max(step.seconds_left, 0), needed)
  end
end

return {
  plan = function(step)
    if not (latest or step.seconds_left) then
      print("there is no deadline to stop for; set deadline_time or deadline_seconds")
    end
    -- A step may be planned twice, and its first plan is when it began.
    if not (latest and latest.name == step.name and latest.index == step.index) then
      if latest then
        local waited = math.max(step.totals.waited_seconds - latest.totals.waited_seconds, 0)
        longest = math.max(longest, step.elapsed_seconds - latest.elapsed_seconds - waited)
      end
      latest = step
    end
    return stop_unless_time_for(step, 0)
  end,

  -- An evaluation may be the one that follows the stop, so only its waits are cut short.
  on_oom = function(step)
    if step.suggested == "wait" then
      return stop_unless_time_for(step, step.wait_seconds)
    elseif not step.evaluates then
      return stop_unless_time_for(step, 0)
    end
  end,
}
