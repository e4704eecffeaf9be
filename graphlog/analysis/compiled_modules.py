"""Which module each compile was made for, and which other modules share its graphs.

Dynamo traces a block once and runs that code for every block that passes the same guards. Nothing
is recorded during a step, so the log names the blocks that are alike, and cannot say which of them
ran which graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from graphlog.analysis import wording
from graphlog.format.events import Event
from graphlog.logs.model import Process
from graphlog.logs.run import Run


@dataclass
class _Function:
    """The compiles of one function in one process."""

    modules: dict[str, str] = field(default_factory=dict)  # by compile id
    alike: dict[str, None] = field(default_factory=dict)

    @property
    def sharing(self) -> list[str]:
        """The modules that could run one of its graphs, and got no compile of their own."""
        traced = set(self.modules.values())
        return [module for module in self.alike if module not in traced]

    def sentence(self, compile_id: str) -> str:
        return (
            f"compile {compile_id} was traced for {self.modules[compile_id]} and has its paths "
            "and labels; "
            f"it also serves {wording.some(self.sharing, 3)} wherever its guards pass"
        )


class CompiledModules:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._functions: dict[tuple[Process, str, str, int], _Function] = {}
        self._by_compile: dict[tuple[Process, str | None], _Function] = {}
        self.add(events)

    @classmethod
    def of(cls, run: Run) -> CompiledModules:
        return cls(each.last("compile.started") for each in run.outlines())

    def add(self, events: Iterable[Event]) -> None:
        seen = (event for event in events if "compile_id" in event)
        for event in seen:
            process, compile_id = Process.of(event), event["compile_id"]
            # Ids repeat after torch.compiler.reset().
            self._by_compile.pop((process, compile_id), None)
            if "compiled_module" in event:
                key = (process, event["function"], event["file"], event["line"])
                function = self._by_compile[process, compile_id] = self._functions.setdefault(
                    key, _Function()
                )
                function.modules[compile_id] = event["compiled_module"]
                function.alike |= dict.fromkeys(event.get("reusable_by", ()))

    def module_of(self, process: Process, compile_id: str | None) -> str | None:
        """The module in whose forward the compile's nodes lie, if that is not the whole model."""
        function = self._by_compile.get((process, compile_id))
        return function.modules[compile_id] if function and compile_id else None

    def other_paths(self, process: Process, compile_id: str | None, module: str) -> list[str]:
        """What `module` is called in each block that shares the compile."""
        block = self.module_of(process, compile_id)
        if block is None or not f"{module}.".startswith(f"{block}."):
            return []
        return [
            other + module.removeprefix(block)
            for other in self._by_compile[process, compile_id].sharing
        ]

    def sentence(self, process: Process, compile_id: str | None) -> str | None:
        """Says that the compile serves several blocks; None if it does not."""
        function = self._by_compile.get((process, compile_id))
        return (
            function.sentence(compile_id) if function and compile_id and function.sharing else None
        )
