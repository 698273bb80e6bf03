import re
from xml.etree import ElementTree

from harness import EPOCH, CommandTest, Run, eventful_night

SVG = "{http://www.w3.org/2000/svg}"


class Pictures(CommandTest):
    def plots(self, lines):
        picture = self.batchfit("report", self.file(lines), "--svg", "-")
        return ElementTree.fromstring(picture).findall(SVG + "svg")

    def ticks(self, plot):
        """The height of each label of the vertical axis."""
        labels = [text for text in plot.findall(SVG + "text") if text.get("text-anchor") == "end"]
        return {label.text: float(label.get("y")) - 4 for label in labels}

    def paths(self, plot):
        return [path.get("d") for path in plot.iter(SVG + "path")]

    def test_the_page_is_self_contained(self):
        page = self.batchfit("report", self.file(eventful_night()), "--html", "-")
        self.assertNotRegex(page, r"<script|<link|src=|href=|url\(|@import")
        for expected in ("Slice size", "GiB", "held by this program", "probe", "dark", "the end"):
            self.assertIn(expected, page)

    def test_one_odd_step_among_thousands_shows_at_its_place(self):
        run = Run()
        for step in range(4000):
            run.quiet(1, slice={1000: 16, 3000: 256}.get(step, 64))
        plot = self.plots(run.lines)[0]
        (path,) = self.paths(plot)
        (dip_x, dip_y), (peak_x, peak_y) = re.findall(r"H(\d+)V([\d.]+)", path)
        self.assertEqual(
            (float(dip_y), float(peak_y)), tuple(map(self.ticks(plot).get, ("16", "256")))
        )
        self.assertAlmostEqual(int(dip_x) / 760, 0.25, delta=0.02)
        self.assertAlmostEqual(int(peak_x) / 760, 0.75, delta=0.02)

    def test_memory_and_faults_meet_their_axes(self):
        run = Run().quiet(1000).step({}, {}, {}).quiet(1000)
        _, memory, faults = self.plots(run.lines)
        total = re.match(r"M\d+ ([\d.]+)", self.paths(memory)[0])[1]
        self.assertEqual(float(total), self.ticks(memory)["8"])
        (top,) = re.findall(r"V([\d.]+)h", self.paths(faults)[0])
        self.assertEqual(float(top), self.ticks(faults)["3"])

    def test_a_line_breaks_between_runs(self):
        lines = Run("a").step().quiet(50).lines + Run("b", EPOCH + 900).step().quiet(50).lines
        self.assertEqual(self.paths(self.plots(lines)[0])[0].count("M"), 2)

    def test_a_crowded_page_stays_under_two_megabytes(self):
        lines = []
        for rank in range(1100):
            run = Run(f"r{rank}", rank=rank)
            name = '"' * 500
            for step in range(511 if rank < 32 else 1):
                for low in (1, 999):
                    run.time = EPOCH + step
                    run.quiet(0, low + step, name, memory={"free_bytes": low + step})
            fault = {"cause": f"{rank}{name}", "detail": name}
            lines += run.write("fault", name=name, **fault).write("leak", name=name, **fault).lines
        self.assertLess(len(self.batchfit("report", self.file(lines), "--html", "-")), 2_000_000)
