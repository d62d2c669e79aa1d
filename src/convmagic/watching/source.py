"""Finds things in the user's own code."""

import ast
import linecache
import re
import traceback
from collections.abc import Iterable
from dataclasses import replace

from convmagic.model import settings
from convmagic.model.evidence import Assignment, Conv, Evidence, Place
from convmagic.model.plan import Plan, Share
from convmagic.watching.host import Host

_NAME = r"(?P<name>(?:XLA_|JAX_PLAT|CUDA_VIS|PYTORCH_CUDA_|PYTORCH_ALLOC|TF_FORCE_GPU)\w+)"
_VALUE = r"""(?:(?P<q>["'])(?P<value>[^"']*)(?P=q)\s*(?:$|[#,;)}]))?"""
_MAGIC = re.compile(rf"^\s*%(?:set_)?env\s+{_NAME}(?:\s*=\s*|\s+)(?P<value>\S.*?)\s*$")
_STATEMENT = re.compile(rf"""(?:environ\[|putenv\()\s*["']{_NAME}["']\s*(?:\]\s*=(?!=)|,)\s*{_VALUE}""")
_REMOVAL = re.compile(rf"""(?:environ\.pop\(|del\s+(?:os\.)?environ\[)\s*["']{_NAME}["']""")
_UPDATE_ITEM = re.compile(rf"""\b{_NAME}(?:["']\s*:|\s*=(?!=))\s*{_VALUE}""")
_CHECK_LINE = r"""get_ipython\(\)\.run_line_magic\('convcheck', ('(?:[^'\\]|\\.)*'|"[^"]*")\)"""


class UserCode:
    def __init__(self, host: Host) -> None:
        self._host, self._namespace = host, host.namespace
        self._numbers: dict[str, int | None] = {}

    def place(self, bare: Place) -> Place:
        """Adds the cell's number and the line's code."""
        code = linecache.getline(bare.file, bare.line).strip()
        if typed := re.fullmatch(_CHECK_LINE, code):  # IPython keeps a cell as it has rewritten it
            code = f"%convcheck {ast.literal_eval(typed[1])}"
        return Place(bare.file, bare.line, self._number(bare.file), code[:200] or None)

    def user_places(self, stack: Iterable[Place]) -> tuple[Place, ...]:
        """The user's part of a stack, with cell numbers and code. Cells are preferred to their files."""
        places = [self.place(place) for place in dict.fromkeys(stack) if place.is_users]
        in_cells = [place for place in places if place.cell is not None]
        # A conv in the user's own module: its line, then the cell that called it.
        return tuple(dict.fromkeys([*places[:1], *in_cells]))[:2]

    def with_user_places(self, convs: Iterable[Conv]) -> tuple[Conv, ...]:
        return tuple(replace(conv, stack=self.user_places(conv.stack)) for conv in convs)

    def placed(self, evidence: Evidence) -> Evidence:
        """Adds cell numbers and code to its convs, its mismatch and its plan."""
        plan = evidence.plan and self.placed_plan(evidence.plan)
        mismatch = evidence.mismatch and replace(evidence.mismatch, stack=self.user_places(evidence.mismatch.stack))
        return replace(evidence, convs=self.with_user_places(evidence.convs), plan=plan, mismatch=mismatch)

    def placed_plan(self, plan: Plan) -> Plan:
        def rows(shares: tuple[Share, ...]) -> tuple[Share, ...]:
            places = ((row, self.user_places([row.source] if row.source else [])) for row in shares)
            return tuple(replace(row, source=next(iter(found), None), parts=rows(row.parts)) for row, found in places)

        return replace(plan, peak=rows(plan.peak), lines=rows(plan.lines), moments=rows(plan.moments))

    def assignments(self) -> tuple[Assignment, ...]:
        """The latest line that sets each of JAX's variables."""
        latest = {}
        for number, source in enumerate(self._host.cells()):
            if re.search(_NAME, source):
                latest.update({found.variable: found for found in assignments_in(source, number)})
        return tuple(latest.values())

    def failed_call(self, error: BaseException) -> str | None:
        """The call on the failing top-level line, if it can be typed again as it stands."""
        entries = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
        (frame, line), summary = [entry for entry in entries if entry[0][0].f_locals is self._namespace][-1]
        failed_at = (line, getattr(summary, "colno", None) or -1)  # Python 3.10 has no columns
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        calls = [n for n in ast.walk(tree) if isinstance(n, ast.Call) and n.lineno <= line <= (n.end_lineno or 0)]

        def is_step(call: ast.Call) -> bool:
            if isinstance(call.func, ast.Call):  # jax.jit(step)(…)
                return ast.unparse(call.func.func).endswith(("jit", "pmap", "grad"))
            function = self._namespace.get(call.func.id) if isinstance(call.func, ast.Name) else None
            ours = getattr(function, "__module__", None) == self._namespace["__name__"]
            return callable(function) and (ours or hasattr(function, "lower"))

        def failed_in_arguments(call: ast.Call) -> bool:
            return (call.args[0].lineno, call.args[0].col_offset) <= failed_at <= (call.end_lineno, call.end_col_offset)

        steps = (call for call in calls if call.args and is_step(call) and not failed_in_arguments(call))
        return next(map(ast.unparse, steps), None)

    def names_that_a_loop_fills(self, error: BaseException) -> set[str]:
        """The variables that the user's loops add to, of those loops that were running at the failure."""
        names = set()
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is self._namespace:
                for loop in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
                    if isinstance(loop, ast.For | ast.While) and loop.lineno <= line <= (loop.end_lineno or 0):
                        names |= {name for node in ast.walk(loop) if (name := _filled_by(node, loop))}
        return names

    def _number(self, file: str) -> int | None:
        # File names do not hold the count in every front end, but the source is the same.
        if file not in self._numbers:
            source = "".join(linecache.getlines(file)).strip()
            cells = self._host.cells(as_typed=False)
            matches = (n for n in range(len(cells) - 1, 0, -1) if source and cells[n].strip() == source)
            self._numbers[file] = next(matches, None)
        return self._numbers[file]


def _filled_by(node: ast.AST, loop: ast.AST) -> str | None:
    """`history` for `history["loss"].append(x)`, `history += [x]` or `history[step] = x`."""
    match node:
        case ast.Call(ast.Attribute(target, "append" | "appendleft" | "extend" | "insert")) | ast.AugAssign(
            target, ast.Add(), ast.List()
        ):
            return re.split(r"\W", ast.unparse(target))[0]
        case ast.Subscript(ast.Name(name), ast.Name(), ast.Store()):
            # A loop that also reads it is replacing its items, as with parameters.
            return name if sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(loop)) == 1 else None
    return None


def assignments_in(source: str, cell: int | None) -> list[Assignment]:
    patterns = [_MAGIC, _STATEMENT, _REMOVAL]
    if re.search(r"environ(?:\.update\(|\s*\|=)", source):
        patterns.append(_UPDATE_ITEM)
    found = []
    for number, line in enumerate(source.splitlines(), 1):
        code = line.partition("#")[0]
        for match in (match for pattern in patterns for match in pattern.finditer(code)):
            name = match["name"]
            if name == settings.XLA_FLAGS and code.count(name) > 1:
                continue  # it extends the old value
            place = Place("this cell", number, cell)  # without its code, which may hold a secret too
            found.append(Assignment(name, match.groupdict().get("value"), place))
    return found
