"""States that take more than copying tensors back: optimizers, subclasses, JAX's types, TensorFlow 1 graphs."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, refused
from torch import nn

import tensorkeep as tk


def save(state, step=1):
    with tk.Run("run") as run:
        run.save(step, state)
    return run


def layers(order, groups=None):
    model = nn.ModuleDict({name: nn.Linear(2, 1, bias=False) for name in order})
    parameters = [{"params": [model[name].weight for name in group]} for group in groups or [order]]
    return {"model": model, "optimizer": torch.optim.Adam(parameters)}


def stepped(state):
    sum(ord(name) * layer.weight.sum() for name, layer in state["model"].items()).backward()
    state["optimizer"].step()
    return state


def moments(state):
    return {name: state["optimizer"].state[one]["exp_avg"] for name, one in state["model"].named_parameters()}


@pytest.mark.parametrize("seed", range(5))
def test_an_optimizers_state_follows_the_parameters_names(seed):
    order = np.random.default_rng(seed).permutation(list("abcde")).tolist()
    saved, live = stepped(layers("abcde")), layers(order)
    save(saved).restore(live)
    assert_same(moments(live), moments(saved))
    assert "param_names" not in live["optimizer"].param_groups[0]
    # It is still a state dict that PyTorch takes.
    layers("abcde")["optimizer"].load_state_dict(tk.load("run", "torch")["optimizer"])


def test_a_parameter_in_another_group_is_a_misfit():
    with pytest.raises(tk.MismatchError, match=r"model/b\.weight is in group 1 in the checkpoint, but in group 0"):
        save(stepped(layers("ab", ["a", "b"]))).restore(layers("ab", ["b", "a"]))


def test_the_names_in_pytorchs_own_state_dict_count_too():
    def named(order):
        state = layers(order)
        return {**state, "optimizer": torch.optim.Adam(state["model"].named_parameters())}

    saved, live = stepped(named("ab")), named("ba")
    torch.save({key: part.state_dict() for key, part in saved.items()}, "a.pt")
    tk.restore(live, "a.pt")
    assert_same(moments(live), moments(saved))


@pytest.mark.frameworks
def test_a_schedule_free_model_is_saved_as_it_is_evaluated():
    import schedulefree

    model = nn.Linear(2, 1)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.1)
    optimizer.train()
    for _ in range(3):
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
    training = copy.deepcopy(model.state_dict())
    with tk.Run("run") as run:
        run.save(1, {"model": model, "optimizer": optimizer}, {"loss": 1})
    assert_same(model.state_dict(), training)
    optimizer.eval()
    evaluated = copy.deepcopy(model.state_dict())
    assert_same(tk.load("run")["model"], evaluated)
    run.restore({"model": model, "optimizer": optimizer})
    assert_same(model.state_dict(), training)
    run.restore({"model": model, "optimizer": optimizer}, best=True)
    optimizer.eval()
    assert_same(model.state_dict(), evaluated)


@pytest.mark.frameworks
def test_quantised_weights_come_back_and_are_not_averaged():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def quantised(seed):
        torch.manual_seed(seed)
        quantize_(model := nn.Sequential(nn.Linear(32, 32)), Int8WeightOnlyConfig())
        return model

    save(quantised(2))
    save(saved := quantised(0), 2).restore(live := quantised(1))
    assert torch.equal(live(torch.ones(1, 32)), saved(torch.ones(1, 32)))
    assert "subclass" in refused("average", "run", "--last", 2, "-o", "mean.safetensors")
    with pytest.raises(tk.MismatchError):
        tk.restore(nn.Sequential(nn.Linear(32, 32)), "run")


@pytest.mark.frameworks
def test_an_optimizer_of_eight_bits_goes_on_exactly():
    from torchao.optim import AdamW8bit

    def new(seed):
        torch.manual_seed(seed)
        return {"model": (model := nn.Linear(64, 64)), "optimizer": AdamW8bit(model.parameters())}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(64)).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()
        return state["model"].state_dict()

    saved, live = new(0), new(1)
    step(saved)
    save(saved).restore(live)
    assert_same(step(live), step(saved))


@pytest.mark.frameworks
def test_a_subclass_that_only_wraps_its_values_is_a_plain_weight():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def wrapped(seed):
        torch.manual_seed(seed)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return convert_to_float8_training(nn.Sequential(nn.Linear(16, 16)), config=config)

    save(saved := wrapped(0)).restore(live := wrapped(1))
    assert torch.equal(live[0].weight._tensor, saved[0].weight._tensor)
    assert torch.equal(tk.load("run", "torch")["model"]["0.weight"], saved[0].weight._tensor)


@pytest.mark.frameworks
def test_jax_keeps_its_types():
    import jax
    import jax.numpy as jnp
    import optax

    @jax.tree_util.register_pytree_node_class
    class Pair:
        def __init__(self, *parts):
            self.parts = parts

        def tree_flatten(self):
            return self.parts, None

        @classmethod
        def tree_unflatten(cls, _, parts):
            return cls(*parts)

    def new(value, **more):
        params = {"w": jnp.full(2, value), "b": jnp.full(2, value)}
        rule = optax.chain(optax.masked(optax.adam(0.1), {"w": True, "b": False}), optax.sgd(0.1))
        return {"opt": rule.init(params), "pair": Pair(params, jnp.asarray(value)), **more}

    saved = new(1.0, count=jnp.asarray(3), strong=jnp.float32(1))
    live = new(2.0, count=0, strong=jnp.asarray(0.0))
    save(saved).restore(live)
    assert jax.tree.structure(live) == jax.tree.structure(saved)
    for ours, theirs in zip(jax.tree.leaves(live), jax.tree.leaves(saved), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs) and (ours == theirs).all()


@pytest.mark.frameworks
def test_a_tensorflow_1_graph_goes_through_its_default_session():
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        state = {
            kind: tf.get_variable(kind, initializer=[1.0, 2.0], use_resource=kind == "new") for kind in ("new", "old")
        }
        start, move = tf.global_variables_initializer(), [variable.assign_add([5, 5]) for variable in state.values()]
        graph.finalize()
        with tf.Session() as session:
            session.run(start)
            session.run(move)
            run = save(state)
            session.run(start)
            assert run.restore(state) == 1
            assert_same(session.run(state), dict.fromkeys(state, np.float32([6, 7])))
        with pytest.raises(tk.Error, match="no default session"):
            run.restore(state)


@pytest.mark.frameworks
def test_a_configuration_keeps_its_kind():
    from omegaconf import OmegaConf

    save({"settings": OmegaConf.create({"sizes": [1, 2], "width": "${sizes.1}"})}).restore(
        live := {"settings": OmegaConf.create({})}
    )
    assert live["settings"].width == 2


def test_a_run_can_be_sent_to_another_process():
    with pickle.loads(pickle.dumps(tk.Run("run", keep_last=1, files={"a.txt": b"a"}))) as run:
        for step in (1, 2):
            run.save(step, {"w": np.ones(1)})
    assert [entry.state for entry in run.history()] == ["removed", "complete"]


def test_a_lazy_layer_takes_the_saved_shape():
    saved, live = nn.LazyLinear(1), nn.LazyLinear(1)
    with tk.Checkpointer("run", {"model": saved}) as saver:
        expected = saved(torch.ones(3))
        saver.end_step()
    tk.Checkpointer("run", {"model": live}).close()
    assert torch.equal(live(torch.ones(3)), expected)


def test_a_frozen_dataclass_keeps_its_functions_and_needs_no_constructor():
    @dataclasses.dataclass(frozen=True, init=False)
    class Layer:
        steps: int
        activation: object

        def __init__(self, seed):
            vars(self).update(steps=seed, activation=np.tanh)

    save({"layer": Layer(1)}).restore(live := {"layer": Layer(2)})
    assert live["layer"] == Layer(1)


@pytest.mark.frameworks
def test_an_nnx_model_takes_its_average_and_its_export():
    import jax
    from flax import nnx

    def new(seed):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(seed))
        model.extras = nnx.Variable({"scale": jax.numpy.full(1, float(seed))})
        return model

    with tk.Run("run", metric="loss") as run:
        for step in (1, 3):
            run.save(step, {"model": new(step), "key": jax.random.key(step)}, {"loss": step})
    run.restore({"model": (first := new(0))}, best=2)
    tk.average(run, "mean.msgpack", best=2)
    tk.restore(second := new(0), "mean.msgpack")
    for model in (first, second):
        assert model.extras.get_value()["scale"] == 2
        np.testing.assert_allclose(model.kernel[...], (new(1).kernel[...] + new(3).kernel[...]) / 2, atol=1e-7)


@pytest.mark.frameworks
def test_a_variable_that_starts_from_a_checkpoint_is_restored_too():
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        variable = tf.get_variable("w", initializer=[1.0], use_resource=False)
        session.run(variable.initializer)
        tf.train.init_from_checkpoint(tf.train.Saver().save(session, "start/model"), {"w": variable})
        save({"w": np.float32([7])}).restore({"w": variable})
        assert session.run(variable) == [7]
