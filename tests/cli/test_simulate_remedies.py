import itertools
from fractions import Fraction
from math import ceil

from harness import OFFERING, ROOT, CommandTest, Run

NOTHING_FITS = [{"slice": 256 >> halvings} for halvings in range(9)]
RECORDED = ROOT / "tests/fuzz/seeds/journal/remedies.jsonl"


def clean_cost(slice):
    return 256 + 16 * ceil(256 / slice)


def always(answer):
    return f"return {{ plan = function() return {answer} end }}"


def lives_on(remedies):
    run = Run(**OFFERING).step(*NOTHING_FITS, slice=1, remedies=remedies)
    return run.quiet(99, 1, remedies=remedies).lines


class SimulateRemedies(CommandTest):
    def on_journal(self, lines, policy="return {}", *flags):
        words = ("simulate", self.file(policy, "p.lua"), "--journal", self.file(lines), *flags)
        return self.as_json(*words)["traces"][0]

    def test_traces_that_slices_can_run_score_the_same_whatever_is_offered(self):
        for flags in ([], ["--readings", "shared_card"]):
            offered = self.as_json("simulate", *flags)["traces"]
            bare = self.as_json("simulate", "--offer", "none", *flags)["traces"]
            self.assertEqual(offered[:6], bare[:6])
            self.assert_has(offered[6]["policy"], committed=20000, give_ups=0)
            self.assertGreater(offered[6]["policy"]["steps_with_remedies"], 100)
            self.assert_has(bare[6]["policy"], give_ups=1, steps_with_remedies=0)

    def test_a_run_that_lived_on_a_remedy_does_so_again(self):
        lines = lives_on({"recompute": 4})
        self.assert_has(self.on_journal(lines)["built_in"], committed=100, steps_with_remedies=100)
        for without in (["return { remedies = 'none' }"], ["return {}", "--offer=none"]):
            self.assert_has(self.on_journal(lines, *without)["policy"], committed=0, give_ups=1)

    def test_a_real_journal_commits_at_least_as_much_as_it_did(self):
        (found,) = self.as_json("simulate", "--journal", RECORDED)["traces"]
        recorded = self.as_json("report", RECORDED)
        self.assertGreaterEqual(found["built_in"]["committed"], recorded["steps"])
        self.assertGreater(found["built_in"]["steps_with_remedies"], 0)

    def test_a_remedy_costs_in_proportion_to_its_level(self):
        policy = always("{ slice = 1, remedies = { recompute = 6 } }")
        found = self.on_journal(lives_on({"recompute": 4}), policy)["policy"]
        self.assertEqual(found["faults"], 0)
        self.assertAlmostEqual(found["cost"], 100 * clean_cost(1) * (1 + 0.4 * 6 / 8), places=3)

    def test_the_oracle_takes_the_cheapest_levels_that_fit(self):
        def left(recompute, offload):
            return (1 - Fraction(3, 4) * recompute / 8) * (1 - Fraction(3, 4) * offload)

        for level in (1, 5, 8):
            costs = [
                clean_cost(limit) * (1 + 0.4 * recompute / 8 + 0.5 * offload)
                for recompute, offload in itertools.product(range(9), range(2))
                if (limit := left(level, 0) // left(recompute, offload))
            ]
            oracle = self.on_journal(lives_on({"recompute": level}))["oracle"]
            self.assertAlmostEqual(oracle["cost"], 100 * min(costs), places=3)

    def test_an_update_that_needed_a_remedy_needs_it_again(self):
        spills = {"remedies": {"spill": 1}}
        lines = Run(**OFFERING).step({"in_update": True}, **spills).quiet(9, **spills).lines
        found = self.on_journal(lines, "return { remedies = 'recompute' }")
        self.assert_has(found["oracle"], cost=10 * 1.25 * clean_cost(256), steps_with_remedies=10)
        self.assert_has(found["built_in"], committed=10, steps_with_remedies=10)
        self.assert_has(found["policy"], committed=0, give_ups=1)

    def test_a_remedy_that_failed_takes_no_room(self):
        failure = {"slice": 1, "remedies": {"offload": 1}, "failed_remedies": {"offload": 1}}
        plain = Run(**OFFERING).step({}, slice=128).step(slice=64).lines
        failing = Run(**OFFERING).step({}, slice=128).step(failure, slice=64).lines
        self.assertEqual(self.on_journal(failing), self.on_journal(plain))

    def test_a_programs_own_remedy_saves_what_the_flag_says(self):
        for share, give_ups in ((0.7, 0), (0.1, 1)):
            found = self.as_json("simulate", "--trace=oversize", f"--offer=spill:0.2:{share}")
            self.assertEqual(found["traces"][0]["built_in"]["give_ups"], give_ups)

    def test_a_wrong_offer_is_refused(self):
        for offers, expected in (
            (["ofload"], "did you mean 'offload'"),
            (["spill:0.1"], "name:cost:share"),
            (["spill:0.1:1"], "from 0 to 0.99"),
            (["spill:-1:0.5"], "cost"),
            (["Spill!:1:0.5"], "small letters"),
            (["offload", "offload"], "name of its own"),
            (["offload", "none"], "alone"),
            ([f"r{i}:1:0.5" for i in range(9)], "at most 8"),
        ):
            flags = [f"--offer={offer}" for offer in offers]
            self.assertIn(expected, self.batchfit("simulate", *flags, code=2))
