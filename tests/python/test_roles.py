"""Which tensors count as the model's, and what a written file must be for its framework to take it."""

from collections import OrderedDict

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from safetensors.numpy import load_file, save_file
from support import cli

import tensorkeep as tk


def full(value, *shape):
    return torch.full(shape or (2,), float(value))


def weights(value, **shapes):
    return OrderedDict((f"{name}.weight", full(value, *shape)) for name, shape in (shapes or {"fc": (2,)}).items())


def roles(path):
    return {name: tensor.role for name, tensor in tk.open(path).items()}


def averaged(make, output="mean.pt"):
    """The first element of each tensor in the average of make(1) and make(3)."""
    for value in (1, 3):
        torch.save(make(value), f"{value}.pt")
    cli("average", "1.pt", "3.pt", "-o", output)
    return {name: tensor.numpy().flat[0] for name, tensor in tk.open(output).items()}


@pytest.mark.parametrize("suffix", ["msgpack", "pt"])
def test_old_flax_keeps_its_parameters_under_the_optimizer(suffix):
    for value in (1, 3):
        array = np.full(2, value, np.float32)
        optimizer = {"target": {"kernel": array}, "state": {"momentum": array.copy()}}
        tk.save({"optimizer": optimizer, "model_state": {"mean": array.copy()}}, f"{value}.{suffix}")
    cli("average", f"1.{suffix}", f"3.{suffix}", "-o", f"mean.{suffix}")
    mean = tk.load(f"mean.{suffix}")["optimizer"]
    assert (mean["target"]["kernel"][0], mean["state"]["momentum"][0]) == (2, 3)


@pytest.mark.parametrize("shapes", [{"a": (4, 4)}, {"a": (3, 4), "b": (4,)}])
def test_another_network_with_the_same_names_is_no_copy(shapes):
    result = averaged(
        lambda v: {"model": weights(v, a=(4, 4), b=(4,)), "classifier": weights(v, **shapes)}, "mean.safetensors"
    )
    assert result == dict.fromkeys(["a.weight", "b.weight", *(f"classifier/{name}.weight" for name in shapes)], 2)


def test_a_moving_average_is_a_copy_without_buffers_or_names():
    def make(v):
        model = OrderedDict(weights(v), **{"norm.running_var": full(v)})
        swa = {"module.fc.weight": full(9), "n_averaged": torch.tensor(v)}
        return {"model": model, "swa": swa, "ema": {"decay": 0.9, "shadow_params": [full(9)]}}

    assert averaged(make, "mean.safetensors") == {"fc.weight": 2, "norm.running_var": 2}


@pytest.mark.parametrize("name", ["step", "global_step"])
@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"state_dict": state}])
def test_a_counter_inside_a_state_dict_stays(name, wrap):
    result = averaged(lambda v: wrap(OrderedDict(weights(v), **{name: torch.tensor(v)})), "mean.safetensors")
    assert result == {"fc.weight": 2, name: 3}


def test_a_tensor_that_is_tied_to_a_weight_follows_it():
    def make(v):
        model = weights(v)
        return {"model": model, "embedding": model["fc.weight"]}

    assert averaged(make) == {"model/fc.weight": 2, "embedding": 2}
    mean = torch.load("mean.pt")
    assert mean["embedding"].data_ptr() == mean["model"]["fc.weight"].data_ptr()


def test_weights_beside_the_model_are_averaged():
    def make(v):
        return {
            "model": weights(v),
            "head": {"W": full(v), "b": full(v)},
            "ema": {"decay": 0.9, "shadow_params": [full(v)]},
            "model_opt": weights(v),
            "flow_opt": {"m": [full(v)]},
            "best": {"loss": torch.tensor(float(v))},
            "history": {"loss": full(v, v)},
        }

    means = ["model/fc.weight", "head/W", "head/b", "ema/shadow_params/0", "model_opt/fc.weight"]
    assert averaged(make) == dict.fromkeys(means, 2) | dict.fromkeys(["flow_opt/m/0", "best/loss", "history/loss"], 3)


@pytest.mark.parametrize("key", ["generator", "model"])
def test_numpy_arrays_beside_weights_are_records(key):
    result = averaged(lambda v: {key: weights(v), "losses": np.full(v, v, "f"), "seen": {"x": np.full(v, v, "f")}})
    assert result == {f"{key}/fc.weight": 2, "losses": 3, "seen/x": 3}


def test_parameters_and_networks_beside_the_model_are_averaged():
    def make(v):
        model = weights(v)
        return {
            "model": model,
            "alias": torch.nn.Parameter(model["fc.weight"]),
            "centres": torch.nn.Parameter(full(v, 2, 2)),
            "temperature": torch.nn.Parameter(torch.tensor(float(v))),
            "up_scaler": OrderedDict(weights(v), **{"norm.running_var": full(v)}),
            "grad_scaler": OrderedDict(scale=full(v)),
        }

    kept = ["fc.weight", "centres", "temperature", "up_scaler/fc.weight", "up_scaler/norm.running_var"]
    assert averaged(make, "mean.safetensors") == dict.fromkeys(kept, 2)


def test_roles_of_flat_names():
    model = """up_scaler/conv/kernel opt_flow/conv1/weights flow_opt/conv/kernel training/dense/kernel
        optimizer_net.fc.weight optimizer/_trainable_variables/0/.ATTRIBUTES/VARIABLE_VALUE"""
    optimizer = """opt/m opt_g/m D_opt/m gen_opt_state/0/mu training/Adam/dense/kernel/m training/Adam/beta_1
        Adam/dense/kernel/v w/AdamWeightDecay w/AdamWeightDecay_1 w/adafactor_vr w/Momentum w/RMSProp_1
        current_loss_scale optimizer.state.0.exp_avg agent/_optimizer/iter/.ATTRIBUTES/VARIABLE_VALUE"""
    expected = dict.fromkeys(model.split(), "model") | dict.fromkeys(optimizer.split(), "optimizer")
    save_file({name: np.ones(2, np.float32) for name in expected}, "a.safetensors")
    assert roles("a.safetensors") == expected


def test_model_only_keeps_extra_state_and_says_what_it_drops():
    state = OrderedDict(weights(1), **{"fc._extra_state": {"k": 1}})
    torch.save({"state_dict": state, "epoch": 3, "cfg": {"width": 4}}, "a.pt")
    assert tk.convert("a.pt", "b.pt", model_only=True).account == [
        ("left out as training state", "value", ["epoch", "cfg"])
    ]
    result = torch.load("b.pt", weights_only=True)
    assert list(result) == list(state) and result["fc._extra_state"] == {"k": 1}
    cli("convert", "a.pt", "b.safetensors", "--model-only")
    assert list(load_file("b.safetensors")) == ["fc.weight"]
    assert "_extra_state" in cli("convert", "a.pt", "c.pt", "--model-only", "--rename", "fc=out").stderr


def test_a_keras_model_with_optimizers_and_metrics_of_its_own():
    model = ["generator/layers/dense/vars/0", "layers/my_optimizer/vars/0", "object_tracker/vars/0"]
    optimizer = ["d_optimizer/vars/2", "optimizer_g/vars/2"]
    other = ["d_loss_metric/vars/0", "loss_tracker/vars/0"]
    with h5py.File("gan.weights.h5", "w") as file:
        file.update({name: np.ones(() if name in other else 2, np.float32) for name in model + optimizer + other})
    groups = {"model": model, "optimizer": optimizer, "other": other}
    assert roles("gan.weights.h5") == {name: role for role, names in groups.items() for name in names}
    cli("convert", "gan.weights.h5", "small.weights.h5", "--model-only")
    with h5py.File("small.weights.h5") as file:
        assert sorted(file) == ["generator", "layers", "object_tracker"]


@pytest.mark.frameworks
def test_a_scheduled_optimizer_and_a_replay_buffer_are_not_the_model():
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 10))
    optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model, opt=optimizer, replay_buffer=tf.Variable(tf.zeros(7))).write("ckpt")
    found = [(tuple(tensor.shape), tensor.role) for tensor in tk.open("ckpt").values()]
    assert sorted(shape for shape, role in found if role == "model") == [(2, 3), (3,)]
    assert ((7,), "other") in found


@pytest.mark.frameworks
def test_networks_that_are_named_like_bookkeeping_are_the_model():
    import keras
    import tensorflow as tf

    def network(width):
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(width, use_bias=False)])

    flow = tf.Module()
    flow.step, flow.arc_metric = tf.train.Checkpoint(inner=network(3)), network(4)
    tf.train.Checkpoint(flow=flow, step=tf.Variable(1.0)).write("ckpt")
    assert sorted(tuple(t.shape) for t in tk.open("ckpt").values() if t.role == "model") == [(2, 3), (2, 4)]


@pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")
def test_a_stated_role_holds_in_the_average_and_in_the_model():
    for value in (1, 3):
        torch.save({"model": weights(value, fc=(2,), aux=(2,)), "centers": full(value)}, f"{value}.pt")

    def first_elements(**options):
        return {name: t.numpy()[0] for name, t in tk.average(["1.pt", "3.pt"], **options).items()}

    assert first_elements()["centers"] == 3
    assert first_elements(role={"centers": "Model"}, model_only=True) == {"fc.weight": 2, "aux.weight": 2, "centers": 2}
    later_wins = [".*=other", "model/fc=model"]
    assert first_elements(role=later_wins) == {"model/fc.weight": 2, "model/aux.weight": 3, "centers": 3}
    assert first_elements(role=later_wins, part="model") == {"fc.weight": 2}
    with pytest.raises(tk.Error, match="model, optimizer or other"):
        first_elements(role={"centers": "weights"})


@pytest.mark.frameworks
def test_a_run_records_the_roles_of_objects_under_any_keys():
    import keras

    network = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(network.parameters(), lr=torch.tensor(0.1))
    adam = keras.optimizers.Adam()
    adam.build([keras.Variable(np.ones(2, np.float32))])
    state = {"metrics": network, "decay": torch.optim.lr_scheduler.StepLR(optimizer, 1), "dice": torch.Generator()}
    with tk.Run("run") as run:
        run.save(1, {"learner": state, "scheduler": network, "adam": adam})
    found = {}
    for name, role in roles("run").items():
        found.setdefault(name.removeprefix("learner/").split("/")[0], set()).add(role)
    del found["tensorkeep_rng_state"]
    models = {"metrics": {"model"}, "scheduler": {"model"}}
    assert found == models | {"decay": {"other"}, "dice": {"other"}, "adam": {"optimizer"}}


@pytest.mark.parametrize(
    "state",
    [
        {"optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg": full(1)},
        {"chained_1.optimizer.distributed.dp_group_idx_0.param": full(1)},
        {"train_state": {"step": torch.tensor(1), "ntokens_seen": torch.tensor(9)}},
        {"train_state.step": torch.tensor(1)},
    ],
)
def test_the_state_of_megatron_and_torchtitan_is_not_the_model(state):
    torch.distributed.checkpoint.save({"norm.weight": full(1), **state}, checkpoint_id="saved", no_dist=True)
    cli("convert", "saved", "model.safetensors", "--model-only")
    assert list(load_file("model.safetensors")) == ["norm.weight"]
