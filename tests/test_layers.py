"""Imports run one way, including those inside functions and under TYPE_CHECKING."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    "common",
    "estimators",
    "storage",
    "data",
    "sb3_files",
    "policies",
    "behavior",
    "readers",
    "results",
    "assumptions",
    "models",
    "theory",
    "evaluation",
    "safety",
    "report",
    "callbacks",
    "api",
    "cli",
    "__main__",
]


def build_import_graph():
    """Each module's name within the package, and the package's modules that it imports."""
    paths = [path for directory in ("sb3_ope", "theory", "callbacks") for path in (ROOT / directory).rglob("*.py")]
    imports = {}
    for path in paths:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("sb3_ope.")
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imports[name.removesuffix(".__init__")] = [(node.module, alias.name) for node in nodes for alias in node.names]
    del imports["__init__"]

    def resolve_module(module, item):
        return next(filter(imports.__contains__, (x.removeprefix("sb3_ope.") for x in (f"{module}.{item}", module))))

    return {
        name: {resolve_module(module, item) for module, item in pairs if module.startswith("sb3_ope")}
        for name, pairs in imports.items()
    }


def get_layer(module):
    return LAYERS.index(module.split(".")[0])


def test_no_module_imports_from_a_higher_layer():
    graph = build_import_graph()
    assert [(name, other) for name in graph for other in graph[name] if get_layer(other) > get_layer(name)] == []


def test_there_is_no_import_cycle():
    order = list(TopologicalSorter(build_import_graph()).static_order())
    assert order.index("data.dataset") < order.index("api")
