"""The types for the Lua language server, against the real options and what hooks really see."""

import re

from harness import ROOT, CommandTest

TEXT = (ROOT / "scripts/policies/annotations/batchfit.lua").read_text()
CLASSES = {"plan": "Step", "on_oom": "FailedStep", "on_commit": "RunStep"}


def fields_of(name):
    """Each field's type, and whether it may be nil."""
    pattern = rf"@class batchfit\.{name}(?: : batchfit\.(\w+))?\n((?:---@field.*\n)+)"
    parent, lines = re.search(pattern, TEXT).groups()
    own = re.findall(r"@field (\w+)(\??) (\S+)", lines)
    return (fields_of(parent) if parent else {}) | {f: (kind, bool(m)) for f, m, kind in own}


def assertion(table, name):
    fields = ", ".join(f"{f} = {str(not may).lower()}" for f, (_, may) in fields_of(name).items())
    return f"same({table}, {{ {fields} }})"


class Annotations(CommandTest):
    def test_a_policy_has_every_option_with_its_words(self):
        options = {each["name"]: each for each in self.as_json("options")["options"]}
        fields = fields_of("Policy")
        self.assertEqual(set(fields), set(options) - {"policy"} | set(CLASSES))
        for name, (kind, _) in fields.items():
            if kind.startswith('"'):
                words = re.split(", | or ", options[name]["accepts"])
                self.assertEqual(re.findall(r"\w+", kind), words)

    def test_each_hook_sees_the_fields_of_its_class_and_no_others(self):
        same = """local function same(seen, is_required)
          for field in pairs(seen) do assert(is_required[field] ~= nil, field) end
          for field, must in pairs(is_required) do assert(not must or seen[field] ~= nil, field) end
        end"""
        totals = assertion("step.totals", "Totals") + assertion("step.job_totals", "Totals")
        hooks = [
            f"{hook} = function(step) {assertion('step', name)} {totals} end"
            for hook, name in CLASSES.items()
        ]
        policy = self.file(f"{same} return {{ {', '.join(hooks)} }}", "a.lua")
        self.assertIn("a.lua: ok", self.batchfit("check", policy))

    def test_fields_that_may_be_nil_are_the_librarys_too(self):
        source = (ROOT / "runtime/policy/question.c").read_text()
        fields = {"exact", *re.findall(r'\(lua, "(\w+)"', source)}
        self.assertEqual(set(fields_of("FailedStep")), fields)
