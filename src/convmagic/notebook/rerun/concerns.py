"""Finds the cells that the user must be asked about: those that endanger a file, and those that never ran.

What a cell did last time is known for Python's own writes, and from the times of files for native libraries'.
What it would do is read from its text. Whatever both miss, the guard in running.py stops.
"""

import ast
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from convmagic.model.units import listing
from convmagic.notebook.cells import CellRun
from convmagic.notebook.rerun.choosing import NEVER_RAN, PlannedCell, Rerun
from convmagic.probes.attempts import attempt
from convmagic.probes.file_watch import FileWatch

_WRITERS = re.compile(
    r"(?i)(?:.*\.)?(?:rmtree|remove|unlink|rename|move|truncate|\w*save\w*|\w*write\w*|dump|export\w*|tofile|extractall"
    r"|copy2?|copyfile|copytree|to_(?:csv|json|pickle|parquet|feather|hdf|netcdf|zarr|excel)|\w*checkpoint)|os\.replace"
)
_READERS = re.compile(r"(?i).*(?:load|restore|latest|read|summarywriter)\w*|.*\.write(?:lines|rows?)?")
_WRITING_MODE = re.compile(r"w[bt+]*(?::\w+)?|r[bt]?\+[bt]?")
# Native code writes these, which no audit hook hears.
_NATIVE_FILES = (".h5", ".hdf5", ".nc", ".pt", ".pth", ".ckpt", ".safetensors", ".parquet", ".arrow", ".tfrecord")
_SHELLS = re.compile(r"get_ipython\(\)\.(?:system|getoutput)|os\.(?:system|popen)|subprocess\.\w+")
_SHELL_MAGICS = ("bash", "sh", "script", "system", "sx", "sc", "!", "perl", "ruby", "python", "python3")
_HARMLESS_COMMAND = re.compile(
    r"(?:sudo |\S*python\S* -m |\{sys.executable\} -m )?(?:pip3?|uv pip|conda|mamba|apt(?:-get)?|nvidia-smi|nvcc|ls"
    r"|echo|cat|pwd|cd|head|tail|grep|wc|df|du|free|which|whoami|date|uname|nproc|mkdir|export|env|sleep"
    r"|git (?:clone|status|log|rev-parse)|wget(?!.* -\w*[ON])|unzip(?=.* -\w*n)|\S+ --version)(?: .*)?|#.*|"
)
_MOST_FOLDERS = 500
_UNKNOWN = "\0"  # in a path, a part that only running would tell


def with_concerns(rerun: Rerun, shell: Any, files: FileWatch) -> Rerun:
    reader = _CellReader(shell)
    native = attempt(_native_files, {shell.starting_dir, attempt(os.getcwd) or shell.starting_dir}) or {}

    def there(paths: Iterable[str]) -> str:
        found = sorted({path for path in paths if files.is_users(path) and any(files_at(path))})
        return listing([path.removeprefix(os.path.join(shell.starting_dir, "")) for path in found], most=3)

    def concern(cell: PlannedCell) -> str | None:
        targets, runs_a_program = attempt(reader.read, cell.source) or ([], False)
        if named := there(targets):
            return f"It would remove or overwrite {named}."
        if cell.last_run and (named := there([*cell.last_run.files, *_written_during(cell.last_run, native)])):
            return f"Last time it wrote or removed {named}, which it may now overwrite or remove."
        if runs_a_program:
            return "It runs another program, and convmagic cannot see what that does to files."
        return None if cell.last_run else NEVER_RAN

    return replace(rerun, cells=tuple(replace(cell, concern=concern(cell)) for cell in rerun.cells))


def files_at(path: str) -> Iterator[str]:
    """That file, or those under that folder."""
    if os.path.isfile(path):
        yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)


def _native_files(folders: Iterable[str]) -> dict[str, float]:
    """Files of the kinds that native code writes, with their times. The search is bounded, and top first."""
    found, queue = {}, list(folders)
    for folder in itertools.islice(queue, _MOST_FOLDERS):
        for entry in itertools.islice(attempt(os.scandir, folder) or (), 2000):
            if entry.name.endswith(_NATIVE_FILES) and entry.is_file():
                found[entry.path] = entry.stat().st_mtime
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                queue.append(entry.path)
    return found


def _written_during(run: CellRun, files: dict[str, float]) -> list[str]:
    if run.began is None:
        return []
    tick = 0.01  # the clock of file times lags by up to this
    return [path for path, time in files.items() if run.began - tick <= time <= run.began + (run.seconds or 0)]


class _CellReader:
    """Reads cells in their order, without running any of their code."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._folder = shell, shell.starting_dir
        self._functions: dict[str, ast.AST] = {}
        self._paths = {name: str(value) for name, value in shell.user_ns.items() if _is_path(value)}

    def read(self, source: str) -> tuple[list[str], bool]:
        """(the paths that it would write or remove, whether it runs a program that might)"""
        nodes = list(self._walk(ast.parse(self._shell.transform_cell(source)), set()))
        targets: list[str] = []
        commands: list[str] = []
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._paths[name] = self._text(value)
                case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [ast.Constant(), *_]):
                    self._read_magic([self._text(word) for word in node.args], targets, commands)
                case ast.Call(function, [command, *_]) if _SHELLS.fullmatch(ast.unparse(function)):
                    commands.append(" ".join(map(self._text, getattr(command, "elts", [command]))))
                case ast.Call(function, [folder]) if ast.unparse(function) == "os.chdir":
                    self._folder = os.path.join(self._folder, self._text(folder))
                case ast.Call() if (written := self._written_by(node)) is not None:
                    # A function's argument may be any of the files that the cell names.
                    named = (self._text(other) for other in nodes if isinstance(other, ast.Constant | ast.Name))
                    targets += self._found(written or [text for text in named if text.endswith(_NATIVE_FILES)])
        return targets, not all(map(_is_harmless, commands))

    def _walk(self, node: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
        """Yields a cell's nodes. A function's body counts for the cell that uses it, and not where it is defined."""
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and type(node) is ast.Module:
                self._functions[child.name] = child
                continue
            yield from self._walk(child, seen)
            yield child
            if isinstance(child, ast.Name) and child.id in self._functions.keys() - seen:
                seen.add(child.id)
                yield from self._walk(self._functions[child.id], seen)

    def _read_magic(self, words: list[str], targets: list[str], commands: list[str]) -> None:
        name, line, body = (*words, "")[:3]
        if name in ("writefile", "file"):
            targets += [] if re.search(r"(?:^| )(?:-a|--append)\b", line) else self._found([line.strip(" '\"")])
        elif name in (*_SHELL_MAGICS, "rm", "mv", "cp"):
            commands.append(body or (line if name in _SHELL_MAGICS else name))
        elif name == "cd":
            self._folder = os.path.join(self._folder, os.path.expanduser(line.strip(" '\"")))
        elif name in ("time", "timeit", "capture", "prun"):
            inner, runs_a_program = attempt(self.read, body or line) or ([], False)
            targets += inner
            commands += [_UNKNOWN] * runs_a_program

    def _written_by(self, call: ast.Call) -> list[str] | None:
        """The paths that a call writes or removes. None if it does neither, and empty if its path is unknown."""
        name = ast.unparse(call.func)
        parts = [*call.args, *(keyword.value for keyword in call.keywords)]
        texts = [self._text(part) for part in parts]
        opens = re.search(r"(?i)(?:open|file|memmap|store|dataset)\w*$", name)
        if not ((opens and any(map(_WRITING_MODE.fullmatch, texts))) or _WRITERS.fullmatch(name)):
            return None
        if _READERS.fullmatch(name) or any(text in ("a", "ab") for text in texts[1:]):
            return None
        if isinstance(call.func, ast.Attribute):  # as in path.unlink()
            texts.append(self._text(call.func.value))
        return [text for text in texts["copy" in name :] if text.strip(f"{_UNKNOWN}/.") and "\n" not in text]

    def _text(self, node: ast.AST) -> str:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Name(name):
                return self._paths.get(name, _UNKNOWN)
            case ast.JoinedStr(parts):
                return "".join(map(self._text, parts))
            case ast.FormattedValue(value):
                return self._text(value)
            case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
                return ("/" if isinstance(operator, ast.Div) else "").join([self._text(left), self._text(right)])
            case ast.Call(function, [_, *_] as parts) if re.search(
                r"(?i)(?:path|path\.\w+|str)$", ast.unparse(function)
            ):
                return os.path.join(*map(self._text, parts))
            case ast.Call(ast.Attribute(path, "resolve" | "absolute" | "expanduser")):
                return self._text(path)
        return _UNKNOWN

    def _found(self, texts: list[str]) -> list[str]:
        paths = (os.path.join(self._folder, os.path.expanduser(text.replace(_UNKNOWN, "\1"))) for text in texts)
        patterns = (glob.escape(path).replace("\1", "*").replace(_UNKNOWN, "*") for path in paths)
        # np.save and others add the suffix.
        found = (glob.glob(pattern + suffix) for pattern in patterns for suffix in ("", ".np[yz]"))
        return [os.path.normpath(path) for paths in found for path in paths]


def _is_path(value: object) -> bool:
    """Whether it may be a path, judged by `type`, since `isinstance` would run a proxy's code."""
    return issubclass(type(value), PurePath) or (type(value) is str and len(value) < 1000)


def _is_harmless(command: str) -> bool:
    command = re.sub(r"\d?>&\d|[\d&]?> */dev/null|>> *\S+|'[^'\n]*'|\"[^\"$`\n]*\"|(?<=\w)[<>]=[\d.]+", "", command)
    parts = re.split(r"[;&|\n]+", command)
    return not re.search(r"[>`]|\$\(", command) and all(_HARMLESS_COMMAND.fullmatch(part.strip()) for part in parts)
