from harness import OFFERING, ROOT, CommandTest, Run

RECORDED = ROOT / "tests/fuzz/seeds/journal/verdicts.jsonl"


def counted(run, inexact=0, unchecked=0, detail="<BatchNorm>", name="train"):
    counts = {"inexact_steps": inexact, "unchecked_steps": unchecked}
    return run.write("exactness", name=name, index=run.indices[name], detail=detail, **counts)


class Exactness(CommandTest):
    def test_a_report_counts_inexact_steps_and_names_their_cause(self):
        run = counted(Run().quiet(10, 8), inexact=7)
        counted(run.quiet(10, 8), inexact=2, unchecked=3)
        counted(run.quiet(5, 8), unchecked=5, detail="no room to check")
        counted(run.quiet(4, 8, name="eval"), unchecked=4, detail="nobody said", name="eval")
        found = self.report(run.stop().lines)
        self.assert_has(found, healthy=False, inexact_steps=9, unchecked_steps=12)
        train, evaluation = found["exactness"]
        self.assert_has(train, inexact_steps=9, unchecked_steps=8, index=20, detail="<BatchNorm>")
        self.assert_has(evaluation, name="eval", detail="nobody said", advice=None)
        text = self.batchfit("report", "run.jsonl")
        for part in ("Needs a look: 9 inexact steps", "<BatchNorm>", "exact=require"):
            self.assertIn(part, text)
        self.assertIn("&lt;BatchNorm", self.batchfit("report", "run.jsonl", "--html", "-"))

    def test_unchecked_steps_are_shown_but_are_no_trouble(self):
        run = counted(Run().quiet(10, 8), unchecked=10).stop()
        self.assert_has(self.report(run.lines), healthy=True, unchecked_steps=10)
        self.assertIn("10 steps in unchecked slices", self.batchfit("report", "run.jsonl"))

    def test_a_recorded_run_replays_and_is_simulated_with_its_verdict(self):
        self.assertRegex(self.batchfit("replay", RECORDED), r"(\d\d) of \1 decisions")
        recorded = self.as_json("report", RECORDED)["inexact_steps"]
        (found,) = self.as_json("simulate", "--journal", RECORDED)["traces"]
        self.assertGreater(recorded, 0)
        self.assertGreater(found["built_in"]["inexact_steps"], 0)

    def test_where_samples_meet_the_oracle_pays_for_a_whole_batch(self):
        run = Run(**OFFERING).step({}, slice=128).quiet(9, 128)
        run.lines[1]["verdict"] = "inexact"
        (found,) = self.as_json("simulate", "--journal", self.file(run.lines))["traces"]
        self.assert_has(found["oracle"], inexact_steps=0, steps_with_remedies=10)
        self.assert_has(found["built_in"], inexact_steps=0, steps_with_remedies=10)

    def test_the_built_in_policy_is_inexact_hardly_longer_than_it_must_be(self):
        halving = self.file("return { on_oom = function(s) return s.slice // 2 end }", "p.lua")
        (found,) = self.as_json("simulate", halving, "--trace=samples_meet", "--readings")["traces"]
        needed = found["oracle"]["inexact_steps"]
        self.assertGreaterEqual(needed, 100)
        self.assert_has(found["built_in"], committed=20000, inexact_steps=needed)
        self.assertGreater(found["policy"]["inexact_steps"], needed)
