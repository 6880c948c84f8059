"""The files that a callback writes beside its run's steps, named by a template."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ._run import Run

#: Where a step keeps `TemplateFiles.written`.
STATE_KEY = "template_files"


class TemplateFiles:
    """Names the files, and if they are `pruned`, removes each once the run no longer keeps the step that it is of.

    Attributes:
        written: The step and the fields of each file that is yet to be removed. No path is taken from a checkpoint.
    """

    def __init__(self, run: Run, template: str, pruned: bool) -> None:
        if pruned and not template:
            raise ValueError("prune_template goes with a template")
        self._run, self._template, self._pruned = run, template, pruned
        self.written: list[dict[str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._template)

    def path_for(self, fields: Mapping[str, float]) -> str:
        name = self._template.format(**fields)
        return name if os.path.dirname(name) else os.path.join(self._run.path, name)

    def record(self, step: int, fields: Mapping[str, float]) -> None:
        if self._pruned:
            self.written = [one for one in self.written if self.path_for(one["fields"]) != self.path_for(fields)]
            self.written.append({"step": step, "template": self._template, "fields": dict(fields)})

    def state(self) -> dict[str, Any]:
        return {STATE_KEY: self.written} if self._pruned else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._pruned:
            self.written = [one for one in state.get(STATE_KEY, ()) if one["template"] == self._template]

    def prune(self, remove: Callable[[str], None]) -> None:
        """A file that is newer than every step stays: its save may be under way."""
        if not self.written or self._run.rank != 0:
            return
        steps = {entry.step for entry in self._run.history() if entry.state != "removed"}
        due = [one for one in self.written if one["step"] not in steps and one["step"] < max(steps, default=0)]
        for one in due:
            remove(self.path_for(one["fields"]))
            self.written.remove(one)
