import gzip
import os
from xml.etree import ElementTree

from harness import CommandTest, Run, encode, eventful_night

NIGHT = encode(eventful_night())


class Input(CommandTest):
    def test_an_editor_changes_nothing(self):
        expected = self.report(NIGHT)
        for edited in (
            b"\xef\xbb\xbf" + NIGHT,
            NIGHT.replace(b"\n", b"\r\n"),
            b"\n" + NIGHT.replace(b"\n", b"\n \t\n"),
            NIGHT.replace(b"\n", b"\r"),
            NIGHT.rstrip(),
            NIGHT.replace(b'"v":1,', b'"new":[{}], "v": 1.0, '),
        ):
            self.assertEqual(self.report(edited), expected)

    def test_unknown_events_count_their_steps(self):
        found = self.report(Run().write("novelty", steps=7, name="other").lines)
        self.assert_has(found, steps=7, damaged_lines=0, jobs=[])

    def test_damage_is_skipped_and_counted(self):
        lines = NIGHT.splitlines(keepends=True)
        damage = b'{"v":1,"eve\n\xff\xfe\n[1]\n{"v":1}\n' + b"[" * 5000 + b"\n"
        found = self.report(b"".join(lines[:4]) + damage + b"".join(lines[4:]) + lines[0][:30])
        self.assert_has(found, steps=162, faults=7, damaged_lines=6)
        self.assert_has(found["damaged_files"][0], file="run.jsonl", first_line=5)
        self.assertIn("the first at line 5", self.batchfit("report", "run.jsonl"))
        from_windows = self.report(b"".join([*lines[:4], damage]).replace(b"\n", b"\r\n"))
        self.assert_has(from_windows["damaged_files"][0], lines=5, first_line=5)
        self.assert_has(self.report(NIGHT[20:]), steps=162, damaged_lines=1)

    def test_an_empty_or_torn_file_is_an_empty_journal(self):
        for content in (b"", b"\n", b"\xef\xbb\xbf", b"{", NIGHT[:40], NIGHT[:40] + b"\n"):
            text = self.batchfit("report", self.file(content), "--html", "a", "--svg", "b")
            self.assertIn("The journal is empty", text)

    def test_what_is_no_journal_is_refused(self):
        for content, expected in (
            (b"loss,step\n1,2\n", "not a batchfit journal"),
            (b'{"loss": 1}\n', "not a batchfit journal"),
            (NIGHT.replace(b"\n", b" "), "not a batchfit journal"),
            (b"a log line\n" * 10000 + NIGHT, "first 64 KiB"),
            (NIGHT.decode().encode("utf-16"), "UTF-16"),
            (NIGHT.decode().encode("utf-16-be"), "UTF-16"),
            (gzip.compress(NIGHT), "zcat"),
            (NIGHT.replace(b'"v":1', b'"v":2'), "line 1 is of journal version 2"),
            (NIGHT + b"x" * (2**20 + 1), "longer than the limit of 1 MiB"),
        ):
            with self.subTest(expected):
                self.assertIn(expected, self.batchfit("report", self.file(content), code=1))
        self.assertIn("No such file", self.batchfit("report", "missing", code=1))
        self.assertIn("directory", self.batchfit("report", ".", code=1))
        self.assertIn("1 MiB", self.batchfit("report", "/dev/zero", code=1))
        os.truncate(self.folder / self.file(NIGHT), 2**32 + 1)
        self.assertIn("4 GiB", self.batchfit("report", "run.jsonl", code=1))

    def test_a_line_at_the_limit_is_read(self):
        line = encode(Run().quiet(3).lines[1:]).rstrip().ljust(2**20)
        self.assert_has(self.report(line + b"\n" + NIGHT), steps=165)

    def test_names_and_messages_stay_text(self):
        hostile = '</title><script>&"\x1b[2J\0\n\x9b\u202e\uffff%n]]>é'
        run = Run().step({"cause": hostile, "detail": hostile}, name=hostile)
        run.step(status="failed", name=hostile, message="é" * 5000)
        path = self.file(run.lines, os.fsdecode(b"<b>\xff\x1b"))
        found = self.as_json("report", path)
        self.assertEqual((found["jobs"][0]["name"], found["causes"][0]["detail"]), (hostile,) * 2)
        text, page, picture = (
            self.batchfit("report", path, *flag) for flag in ((), ["--html=-"], ["--svg=-"])
        )
        for output in (text, page, picture):
            self.assertNotRegex(output, "[\0\x1b\x9b\u202e\uffff]")
            self.assertIn(r"\u001b[2J\u0000\u000a\u009b\u202e\uffff%n", output)
        self.assertNotIn("<script", page)
        self.assertIn(r"&lt;b&gt;\xff\u001b", page)
        self.assertIn("<script>&", "".join(ElementTree.fromstring(picture).itertext()))

    def test_absurd_numbers_stay_finite(self):
        for number in (1e308, 2**63 - 1, -(2**63), 1e-300, 0, "many", None):
            lines = [
                line | {key: number for key in line.keys() - {"v", "event", "run", "time", "steps"}
                        if isinstance(line[key], int | float)}
                | {"steps": 1e308, "memory": {"free_bytes": number}}
                for line in eventful_night()
            ]  # fmt: skip
            lines += Run("ancient", 0, rank=number).lines + Run("late", number).lines
            self.assert_has(self.report(lines), steps=2**53 - 1)
            page = self.batchfit("report", "run.jsonl", "--html", "-")
            self.assertNotRegex(page, r"nan|inf\b")

    def test_no_journal_is_overwritten(self):
        self.file(NIGHT, "other.jsonl")
        (self.folder / "link").symlink_to(self.file(b""))
        for flag in ("--html", "--svg"):
            for target in ("run.jsonl", "link", "other.jsonl"):
                self.assertIn(
                    "is a journal", self.batchfit("report", "run.jsonl", flag, target, code=1)
                )
        self.assertEqual((self.folder / "run.jsonl").read_bytes(), b"")
        self.assertEqual((self.folder / "other.jsonl").read_bytes(), NIGHT)
