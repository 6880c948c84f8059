import os

import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorkeep as tk

ROWS = np.random.default_rng(0).normal(size=(24, 4)).astype("f")


def loop(job, state, step):
    """`step` changes the state, and the order of the rows follows from the epoch."""
    saver = job.run and tk.Checkpointer(job.run, state, every_steps=2, every_epochs=1)
    for number in range(saver.step if saver else 0, 24):
        job.begin_step(number + 1)
        step(ROWS[np.random.default_rng(number // 6).permutation(24).reshape(6, 4)[number % 6]])
        if saver:
            saver.end_step()
            number % 6 == 5 and saver.end_epoch()
    saver and saver.close()


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)])
        self.drop, self.out = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, rows):
        return self.out(self.drop(self.layers[1](self.layers[0](rows))))


def flax_nnx(job):
    model = Network(nnx.Rngs(0))
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 24)))
    optimizer = nnx.Optimizer(model, optax.MultiSteps(rule, 3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, rows):
        optimizer.update(model, nnx.grad(lambda model: ((model(rows) - rows) ** 2).mean())(model))

    loop(job, {"model": model, "optimizer": optimizer}, lambda rows: step(model, optimizer, rows))
    job.finish(dict(enumerate_by_name(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))))


def enumerate_by_name(tree):
    return ((jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(tree))


def across_hosts(job):
    """Two hosts of two devices each. A host's shards of the kernel are not neighbours."""
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    jax.distributed.initialize(
        address, 2, job.rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("host", "local"))

    def placed(values, *axes):
        return jax.make_array_from_callback(values.shape, NamedSharding(mesh, PartitionSpec(*axes)), values.__getitem__)

    params = {"kernel": placed(ROWS[:4], None, ("local", "host")), "bias": placed(ROWS[4], "local")}
    state = {"train": TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.01))}

    @jax.jit
    def update(train, rows):
        gradients = jax.grad(lambda p: ((rows @ p["kernel"] + p["bias"] - rows) ** 2).mean())(train.params)
        return train.apply_gradients(grads=gradients)

    def step(rows):
        state["train"] = jax.block_until_ready(update(state["train"], rows))

    loop(job, state, step)
    job.finish({name: [shard.data for shard in one.addressable_shards] for name, one in state["train"].params.items()})
    jax.distributed.shutdown()
