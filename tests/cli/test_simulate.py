from math import ceil

from harness import CommandTest, Run

NOTHING_FITS = [{"slice": 256 >> halvings} for halvings in range(9)]


def clean_cost(slice):
    return 256 + 16 * ceil(256 / slice)


class Simulate(CommandTest):
    def on_journal(self, lines, policy="return {}"):
        words = ("simulate", self.file(policy, "p.lua"), "--journal", self.file(lines))
        return self.as_json(*words)["traces"][0]

    def test_built_in_traces_are_seeded(self):
        found = self.as_json("simulate")["traces"]
        self.assertEqual(len(found), 16)
        for trace in found[:6]:
            self.assertEqual(trace["policy"], trace["built_in"])
            self.assertTrue(0.97 < trace["policy"]["goodput"] < trace["oracle"]["goodput"] == 1)
            self.assertEqual(self.as_json("simulate", "--trace", trace["trace"])["traces"], [trace])
        (reseeded,) = self.as_json("simulate", "--trace=leak", "--seed=1")["traces"]
        self.assertNotIn(reseeded, found)

    def test_sized_and_restless_traces_meet_their_targets(self):
        for trace in self.as_json("simulate", "--readings")["traces"][8:]:
            self.assertGreater(trace["built_in"]["goodput"], 0.98, trace["trace"])
        blind = self.as_json("simulate")["traces"]
        for trace in blind[8:11]:
            self.assertGreater(trace["built_in"]["goodput"], 0.95, trace["trace"])
        for trace in blind[11:]:
            lead = trace["built_in"]["goodput"] - trace["best_fixed"]["goodput"]
            self.assertGreater(lead, -0.03, trace["trace"])

    def test_the_best_fixed_slice_is_what_a_policy_gets_that_halves_from_it(self):
        def halving_from(slice):
            halve = "on_oom = function(step) return (step.slice + 1) // 2 end"
            self.file(f"return {{ plan = function() return {slice} end, {halve} }}", "p")
            return self.as_json("simulate", "./p", "--trace", "sawtooth")["traces"][0]

        best = halving_from(1)["best_fixed"]
        found = halving_from(best["slice"])["policy"]
        self.assert_has(found, cost=best["cost"], faults=best["faults"])
        for other in (best["slice"] // 2, best["slice"] * 2):
            self.assertGreaterEqual(halving_from(other)["policy"]["cost"], best["cost"])
        self.assertIn(f"fixed at {best['slice']}", self.batchfit("simulate", "--trace=sawtooth"))

    def test_goodput_is_the_oracles_cost_over_the_cost_paid(self):
        lines = Run().step({}, {"slice": 128}, slice=64).step(slice=86).quiet(98, 86).lines
        found = self.on_journal(lines, "return { max_slice = 32 }")
        self.assert_has(found["oracle"], committed=100, cost=100 * clean_cost(86))
        self.assert_has(found["policy"], faults=0, cost=100 * clean_cost(32))
        self.assertAlmostEqual(found["policy"]["goodput"], clean_cost(86) / clean_cost(32))
        stubborn = self.on_journal(lines, "return { plan = function() return 256 end, "
                                   "on_oom = function() return 64 end }")  # fmt: skip
        self.assert_has(stubborn["policy"], faults=100, cost=100 * (272 + clean_cost(64)))

    def test_room_follows_the_journal_down_and_up_and_scales_with_size(self):
        run = Run().step().quiet(9).step({}, slice=128).quiet(19, 128)
        run.step({"slice": 128}, slice=64, size=256).step(slice=128).step().quiet(4)
        expected = 15 * clean_cost(256) + 21 * clean_cost(128) + clean_cost(64)
        self.assert_has(self.on_journal(run.lines)["oracle"], committed=37, cost=expected)

    def test_drills_and_updates_take_no_room(self):
        run = Run().step().step({"drill": True}, slice=128).step({"in_update": True})
        self.assert_has(self.on_journal(run.lines)["built_in"], faults=0, goodput=1)

    def test_each_run_and_job_starts_afresh(self):
        first = Run("a").step({}, slice=128).step(name="eval").lines
        second = Run("b").step({}, slice=128).quiet(1, 128).lines
        found = self.on_journal(
            [line for pair in zip(first, second, strict=False) for line in pair]
        )
        self.assert_has(found["built_in"], committed=3, faults=2)

    def test_a_wait_that_helped_must_be_waited_again(self):
        run = Run().step().step(*NOTHING_FITS, {"slice": 1, "move": "wait", "wait_seconds": 1.75})
        found = self.on_journal(run.quiet(8).lines, "return { max_wait_seconds = 1 }")
        self.assert_has(found["built_in"], committed=10, waited_seconds=1.75)
        self.assert_has(found["policy"], committed=1, give_ups=1)

    def test_a_recorded_give_up_is_nobodys_fault(self):
        run = Run().step().step(*NOTHING_FITS, status="gave_up").step()
        found = self.on_journal(run.lines)
        self.assert_has(found["oracle"], committed=2, skips=1)
        self.assert_has(found["built_in"], committed=2, give_ups=1, waited_seconds=300)

    def test_losing_batches_never_pays(self):
        for answer, count in (("skip", "skips"), ("give_up", "give_ups")):
            self.file(
                f"return {{ max_skips = 1e9, on_oom = function() return '{answer}' end }}", "p"
            )
            for trace in self.as_json("simulate", "--policy", "./p")["traces"]:
                self.assertGreater(trace["policy"][count], 0)
                self.assertLess(trace["policy"]["goodput"], trace["built_in"]["goodput"])

    def test_readings_reach_the_policy(self):
        words = ("simulate", "shared_card", "--trace", "blips")
        blind, seeing = (self.as_json(*words, *flag)["traces"][0] for flag in ((), ["--readings"]))
        self.assertEqual(blind["policy"], blind["built_in"])
        self.assertLess(seeing["policy"]["faults"], seeing["built_in"]["faults"] / 10)

    def test_a_broken_policy_or_an_empty_journal_fails(self):
        self.file("return { plan = function(step) assert(step.index < 900) end }", "p.lua")
        self.assertIn(
            "p.lua:1: plan failed in step 900", self.batchfit("simulate", "p.lua", code=1)
        )
        self.assertIn("no step", self.batchfit("simulate", "--journal", "-", code=1))

    def test_an_endless_journal_is_cut_short(self):
        run = Run().quiet(1).quiet(10**9)
        lines = [line | {"samples": 10**7, "slice": 10**7} for line in run.lines]
        found = self.as_json("simulate", "--journal", self.file(lines))
        self.assertTrue(found["cut_short"])
        self.assertEqual(found["traces"][0]["steps"], 1000)
