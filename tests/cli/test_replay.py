from harness import ROOT, CommandTest

RECORDED = (ROOT / "tests/fuzz/seeds/journal/version_1.jsonl").read_text()


class Replay(CommandTest):
    def test_a_recorded_run_comes_out_the_same(self):
        self.assertIn("8 of 8 decisions", self.batchfit("replay", self.file(RECORDED)))

    def test_a_run_from_before_the_memory_model_is_replayed_without_it(self):
        sized = (ROOT / "tests/fuzz/seeds/journal/version_1_sizes.jsonl").read_text()
        self.batchfit("replay", self.file(sized))
        with_model = sized.replace('"options"', '"model":1,"options"')
        self.batchfit("replay", self.file(with_model), code=1)

    def test_a_changed_decision_fails(self):
        changed = RECORDED.replace('"next_slice":64', '"next_slice":32')
        self.batchfit("replay", self.file(changed), code=1)

    def test_a_run_without_its_start_is_left_out(self):
        cut = RECORDED.partition("\n")[2]
        self.assertIn("could not be followed", self.batchfit("replay", self.file(cut)))
