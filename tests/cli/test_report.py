from harness import EPOCH, CommandTest, Run, encode, eventful_night


class Report(CommandTest):
    def test_a_stop_is_told_and_is_no_trouble(self):
        lines = Run().quiet(9).step(status="stopped", message="time is up").stop().lines
        self.assert_has(self.report(lines), stops=1, give_ups=0, healthy=True)
        text = self.batchfit("report", self.file(lines))
        self.assertIn("Nothing went wrong. The policy stopped 1 step.", text)
        self.assertIn("time is up", text)

    def test_an_eventful_night_adds_up(self):
        found = self.report(eventful_night())
        self.assert_has(found, version=1, healthy=False, runs=2, runs_without_stop=1, steps=162)
        self.assert_has(found, faults=7, surprises=5, probes=1, drill_faults=1, recovered=3)
        self.assert_has(found, skips=1, samples_skipped=256, give_ups=1, kills=1, leak_warnings=1)
        self.assert_has(found, lost_seconds=1.75, waited_seconds=2, covered_seconds=162 + 3.75)
        self.assert_has(found["last_kill"], name="train", size=128, slice=64)
        self.assert_has(found["leaks"][0], bytes_per_step=4096, steps_left=None)
        endings = {row["status"]: row["message"] for row in found["endings"]}
        self.assertEqual(endings, {"skipped": "no room", "gave_up": "the end"})
        train, evaluation = found["jobs"]
        self.assert_has(train, name="train", faults=7, last_slice=32, smallest_slice=32)
        self.assert_has(evaluation, name="eval", faults=0, last_index=10)

    def test_causes_leave_out_probes_and_advise_for_the_host(self):
        causes = {row["cause"]: row for row in self.report(eventful_night())["causes"]}
        self.assert_has(causes["large_slice"], count=2, detail="last")
        self.assert_has(causes["sunspots"], count=1, advice=None)
        self.assertIn("total_loss", causes["leak"]["advice"])
        in_c = self.report(Run().step({"cause": "leak"}).lines)["causes"][0]
        self.assertNotIn("total_loss", in_c["advice"])

    def test_the_text_tells_the_same(self):
        text = " ".join(self.batchfit("report", self.file(eventful_night())).split())
        for expected in (
            "1 give-up",
            "1 run did not stop",
            "162 committed",
            "7 (5 surprises, 1 planned probe, 1 from the fire drill); 3 recovered",
            "3.75 s of 2 min 46 s (2.3%)",
            "(train, step 51): the end",
            "4 KiB a step",
        ):
            self.assertIn(expected, text)

    def test_a_healthy_run_says_so(self):
        lines = Run().step().quiet(1233).stop().lines
        self.assertRegex(self.batchfit("report", self.file(lines)), r"^Nothing went wrong\.\n")
        self.assert_has(self.report(lines), healthy=True, steps=1234)
        self.assertIn("killed, or still going", self.batchfit("report", self.file(lines[:-1])))

    def test_interleaved_runs_keep_their_own_faults(self):
        first = Run("a").step({}, {}).stop().lines
        second = Run("b").step({}, {}, status="failed").stop().lines
        found = self.report([line for pair in zip(first, second, strict=True) for line in pair])
        self.assert_has(found, runs=2, steps=1, faults=4, recovered=2, runs_without_stop=0)

    def test_rotated_files_read_as_one_in_any_order(self):
        lines = eventful_night()
        old, new = self.file(lines[:3], "old"), self.file(lines[3:], "new")
        self.assertEqual(self.as_json("report", new, old, f"./{new}"), self.report(lines))
        self.assert_has(self.as_json("report", new), runs=2, steps=162, faults=6)

    def test_standard_input_reads_as_a_file_does(self):
        piped = self.as_json("report", "-", stdin=encode(eventful_night()))
        self.assertEqual(piped, self.report(eventful_night()))

    def test_ranks_share_their_steps(self):
        files = []
        for rank in (2, 0, 1):
            before = Run(f"a{rank}", rank=rank, ranks=3).quiet(100)
            after = Run(f"b{rank}", EPOCH + 500, rank=rank, ranks=3).step(*[{}] * rank)
            files.append(self.file(before.lines + after.step(status="skipped").lines, f"{rank}"))
        found = self.as_json("report", *files)
        self.assert_has(found, steps=101, faults=3, skips=1, samples_skipped=768, lost_seconds=0.5)
        rows = [(row["rank"], row["steps"], row["faults"]) for row in found["ranks"]]
        self.assertEqual(rows, [(0, 101, 0), (1, 101, 1), (2, 101, 2)])
        picture = self.batchfit("report", *files, "--svg", "-")
        for rank in range(3):
            self.assertIn(f"train, rank {rank}", picture)
            self.assertIn(f"free, rank {rank}", picture)

    def test_totals_outlast_every_table(self):
        lines = []
        for i in range(1500):
            lines += Run(f"r{i}", EPOCH + i).step({"cause": f"c{i}"}, name=f"job{i}").lines
        found = self.report(lines)
        self.assert_has(found, runs=1500, runs_without_stop=1500, steps=1500, recovered=1500)
        self.assertEqual(
            (len(found["jobs"]), len(found["causes"]), len(found["notes"])), (256, 32, 2)
        )

    def test_a_run_that_was_dropped_is_not_counted_twice(self):
        runs = [Run(f"r{i}").quiet(10).stop() for i in range(1100)]
        found = self.report([run.lines[i] for i in range(3) for run in runs])
        self.assertEqual(found["runs"], 1100)
        self.assertLessEqual(found["steps"], 11000)
        self.assertIn("too many runs", found["notes"][0])
