from harness import ROOT, CommandTest


class Check(CommandTest):
    def test_shipped_policies_pass_by_name_and_by_path(self):
        paths = sorted((ROOT / "scripts/policies").glob("*.lua"))
        text = self.batchfit("check", *paths, *[path.stem for path in paths])
        self.assertEqual(text.count(": ok\n"), 2 * len(paths))
        self.assertIn("max_wait_seconds = 1800", text)
        self.assertNotIn("overruled", text)

    def test_answers_that_are_not_followed_are_listed_and_a_stop_is_understood(self):
        self.file("return { on_commit = function(s) return s.index > 9 and 'stop' or 8 end }", "a")
        self.assertRegex(self.batchfit("check", "a"), "overruled +on_commit returned a value")
        (trace,) = self.as_json("simulate", "a", "--trace", "fixed")["traces"]
        self.assert_has(trace["policy"], committed=10, stops=1, give_ups=0)
        self.assertIn("stopped 1 job", self.batchfit("simulate", "a", "--trace", "fixed"))

    def test_a_file_that_is_wrong_is_refused_with_its_line(self):
        self.file("return {\n  min_slise = 4,\n}", "a.lua")
        self.assertRegex(self.batchfit("check", "a.lua", "default", code=1), "a.lua:2.*'min_slice'")
        self.assertIn("'patient'", self.batchfit("check", "patiant", code=1))
        self.assertIn("pipe", self.batchfit("check", "/dev/stdin", stdin=b"return {}", code=1))

    def test_a_failing_hook_is_named_with_its_line_and_situation(self):
        for hook, body, line, situation in (
            ("plan", "return step.free_bytes // 4096", 3, "quiet steps, without memory readings"),
            ("plan", "return 4096 // step.size", 3, "at size 0"),
            ("plan", "return 'many'", 2, "quiet steps"),
            ("plan", "assert(step.name ~= 'eval')", 3, "evaluation"),
            ("on_oom", "assert(not step.in_update)", 3, "in the update"),
            (
                "on_oom",
                "assert(step.suggested ~= 'give_up' or step.waited_seconds < 1)",
                3,
                "never",
            ),
            ("on_oom", "assert(step.in_update or step.waited_seconds < 60)", 3, "nothing fits"),
            ("on_commit", "assert(not step.remedies.recompute)", 3, "needs a remedy"),
            ("on_commit", "assert(step.remedies.offload ~= 8)", 3, "every remedy"),
            ("on_commit", "assert(step.index > 1 or #step.remedies == 0)", 3, "update that needs"),
            ("on_oom", "assert(#step.failed_remedies == 0)", 3, "a remedy that fails"),
            ("plan", "return { remedies = { 'recompoot' } }", 2, "did you mean 'recompute'"),
            ("plan", "assert(step.exact ~= false)", 3, "samples that meet"),
            ("plan", "assert(step.exact ~= nil)", 3, "nobody has checked"),
            ("on_oom", "assert((step.seconds_left or 0) >= 0)", 3, "a deadline"),
            ("on_commit", "while true do end", 3, "quiet steps"),
        ):
            with self.subTest(body):
                self.file(f"return {{\n{hook} = function(step)\n{body}\nend }}", "a.lua")
                message = self.batchfit("check", "./a.lua", code=1)
                self.assertIn(f"./a.lua:{line}: {hook} failed", message)
                self.assertIn(situation, message)

    def test_a_programs_own_remedy_is_known_once_it_is_offered(self):
        option = "remedies = { 'spill' }"
        for body in (option, f"plan = function() return {{ {option} }} end"):
            self.file(f"return {{ {body} }}", "a.lua")
            for command in (["check"], ["simulate", "--trace", "fixed"]):
                self.assertIn("unknown remedy 'spill'", self.batchfit(*command, "a.lua", code=1))
                near = self.batchfit(*command, "a.lua", "--offer=spell:0.1:0.2", code=1)
                self.assertIn("did you mean 'spell'", near)
                self.batchfit(*command, "a.lua", "--offer=spill:0.1:0.2")

    def test_the_environment_and_the_policys_files_are_left_alone(self):
        self.file(
            "return { journal = 'j', profile = 'p', max_wait_seconds = 86400, on_oom = print }",
            "a.lua",
        )
        variables = {"BATCHFIT_MIN_SLICE": "nonsense", "BATCHFIT_JOURNAL": "k"}
        self.assertIn("journal = j", self.batchfit("check", "a.lua", **variables))
        self.batchfit("simulate", "a.lua", "--trace", "fixed", **variables)
        self.assertEqual([path.name for path in self.folder.iterdir()], ["a.lua"])
