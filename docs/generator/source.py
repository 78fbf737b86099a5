"""Finds definitions in the package's text. Live annotations would print differently on each Python."""

import ast
import functools
import importlib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    docstring: str | None

    def comment(self, node):
        """The comment that ends this statement's last line, if any."""
        line = _text(self.module).splitlines()[node.end_lineno - 1]
        return line.encode()[node.end_col_offset :].decode().strip()

    def bases(self):
        """Those that the package defines."""
        names = [base.value if isinstance(base, ast.Subscript) else base for base in self.node.bases]
        return [found for name in names if (found := find(self.module, ast.unparse(name)))]


def path(module):
    file = ROOT.joinpath(*module.split("."))
    candidates = file / "__init__.pyi", file / "__init__.py", file.with_suffix(".py")
    return next(found for found in candidates if found.exists())


@functools.cache
def _text(module):
    return path(module).read_text(encoding="utf-8")


@functools.cache
def _tree(module):
    return ast.parse(_text(module))


def name_of(node):
    """What a statement defines, or an empty string."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", "")


def find(module, name):
    """Follows imports. Of overloads, it gives the implementation, which is last."""
    body = _tree(module).body
    for node, after in reversed([*zip(body, [*body[1:], None], strict=True)]):
        if name_of(node) == name:
            if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
                return Definition(module, node, ast.get_docstring(node))
            # An alias's docstring is the string that follows it.
            return Definition(module, node, ast.get_docstring(ast.Module([after], [])))
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            source = f"{module}.{node.module}" if node.level else node.module  # The stub's are relative.
            if source.startswith("llmclient"):
                return find(source, name)
    return None


def exports(module):
    return importlib.import_module(module).__all__
