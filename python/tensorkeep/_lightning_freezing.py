"""Which layers the hooks of a Lightning training have frozen or thawed."""

from collections.abc import Iterator, Mapping
from typing import Any


class Freezing:
    """Make it before the hooks run. What the script sets is left to it, as a later stage may set it otherwise."""

    def __init__(self, module: Any) -> None:
        self._module = module
        # Not by name, as pruning renames a parameter.
        self._at_start = {(id(holder), switch): getattr(holder, switch) for _, holder, switch in self._switches()}
        self._restored: set[str] = set()

    def _switches(self) -> Iterator[tuple[str, Any, str]]:
        """What freezing a layer turns off: each one's path, its holder and its attribute."""
        for name, parameter in self._module.named_parameters():
            yield f"{name}.requires_grad", parameter, "requires_grad"
        for name, module in self._module.named_modules():
            for switch in ("training", "track_running_stats"):
                if hasattr(module, switch):
                    yield f"{name}.{switch}".lstrip("."), module, switch

    def capture(self) -> dict[str, list[str]]:
        return {
            "switched_off": [name for name, holder, switch in self._switches() if not getattr(holder, switch)],
            "switched_by_hooks": [
                name
                for name, holder, switch in self._switches()
                if name in self._restored or getattr(holder, switch) != self._at_start.get((id(holder), switch))
            ],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Of a step that does not say which the hooks switched, all are taken."""
        different = self.switched_otherwise(saved)
        self._restored = set(saved.get("switched_by_hooks", different))
        for name, holder, switch in self._switches():
            if name in different and name in self._restored:
                setattr(holder, switch, not getattr(holder, switch))

    def switched_otherwise(self, saved: Mapping[str, Any]) -> set[str]:
        off = set(saved["switched_off"])
        return {name for name, holder, switch in self._switches() if getattr(holder, switch) == (name in off)}
