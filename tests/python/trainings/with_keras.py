"""Four epochs of six steps, with dropout and shuffling."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tensorkeep as tk

X, Y = np.random.default_rng(0).normal(size=(2, 24, 4)).astype("f")


def train(job, library, as_dataset=False, is_built=True):
    class Steps(library.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.done = 6 * epoch

        def on_train_batch_begin(self, batch, logs=None):
            job.begin_step(self.done + batch + 1)

    library.utils.set_random_seed(0)
    layers = library.layers
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(4)]
    model = library.Sequential([library.Input((4,))] * is_built + hidden)
    model.compile("adam", "mse")
    # tf-keras's dropout draws other numbers with our callback than without.
    run = job.run or (library is tf_keras and tk.Run("other"))
    callbacks = [Steps(), *([tk.keras.Checkpoint(run)] if run else [])]
    data = (tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).batch(4),) if as_dataset else (X, Y, 4)
    model.fit(*data, epochs=4, verbose=0, callbacks=callbacks, validation_data=(X, Y))
    job.finish({str(number): weight for number, weight in enumerate(model.get_weights())})


def keras_3(job):
    train(job, keras, is_built=False)


def keras_3_dataset(job):
    train(job, keras, as_dataset=True)


def keras_2(job):
    train(job, tf_keras)


def keras_2_dataset(job):
    train(job, tf_keras, as_dataset=True)
