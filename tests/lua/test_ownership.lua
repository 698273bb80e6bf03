-- Calls from a second thread and from a forked child.
local elsewhere = require "elsewhere"
local support = require "support"
local same, contains, raises = support.same, support.contains, support.raises
local tests = {}

local JOB = support.model(8).job
local CALLS = { step = { JOB }, map = { JOB }, set_option = { "grow", false }, forget = {}, stats = {},
                remedy_level = { "any" }, fail_remedy = { "any" } }

-- Closing the state runs the finalizers, as the end of a script does.
local function end_child(check)
  local passed, failure = pcall(check)
  if not passed then print(failure) end
  os.exit(passed, true)
end

function tests.a_second_thread_is_refused_during_a_step_and_welcome_after_it()
  local tuner <close> = support.tuner()
  local result = tuner:step { samples = 1, run_slice = function()
    for method, arguments in pairs(CALLS) do
      contains(select(2, elsewhere.on_thread(tuner[method], tuner, table.unpack(arguments))), "another thread")
    end
    contains(select(2, elsewhere.on_thread(tuner.close, tuner)), "another thread")
  end }
  same(result.status, "ok")
  same(select(2, elsewhere.on_thread(tuner.step, tuner, JOB)).status, "ok")
  same(tuner:stats().steps, 2)
end

function tests.a_forked_child_is_refused_and_may_close_the_tuner()
  local journal <close> = support.temporary_file()
  local tuner <close> = support.tuner { journal = journal.path }
  tuner:step(JOB)
  local written = support.read(journal.path)
  if elsewhere.fork() then
    os.exit(pcall(function()
      for method, arguments in pairs(CALLS) do
        raises("forked", tuner[method], tuner, table.unpack(arguments))
        raises("forked", coroutine.wrap(tuner[method]), tuner, table.unpack(arguments))
      end
      tuner:close()
      raises("closed", tuner.stats, tuner)
      same(support.tuner():step(JOB).status, "ok")
    end) == true)
  end
  same(support.read(journal.path), written)
  same(tuner:step(JOB).status, "ok")
end

function tests.a_child_that_returns_from_a_slice_does_not_go_on_with_the_step()
  local tuner <close> = support.tuner()
  local is_child, has_updated
  local passed, result = pcall(tuner.step, tuner, {
    samples = 1,
    run_slice = function() is_child = elsewhere.fork() end,
    update = function() has_updated = true end,
  })
  if is_child then
    end_child(function()
      contains(result, "forked")
      assert(not has_updated)
    end)
  end
  same({ passed, has_updated }, { true, true })
end

support.run(tests)
