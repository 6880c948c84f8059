"""The variables of Keras 3 and tf-keras models and optimizers, and of TensorFlow modules."""

import re
from collections import Counter
from typing import Any

from ._arrays import is_variable
from ._loaded import is_instance

_LIBRARIES = ("keras", "tf_keras")

#: For each object: its children, by attribute name and number, and its own name if it is a variable.
ObjectGraph = list[tuple[list[tuple[str, int]], list[str]]]


def is_layer(value: object) -> bool:
    return any(is_instance(value, f"{library}.layers", "Layer") for library in _LIBRARIES) and not _is_metric(value)


def _is_metric(value: object) -> bool:
    return any(is_instance(value, f"{library}.metrics", "Metric") for library in _LIBRARIES)


def is_optimizer(value: object) -> bool:
    places = ("keras.optimizers", "tf_keras.optimizers", "tf_keras.optimizers.legacy")
    return any(is_instance(value, place, "Optimizer") for place in places)


def is_model(value: object) -> bool:
    return is_layer(value) or (is_instance(value, "tensorflow", "Module") and not is_optimizer(value))


def variables_of(value: Any) -> dict[str, Any] | None:
    """Its variables, by names that are the same each time the model is built; None if it is none of these things."""
    if is_optimizer(value):
        variables = value.variables if isinstance(value.variables, list) else value.variables()
        named = {str(number): variable for number, variable in enumerate(variables)}
        # tf-keras leaves this one out, though callbacks change it.
        rate = getattr(value, "_learning_rate", None)
        return (
            {**named, "learning_rate": rate} if is_variable(rate) and all(rate is not v for v in variables) else named
        )
    if is_layer(value):
        if hasattr(value, "jax_state_sync"):
            value.jax_state_sync()
        found: dict[str, Any] = {}
        _add_layer(value, "", found, set())
        return found
    if is_model(value):
        return {"/".join(map(str, path)): v for path, v in value._flatten(predicate=is_variable, with_path=True)}
    return None


def _sublayers(layer: Any) -> list[Any]:
    return [inner for inner in layer._flatten_layers(include_self=False, recursive=False) if is_layer(inner)]


def _add_layer(layer: Any, prefix: str, found: dict[str, Any], seen: set[int]) -> None:
    # Keras numbers layers across the process: the first Dense of a second model may be "dense_7".
    uses: Counter[str] = Counter()

    def unique(stem: str) -> str:
        uses[stem] += 1
        return stem if uses[stem] == 1 else f"{stem}_{uses[stem] - 1}"

    for inner in _sublayers(layer):
        stem = re.sub(r"_\d+$", "", inner.name)
        automatic = stem.replace("_", "").endswith(type(inner).__name__.lower().replace("_", ""))
        _add_layer(inner, f"{prefix}{unique(stem if automatic else inner.name)}/", found, seen)
    metrics = {id(variable) for metric in getattr(layer, "metrics", ()) for variable in metric.variables}
    for variable in layer.variables:
        if id(variable) not in seen and id(variable) not in metrics:
            seen.add(id(variable))
            name = variable.name.rpartition("/")[2].partition(":")[0]
            found[prefix + unique(re.sub(r"^(variable|Variable)_\d+$", r"\1", name))] = variable


def object_graph(model: Any, variables: dict[str, Any]) -> ObjectGraph:
    """How the model holds its variables, spelled as TensorFlow's object-based checkpoints of any Keras spell it."""
    names = {id(variable): name for name, variable in variables.items()}
    objects, numbers = [model], {id(model): 0}
    graph: ObjectGraph = []
    for value in objects:
        edges = []
        for name, child in _attributes(value):
            if is_variable(child) or is_model(child) or isinstance(child, list | tuple | dict):
                if numbers.setdefault(id(child), len(objects)) == len(objects):
                    objects.append(child)
                edges.append((name, numbers[id(child)]))
        graph.append((edges, [names[id(value)]] if id(value) in names else []))
    return graph


def _attributes(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(str(number), item) for number, item in enumerate(value)]
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if isinstance(key, str)]
    if is_variable(value):
        return []
    attributes = [(name, child) for name, child in vars(value).items() if not name.startswith(("_self_", "_obj_"))]
    if is_layer(value):
        with_weights = [inner for inner in _sublayers(value) if inner.weights]
        attributes += [(f"layer_with_weights-{number}", inner) for number, inner in enumerate(with_weights)]
        attributes += [("variables", value.weights), ("trainable_variables", value.trainable_weights)]
    return attributes
