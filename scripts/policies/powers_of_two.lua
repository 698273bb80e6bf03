-- Cut batches by powers of two only, so that a kernel autotuner or a compiler meets few shapes.
-- Slices stay balanced: they are powers of two themselves when the batch is one.
local function round_down(step)
  if type(step.suggested) ~= "number" or step.suggested >= step.samples then
    return nil
  end
  local slices = 2
  while (step.samples + slices - 1) // slices > step.suggested do
    slices = slices * 2
  end
  return (step.samples + slices - 1) // slices
end

return {
  plan = round_down,
  on_oom = round_down,
}
