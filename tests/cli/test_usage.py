import re

from harness import ROOT, CommandTest, Run


class Usage(CommandTest):
    def test_the_version_is_the_projects_and_the_help_matches_the_manual(self):
        version = re.search(r"batchfit VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
        self.assertEqual(self.batchfit("--version"), f"batchfit {version}\n")
        names = re.findall(r"^  ([a-z]+) ", self.batchfit("--help"), re.M)
        self.assertLessEqual({"report", "check", "simulate", "options"}, set(names))
        manual = (ROOT / "docs/command.md").read_text()
        for name in names:
            text = self.batchfit(name, "--help")
            self.assertIn(f"Usage: batchfit {name}", text)
            for word in [f"batchfit {name}", *re.findall(r"--[a-z]+", text)]:
                self.assertIn(word, manual)

    def test_wrong_usage_says_what_is_wrong(self):
        for words, expected in {
            "": "Usage:",
            "reprot": "did you mean 'report'",
            "--verison": "did you mean '--version'",
            "report": "needs a JOURNAL",
            "report a --htlm=b": "did you mean '--html'",
            "report a --html": "needs its FILE",
            "report a --html --json": "needs its FILE",
            "report a --html b --html c": "twice",
            "report a --html b --svg b": "a file each",
            "report a --html - --json": "standard output",
            "report a --json=1": "takes no value",
            "options extra": "unexpected argument 'extra'",
            "simulate --trace neighbor": "did you mean 'neighbour'",
            "simulate --seed -1": "whole number",
            "simulate --seed 99999999999999999999": "whole number",
            "simulate patient --policy patient": "twice",
            "simulate run.jsonl": "--journal",
        }.items():
            with self.subTest(words):
                self.assertIn(expected, self.batchfit(*words.split(), code=2))

    def test_both_spellings_of_a_value_and_the_end_of_flags(self):
        self.file(Run().quiet(5).lines, "--help")
        self.assertIn(
            "5 committed", self.batchfit("report", "--html=a", "--svg", "b", "--", "--help")
        )
        self.assertTrue((self.folder / "a").exists() and (self.folder / "b").exists())

    def test_a_failed_write_fails(self):
        with open("/dev/full", "wb") as full:
            for word in ("--version", "options"):
                self.assertIn("standard output", self.batchfit(word, stdout=full, code=1))
        for target in ("/dev/full", "missing/page.html"):
            self.assertIn(target, self.batchfit("report", "-", "--html", target, code=1))

    def test_options_are_those_of_the_manual(self):
        listed = self.as_json("options")
        manual = re.findall(r"^\| `(\w+)`", (ROOT / "docs/options.md").read_text(), re.M)
        self.assertEqual({option["name"] for option in listed["options"]}, set(manual))
        shipped = {path.stem for path in (ROOT / "scripts/policies").glob("*.lua")}
        self.assertEqual(set(listed["policies"]), shipped)
        self.assertIn(
            self.batchfit("options", "--markdown"), (ROOT / "docs/options.md").read_text()
        )
        text = self.batchfit("options")
        for option in listed["options"]:
            self.assertEqual(option["environment"], "BATCHFIT_" + option["name"].upper())
            self.assertIn(option["environment"], text)
