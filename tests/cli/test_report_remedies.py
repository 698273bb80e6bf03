import random
import re
from xml.etree import ElementTree

from harness import EPOCH, OFFERING, CommandTest, Run

SVG = "{http://www.w3.org/2000/svg}"
FULL_DISK = {"failed_remedies": {"offload": 1}, "message": "the disk is full"}


def squeezed(**start):
    """Steps 101 to 300 of 400 recompute: at level 8 for the first half, and then at level 4."""
    run = Run(**OFFERING | start).step().quiet(99)
    run.step({}, FULL_DISK, remedies={"recompute": 8}).quiet(99, remedies={"recompute": 8})
    return run.step(remedies={"recompute": 4}).quiet(99, remedies={"recompute": 4})


def tell_sparsely(run, name, sets, chance):
    """Writes what a journal would of steps with these remedies. None is a skipped step."""
    last = None
    for remedies in sets:
        if remedies is None:
            run.step(name=name, status="skipped", remedies={"spill": 1})
        elif remedies != last:
            run.step(name=name, remedies=remedies)
        else:
            run.quiet(1, name=name, remedies=remedies).lines.pop()
        if remedies is not None:
            last = remedies
            if chance.random() < 0.1:
                run.quiet(0, name=name, remedies=remedies)
        yield
    run.step(name=name, status="failed")


class ReportOfRemedies(CommandTest):
    def rows(self, lines):
        return {row["remedy"]: row for row in self.report(lines)["remedies"]}

    def test_a_remedy_comes_and_goes(self):
        lines = squeezed().step().quiet(99).stop().lines
        self.assert_has(self.report(lines), steps=400, steps_with_remedies=200, remedy_failures=1)
        row = self.rows(lines)["recompute"]
        self.assert_has(row, name="train", steps=200, lowest_level=4, highest_level=8, levels=8)
        self.assert_has(row, unit="blocks", period_count=1, failures=0, advice=None)
        self.assert_has(row["periods"][0], first_index=101, last_index=300, withdrawn=True)
        self.assert_has(row["periods"][0], first_time=EPOCH + 101.5, last_time=EPOCH + 301.5)
        text = " ".join(self.batchfit("report", self.file(lines)).split())
        for expected in (
            "in force in 200 steps; 1 failure",
            "recompute in train: 200 steps, with 4 to 8 of 8 blocks",
            "Steps 101 to 300: came at 2027-01-15 08:01:41, and went 3 min 20 s later",
            "(train, step 101): the disk is full",
        ):
            self.assertIn(expected, text)

    def test_a_failed_remedy_is_no_cause_of_a_shortage(self):
        lines = squeezed().lines
        self.assertEqual([cause["count"] for cause in self.report(lines)["causes"]], [1])
        row = self.rows(lines)["offload"]
        self.assert_has(row, steps=0, lowest_level=None, periods=[], failures=1)
        self.assert_has(row["last_failure"], index=101, message="the disk is full")

    def test_a_remedy_that_stays_says_so(self):
        row = self.rows(squeezed().stop().lines)["recompute"]
        self.assert_has(row["periods"][0], last_index=300, withdrawn=False)
        self.assertIn("the shortage lasts", row["advice"])

    def test_steps_that_the_journal_leaves_out_are_counted_for_each_run_and_job(self):
        chance = random.Random(0)
        choices = [{}, None, {"recompute": 2}, {"recompute": 3, "offload": 1}, {"offload": 1}]
        lines, writers, truth = [], [], {"train": [], "eval": []}
        for run in (Run("a", **OFFERING), Run("b", **OFFERING)):
            lines += run.lines
            run.lines = lines
            for name, all_sets in truth.items():
                sets = [one for one in chance.choices(choices, k=60) for _ in range(7)]
                all_sets += sets
                writers.append(tell_sparsely(run, name, sets, chance))
        while writers:
            if next(writer := chance.choice(writers), "done"):
                writers.remove(writer)
        found = self.report(lines)
        self.assertEqual(len(found["remedies"]), 4)
        for row in found["remedies"]:
            steps = sum(row["remedy"] in (one or {}) for one in truth[row["name"]])
            self.assertEqual((row["steps"], len(row["periods"])), (steps, 8))
        for job in found["jobs"]:
            self.assertEqual(job["steps_with_remedies"], sum(map(bool, truth[job["name"]])))

    def test_ranks_have_their_own_remedies_and_share_their_steps(self):
        lines = squeezed(run="a", rank=0, ranks=2).lines + squeezed(run="b", rank=1, ranks=2).lines
        found = self.report(lines)
        self.assert_has(found, steps_with_remedies=200, remedy_failures=2)
        rows = [(row["rank"], row["steps"]) for row in found["remedies"]]
        self.assertEqual(rows, [(0, 200), (1, 200), (0, 0), (1, 0)])

    def test_advice_depends_on_what_remedies_did(self):
        for start, fault, expected in (
            (OFFERING, {"next_remedies": {"recompute": 2}}, "remedies took care of it"),
            (OFFERING, {"move": "give_up"}, "truncate"),
            (OFFERING | {"options": {"remedies": "none"}}, {"move": "skip"}, "set remedies=all"),
            ({"options": {"remedies": "all"}}, {"move": "wait"}, "let the program offer"),
            ({}, {"move": "give_up"}, "truncate"),
        ):
            lines = Run(**start).step({"cause": "sample_too_large"} | fault).lines
            self.assertRegex(self.report(lines)["causes"][0]["advice"], f"^{expected}")

    def test_a_band_shows_when_and_how_much(self):
        run = squeezed().step().quiet(49).step(remedies={"offload": 1}).step().quiet(48)
        picture = self.batchfit("report", self.file(run.lines), "--svg", "-")
        _, lanes, _, _ = ElementTree.fromstring(picture).findall(SVG + "svg")
        long, short = (
            [(int(x), int(y)) for x, y in re.findall(r"H(\d+)V(\d+)", path.get("d"))]
            for path in lanes.iter(SVG + "path")
        )
        for (x, y), share, top in zip(long, (0.25, 0.5, 0.75), (10, 23, 36), strict=True):
            self.assertAlmostEqual(x / 760, share, delta=0.02)
            self.assertEqual(y, top)
        self.assertTrue(2 <= short[1][0] - short[0][0] <= 4)
        self.assertIn("a remedy failed", picture)

    def test_names_stay_text_and_totals_outlast_the_tables(self):
        lines = []
        for i in range(2100):
            lines += Run(f"r{i}").step(remedies={f"<b>\x1b{i}": 1, "odd": "x"}).lines
        found = self.report(lines)
        self.assertEqual((found["steps_with_remedies"], len(found["remedies"])), (2100, 256))
        self.assertEqual(sum("remedies" in note for note in found["notes"]), 2)
        page = self.batchfit("report", self.file(lines), "--html", "-")
        self.assertIn("&lt;b&gt;\\u001b0", page)
        self.assertIn("and 248 more", page)
