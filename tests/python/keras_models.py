"""Small models that any Keras builds."""

import numpy as np
import tensorflow as tf

import tensorkeep as tk


def randomised(model):
    random = np.random.default_rng(0)
    positive = [("variance" in getattr(w, "path", w.name)) for w in model.weights]
    values = [
        random.uniform(0.5 if p else -0.5, 1 if p else 0.5, w.shape)
        for w, p in zip(model.weights, positive, strict=True)
    ]
    model.set_weights(values)
    return model


def inputs_for(model):
    random = np.random.default_rng(1)
    shapes = [(tuple(size or 6 for size in tensor.shape[1:]), str(tensor.dtype)) for tensor in model.inputs]
    return [
        np.sort(random.integers(0, 5, (3, *shape)))[..., ::-1]
        if "int" in dtype
        else random.normal(size=(3, *shape)).astype("f")
        for shape, dtype in shapes
    ]


def predict(model, inputs):
    return np.asarray(model(inputs if len(inputs) > 1 else inputs[0]))


def dense(keras):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "relu"), keras.layers.Dense(2, "softmax")])


def convolutional(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((12, 12, 2)),
            layers.Rescaling(0.5, 1),
            layers.ZeroPadding2D(1),
            layers.Conv2D(3, 3, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(6),
            layers.DepthwiseConv2D(3, padding="same", activation="swish"),
            layers.SeparableConv2D(4, 3, padding="same"),
            layers.LeakyReLU(0.2),
            layers.SpatialDropout2D(0.5),
            layers.Conv2DTranspose(2, 2, strides=2),
            layers.Cropping2D(1),
            layers.AveragePooling2D(3, padding="same"),
            layers.UpSampling2D(),
            layers.MaxPooling2D(),
            layers.PReLU(shared_axes=[1, 2]),
            layers.Flatten(),
            layers.Dense(3, "gelu"),
        ]
    )


def recurrent(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(5, 4),
            layers.Conv1D(3, 2, dilation_rate=2, padding="same"),
            layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
            layers.LayerNormalization(),
            layers.GRU(3, reset_after=False, return_sequences=True),
            layers.TimeDistributed(layers.Dense(2)),
            layers.SimpleRNN(2, return_sequences=True),
            layers.GlobalAveragePooling1D(),
        ]
    )


def masked(keras):
    words = keras.Input((6,), dtype="int32")
    return keras.Model(words, keras.layers.LSTM(3)(keras.layers.Embedding(5, 4, mask_zero=True)(words)))


def branching(keras):
    layers = keras.layers
    left, right, inner = keras.Input((4,)), keras.Input((4,)), keras.Input((3,))
    shared = layers.Dense(3)
    block = keras.Model(inner, layers.BatchNormalization()(layers.Dense(3, "tanh")(inner)))
    tail = keras.Sequential([keras.Input((6,)), layers.Dense(2)])
    joined = layers.Concatenate()([layers.Add()([shared(left), shared(right)]), block(layers.Dense(3)(left))])
    return keras.Model([left, right], tail(layers.Dropout(0.5)(joined)))


def ctc(keras):
    """As KerasDeepSpeech builds it. Also gives the model that inference uses."""
    layers = keras.layers
    audio = keras.Input((None, 5), name="the_input")
    others = [keras.Input((None,), name=name) for name in ("the_labels", "input_length", "label_length")]
    # Deeper than the rest: removing it changes how Keras 3 numbers the other Dense layers.
    aside = layers.Dense(1)(layers.Dense(1)(layers.Dense(1)(layers.Dense(1)(layers.Dense(1)(audio)))))
    hidden = layers.Bidirectional(layers.GRU(4, return_sequences=True), merge_mode="sum")(layers.Dense(4)(audio))
    scores = layers.Dense(29, "softmax", name="y_pred")(hidden)
    loss = layers.Lambda(lambda parts: parts[0], output_shape=(None, 29), name="ctc")([scores, *others, aside])
    return keras.Model([audio, *others], loss), keras.Model(audio, scores)


def padded(keras):
    """Masks the frames that are all 7."""
    layers = keras.layers
    frames = keras.Input((None, 2))
    hidden = layers.LSTM(3, return_sequences=True)(layers.Dense(3)(layers.Masking(7.0)(frames)))
    return keras.Model(
        frames, layers.Dense(3, tf.nn.log_softmax if keras.__name__ == "tf_keras" else "log_softmax")(hidden)
    )


def padded_in_turn(keras):
    layers = keras.layers
    return keras.Sequential([keras.Input((None, 2)), layers.Masking(7.0), layers.Bidirectional(layers.SimpleRNN(3))])


def deep_speech(keras):
    layers, clipped = keras.layers, tk.keras.clipped_relu
    frames = keras.Input((None, 2))
    hidden = layers.TimeDistributed(layers.Dense(4, clipped))(layers.Conv1D(4, 2, activation=clipped)(frames))
    with keras.utils.custom_object_scope({"clipped_relu": clipped}):
        hidden = layers.Bidirectional(layers.SimpleRNN(4, activation=clipped, return_sequences=True), "sum")(hidden)
    return keras.Model(frames, keras.Sequential([keras.Input((None, 4)), layers.Dense(3, clipped)])(hidden))
