"""The files that a callback writes beside its run's steps, named by a template."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ._run import Run

#: Where a step keeps `TemplateFiles.written`.
STATE_KEY = "template_files"


class TemplateFiles:
    """Names the files, and if they are `pruned`, removes each once the run has removed the step that it is of.

    Attributes:
        written: The step and the fields of each file that is yet to be removed. No path is taken from a checkpoint.
    """

    def __init__(self, run: Run, template: str, pruned: bool) -> None:
        if pruned and not template:
            raise ValueError("prune_template goes with a template")
        self._run, self._template, self._pruned = run, template, pruned
        # A copy of the run leaves alone the files that the original has outside itself.
        self._owner = os.path.abspath(template) + os.pathsep + run.path if os.path.dirname(template) else template
        self.written: list[dict[str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._template)

    def path_for(self, fields: Mapping[str, float]) -> str:
        name = self._template.format(**fields)
        return name if os.path.dirname(name) else os.path.join(self._run.path, name)

    def record(self, step: int, fields: Mapping[str, float]) -> None:
        if self._pruned:
            self.written = [one for one in self.written if self.path_for(one["fields"]) != self.path_for(fields)]
            self.written.append({"step": step, "owner": self._owner, "fields": dict(fields)})

    def state(self) -> dict[str, Any]:
        return {STATE_KEY: self.written} if self._pruned else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._pruned:
            self.written = [one for one in state.get(STATE_KEY, ()) if one["owner"] == self._owner]

    def prune(self, remove: Callable[[str], None]) -> None:
        """The file of an epoch that was not saved stays: it is the only copy of its weights."""
        if not self.written or self._run.rank != 0:
            return
        history = self._run.history()
        removed = {entry.step for entry in history} - {entry.step for entry in history if entry.state != "removed"}
        due = [one for one in self.written if one["step"] in removed]
        for one in due:
            remove(self.path_for(one["fields"]))
            self.written.remove(one)
