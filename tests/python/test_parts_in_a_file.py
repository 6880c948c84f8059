"""The models inside one file come out under the names that their frameworks load."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import cli, refused
from torch import nn
from torch.optim.swa_utils import AveragedModel

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")


class Network(nn.Module):
    """Has buffers, and a tied weight."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(5, 3)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.norm(torch.randn(4, 3))


def exported(state, **options):
    torch.save(state, "in.pt")
    tk.convert("in.pt", "out.safetensors", force=True, **options)
    return load_file("out.safetensors")


def assert_loads_as(weights, expected):
    fresh = Network(99)
    fresh.load_state_dict(weights, strict=True)
    torch.testing.assert_close(fresh.state_dict(), expected.state_dict(), rtol=0, atol=0)


def prefixed(prefix, module):
    return OrderedDict((prefix + name, tensor) for name, tensor in module.state_dict().items())


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = copy.deepcopy(model)
    wrapped.head = checkpoint_wrapper(wrapped.head)
    return {**dict(wrapped.named_parameters(remove_duplicate=False)), **dict(wrapped.named_buffers())}


WRAPPED = {
    "DataParallel": lambda model: nn.DataParallel(model).state_dict(),
    "compiled": lambda model: torch.compile(model, backend="eager").state_dict(),
    "both": lambda model: torch.compile(nn.DataParallel(model), backend="eager").state_dict(),
    "checkpointed": checkpointed,
    "AveragedModel": lambda model: AveragedModel(model).state_dict(),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"model": state, "epoch": 1}])
def test_model_only_removes_wrappers(wrapper, nest):
    assert_loads_as(exported(nest(WRAPPED[wrapper](Network(1))), model_only=True), Network(1))


def test_a_layer_that_is_named_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    model.load_state_dict(exported({"model": model.state_dict()}, model_only=True))


def test_extra_state_loses_its_wrappers_too():
    torch.save({"model": {"module.fc.weight": torch.ones(2), "module.fc._extra_state": {"k": 1}}}, "in.pt")
    cli("convert", "in.pt", "out.pt", "--model-only")
    assert list(torch.load("out.pt")) == ["fc.weight", "fc._extra_state"]


def counters(**values):
    return {name: torch.tensor(value) for name, value in values.items()}


WHOLE_COPIES = {
    "timm": lambda model, average: average.state_dict(),
    "AveragedModel": lambda model, average: AveragedModel(average).state_dict(),
    "mmengine": lambda model, average: counters(steps=3) | prefixed("module.", average),
    "nested": lambda model, average: {"module": average.state_dict(), "updates": 3},
    "ema_pytorch": lambda model, average: (
        counters(initted=True, step=3) | prefixed("online_model.", model) | prefixed("ema_model.", average)
    ),
}


@pytest.mark.parametrize("layout", WHOLE_COPIES)
@pytest.mark.parametrize("key", ["model", "unet"])
def test_a_model_goes_before_its_moving_average(layout, key):
    model, average = Network(1), Network(2)
    state = {key: model.state_dict(), "ema": WHOLE_COPIES[layout](model, average)}
    assert_loads_as(exported(state, model_only=True), model)
    assert_loads_as(exported(state, part=key), model)
    assert_loads_as(exported(state, part="ema"), average)
    assert_loads_as(exported(state, keep="ema/", model_only=True), average)


PARAMETERS_ONLY = {
    "diffusers": lambda average: {"decay": 0.9, "shadow_params": [p.detach() for p in average.parameters()]},
    "torch_ema": lambda average: {
        "shadow_params": [p.detach() for p in average.parameters()],
        "collected_params": [torch.zeros_like(p) for p in average.parameters()],
    },
    "by name": lambda average: {name: p.detach() for name, p in average.named_parameters()},
}


@pytest.mark.parametrize("layout", PARAMETERS_ONLY)
@pytest.mark.parametrize("options", [{"part": "ema"}, {"keep": "ema/", "model_only": True}])
def test_an_average_of_parameters_gets_its_models_names_buffers_and_ties(layout, options):
    model, average = Network(1), Network(2)
    state = {"unet": nn.DataParallel(model).state_dict(), "ema": PARAMETERS_ONLY[layout](average)}
    expected = Network(1)
    for ours, theirs in zip(expected.parameters(), average.parameters(), strict=True):
        ours.data.copy_(theirs)
    assert_loads_as(exported(state, **options), expected)
    assert_loads_as(exported(state, model_only=True), model)


def test_a_list_of_parameters_is_refused_unless_one_pairing_fits():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    # One of the layers was frozen, and nothing says which.
    shadow = {"shadow_params": [p.detach().clone() for p in model[1].parameters()]}
    with pytest.raises(tk.Error, match='not certain which of those in "model"'):
        exported({"model": model.state_dict(), "ema": shadow}, part="ema")
    assert exported({"model": model.state_dict(), "ema": shadow}, model_only=True).keys() == model.state_dict().keys()
    torch.save(shadow, "alone.pt")
    assert "without names" in refused("convert", "alone.pt", "x.safetensors", "--model-only")


def test_an_unknown_part_is_refused_with_the_list_of_parts():
    state = {"a_critic": nn.Linear(2, 1).state_dict(), "model": Network(1).state_dict()}
    with pytest.raises(tk.Error, match='one of "model", "a_critic"'):
        exported(state, part="ema")
    with pytest.raises(tk.Error, match="one flat model"):
        exported(Network(1).state_dict(), part="ema")


def test_the_parts_of_a_run_are_averaged_apart():
    with tk.Run("run") as run:
        for step in (1, 2):
            run.save(step, {"generator": Network(step), "critic": nn.Linear(2, 1)})
    tk.average("run", "mean.safetensors", last=2, part="generator")
    model = Network(9)
    model.load_state_dict(load_file("mean.safetensors"))
    torch.testing.assert_close(model.head.bias, (Network(1).head.bias + Network(2).head.bias) / 2)


def test_a_wrapped_model_is_still_restored_from_its_own_file():
    saved = AveragedModel(Network(1))
    saved.update_parameters(Network(1))
    torch.save(saved.state_dict(), "swa.pt")
    live = AveragedModel(Network(2))
    tk.restore(live, "swa.pt")
    torch.testing.assert_close(live.state_dict(), saved.state_dict())


@pytest.mark.frameworks
def test_a_flax_average_takes_the_place_of_the_parameters():
    from flax import serialization

    def variables(value):
        return {"Dense_0": {"kernel": np.full((2, 2), value, np.float32)}}

    stats = {"BatchNorm_0": {"mean": np.ones(2, np.float32)}}
    tk.save({"params": variables(1), "ema_params": variables(2), "batch_stats": stats}, "in.msgpack")
    for options, value in (({"part": "ema_params"}, 2), ({"model_only": True}, 1)):
        tk.convert("in.msgpack", "out.msgpack", force=True, **options)
        with open("out.msgpack", "rb") as file:
            found = serialization.msgpack_restore(file.read())
        np.testing.assert_equal(found, {"params": variables(value), "batch_stats": stats})


@pytest.mark.frameworks
def test_one_object_of_a_tensorflow_checkpoint_is_restored_under_its_key():
    import keras
    import tensorflow as tf

    def network(width):
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(width)])

    generator, fresh = network(3), network(3)
    tf.train.Checkpoint(generator=generator, critic=network(1)).write("both")
    written = tk.convert("both", "one", part="generator")
    assert all(name.startswith("generator/") for name, tensor in tk.open(written).items() if tensor.role == "model")
    tf.train.Checkpoint(generator=fresh).read(written.path).expect_partial()
    np.testing.assert_equal(fresh.get_weights(), generator.get_weights())
