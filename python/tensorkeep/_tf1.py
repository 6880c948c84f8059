"""Variables of a TensorFlow 1 graph, whose values live in a session."""

import sys
from typing import Any

from ._errors import Error
from ._loaded import is_instance


def is_in_graph(value: Any) -> bool:
    if not is_instance(value, "tensorflow", "Variable"):
        return False
    # Those that were made eagerly have no initializer to run.
    return is_instance(getattr(value, "initializer", None), "tensorflow", "Operation", "Tensor")


def session_of(variable: Any) -> Any:
    session = sys.modules["tensorflow"].compat.v1.get_default_session()
    if session is None or session.graph is not variable.graph:
        raise Error(
            f"the variable {variable.name!r} is of a TensorFlow 1 graph, which has no default session\n"
            "  hint: call this within `with session.as_default():`"
        )
    return session


def read(variable: Any) -> Any:
    return session_of(variable).run(variable)


def assign(variable: Any, values: Any) -> None:
    """Through its initializer, so that nothing is added to the graph, which may be finalized."""
    # `init_from_checkpoint` leaves the operation's output there.
    initializer = getattr(variable.initializer, "op", variable.initializer)
    session_of(variable).run(initializer, {initializer.inputs[1]: values})
