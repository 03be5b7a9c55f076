"""Fail if imports in src/ go up a layer or round in a circle. Test code may import anything.

A file depends on the file that defines a name it uses, whichever re-export it takes that through.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

# A module may use those of the layers after its own, but none beside it.
LAYERS = [
    {"main", "lib"},
    {"job"},
    {"cli", "server"},
    {"service", "logging"},
    {"api"},
    {"generate", "embed"},
    {"decision"},
    {"model"},
    {"runtime"},
    {"text"},
    {"hub"},
    {"ops"},
    {"error"},
]
TEST_FILES = {"tests", "testing", "host"}
NOT_CODE = re.compile(r"""//[^\n]*|r#".*?"\#|'(?:\\.|[^'\\])'|"(?:\\.|[^"\\])*\"""", re.S)
USE = re.compile(r"\buse ([^;]+);")


def code_of(path: Path) -> str:
    code = NOT_CODE.sub("", path.read_text()).split("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r"pub\(in [^)]*\)", "pub", code)


def expand(tree: str) -> Iterator[tuple[Module, str]]:
    """Each path in a `use` tree, with the name that it gets."""
    stack: list[list[str]] = [[]]
    path: list[str] = []
    for word in re.findall(r"as \w+|\w+|[*{},]", f"{tree},"):
        if word == "{":
            stack.append(stack[-1] + path)
        elif word not in ",}":
            path.append(word)
            continue
        elif path:
            alias = path.pop()[3:] if path[-1].startswith("as ") else None
            whole = stack[-1] + (path[:-1] if path[-1] == "self" else path)
            yield tuple(whole), alias or whole[-1]
        if word == "}":
            stack.pop()
        path = []


class Crate:
    def __init__(self, folder: Path) -> None:
        self.code = {
            path.relative_to(folder).with_suffix("").parts: code_of(path)
            for path in sorted(folder.rglob("*.rs"))
            if not TEST_FILES & {path.stem, *path.relative_to(folder).parts}
        }
        self.uses = {
            module: [use for tree in USE.findall(code) for use in expand(tree)]
            for module, code in self.code.items()
        }

    def home(self, module: Module, path: Module) -> Module | None:
        """The file that defines what `path` means in `module`. None if another crate does."""
        if not path:
            return module
        name, rest = path[0], path[1:]
        if name == "*":
            return module or ("lib",)
        if module == ("lib",) and (name,) in self.code:
            return self.home((name,), rest)
        relative = {"crate": (), "self": module, "super": module[:-1]}
        if name in relative:
            return self.home(relative[name], rest)
        if (*module, name) in self.code:
            return self.home((*module, name), rest)
        if not module:
            return self.home(("lib",), path) or self.home(("main",), path)
        for target, alias in self.uses.get(module, []):
            if alias == name and target[0] != name:
                return self.home(module, target + rest)
        defines = rf"\b(struct|enum|trait|type|fn|const|static|macro_rules!) {re.escape(name)}\b"
        return module if re.search(defines, self.code.get(module, "")) else None

    def imports(self, module: Module) -> set[Module]:
        inline = re.findall(r"\b\w+(?:::\w+)+", USE.sub("", self.code[module]))
        paths = [path for path, _ in self.uses[module]] + [tuple(p.split("::")) for p in inline]
        homes = {self.home(module, path) for path in paths}
        return {home for home in homes if home and home != module}


def file_name(module: Module) -> str:
    return f"{'/'.join(module)}.rs"


def faults(crate: Crate) -> Iterator[str]:
    layer = {name: depth for depth, names in enumerate(LAYERS) for name in names}
    graph = {module: crate.imports(module) for module in crate.code}
    for module, imports in graph.items():
        for other in sorted(imports):
            if other[0] != module[0] and layer[other[0]] <= layer[module[0]]:
                yield f"{file_name(module)} imports {file_name(other)}, which is not below it"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as cycle:
        yield f"a circle of imports: {' -> '.join(map(file_name, reversed(cycle.args[1])))}"


def main() -> None:
    crate = Crate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "src")
    if found := list(faults(crate)):
        sys.exit("\n".join(found))
    print(f"Imports go one way in all {len(crate.code)} files.")


if __name__ == "__main__":
    main()
