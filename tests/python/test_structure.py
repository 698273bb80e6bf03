"""The shape of the package, read from its source."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import batchfit.integration
import pytest
from support import ROOT

SOURCE = ROOT / "bindings/python"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "batchfit").rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def nodes_of(module):
    return ast.walk(ast.parse(FILES[module].read_text()))


def imported_names(module):
    """Each in full, wherever in the file the import stands."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imported_modules(module):
    homes = (name if name in FILES else name.rpartition(".")[0] for name in imported_names(module))
    return {home for home in homes if home in FILES}


def package_of(module):
    return ".".join(module.split(".")[:2])


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: imported_modules(module) for module in FILES}
    assert "batchfit._step.driver" in graph["batchfit._tuner"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_no_packages_import_each_other_in_a_cycle():
    graph = {package_of(module): set() for module in FILES}
    for module in FILES:
        others = set(map(package_of, imported_modules(module))) - {package_of(module)}
        graph[package_of(module)] |= others
    assert "batchfit._rollback" in graph["batchfit._step"]
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_only_devices_names_torch_cuda():
    def names_cuda(module):
        spelled = [ast.unparse(n) for n in nodes_of(module) if isinstance(n, ast.Attribute)]
        return any(name.startswith("torch.cuda") for name in [*spelled, *imported_names(module)])

    assert {package_of(module) for module in FILES if names_cuda(module)} == {"batchfit._devices"}


@pytest.mark.parametrize("package", ["batchfit.transformers", "batchfit.lightning"])
def test_an_integration_uses_only_public_names(package):
    public = {f"batchfit.{name}" for name in batchfit.__all__}
    public |= {f"batchfit.integration.{name}" for name in batchfit.integration.__all__}
    modules = [module for module in FILES if package_of(module) == package]
    imported = {name for module in modules for name in imported_names(module)}
    foreign = {name for name in imported if name.startswith("batchfit.")} - {
        name for name in imported if name.startswith(f"{package}.")
    }
    assert "batchfit.Tuner" in foreign and foreign <= public
    for node in (node for module in modules for node in nodes_of(module)):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert not ast.unparse(node.value).endswith(("tuner", "part", "attempts"))
        if isinstance(node, ast.ClassDef):
            assert not {f"batchfit.{ast.unparse(base)}" for base in node.bases} & public
