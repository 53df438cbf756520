"""Seeded random networks, which each framework runs through the same few functions."""

import math
import random

import numpy as np

#: Some are spelled out, as programs do.
ACTIVATIONS = [
    lambda f, x: f.relu(x),
    lambda f, x: f.tanh(x),
    lambda f, x: x * f.sigmoid(x),
    lambda f, x: x / (f.exp(-x) + 1),
    lambda f, x: 0.5 * x * (1 + f.erf(x / math.sqrt(2))),
    lambda f, x: x * 0.5 * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    lambda f, x: x * f.clip(x + 3, 0, 6) / 6,
    lambda f, x: f.leaky_relu(x, 0.125),
    lambda f, x: 1 - x * 0.25,
]
CHANNELS, WIDTH = 8, 24


class Program:
    """`run(functions, x, *parameters)` gives its results. x is a batch of images."""

    def __init__(self, seed, steps=7):
        self._random, self._values = random.Random(seed), np.random.default_rng(seed)
        self.parameters, self._steps = [], []
        for makers, count in [(self._image_steps(), steps), (self._token_steps(), steps)]:
            self._steps.append([self._random.choice(makers)() for _ in range(count)])

    def run(self, f, x, *parameters):
        results = []
        for steps in self._steps:
            earlier = [x]
            for step, pick, is_result in steps:
                earlier.append(step(f, earlier[-1], earlier[pick % len(earlier)], parameters))
                results += earlier[-1:] * is_result
            x = f.tokens(earlier[-1]) if steps is self._steps[0] else earlier[-1]
        return [*results, x]

    def _parameter(self, *shape, scale=1.0, is_positive=False):
        values = self._values.standard_normal(shape) * scale
        self.parameters.append(abs(values) + 0.5 if is_positive else values)
        position = len(self.parameters) - 1
        return lambda parameters: parameters[position]

    def _step(self, function):
        return function, self._random.randrange(100), self._random.random() < 0.1

    def _activated(self, layer):
        """A layer, then up to three element-wise steps."""
        steps = [layer, *(self._pointwise() for _ in range(self._random.randrange(4)))]

        def run(f, x, other, p):
            for step in steps:
                x = step(f, x, other, p)
            return x

        return self._step(run)

    def _pointwise(self):
        activation = self._random.choice(ACTIVATIONS)
        return self._random.choice(
            [
                lambda f, x, other, p: activation(f, x),
                lambda f, x, other, p: x + other,
                lambda f, x, other, p: other - x,
                lambda f, x, other, p: activation(f, x) * f.tanh(other),
            ]
        )

    def _image_steps(self):
        def conv():
            taps, groups = self._random.choice([(1, 1), (3, 1), (3, 2), (3, CHANNELS)])
            shape = CHANNELS, CHANNELS // groups, taps, taps
            weight = self._parameter(*shape, scale=math.prod(shape[1:]) ** -0.5)
            bias = self._parameter(CHANNELS) if self._random.random() < 0.5 else lambda p: None
            return lambda f, x, _, p: f.conv(x, weight(p), bias(p), taps, groups)

        def batch_norm():
            own = [self._parameter(CHANNELS, is_positive=i == 3) for i in range(4)]
            return lambda f, x, _, p: f.batch_norm(x, *(each(p) for each in own))

        def conv_and_batch_norm():
            first, second = conv(), batch_norm()
            return lambda f, x, other, p: second(f, first(f, x, other, p), other, p)

        def scale():
            shape = self._random.choice([(1, CHANNELS, 1, 1), (1, 1, 1, 1), (CHANNELS, 1, 1)])
            own = self._parameter(*shape)
            return lambda f, x, _, p: f.times(x, own(p))

        def pool():
            return lambda f, x, _, p: f.max_pool(x)

        layers = [conv, conv, conv_and_batch_norm, conv_and_batch_norm, batch_norm, scale, pool]
        return [lambda make=make: self._activated(make()) for make in layers]

    def _token_steps(self):
        def dense():
            weight = self._parameter(WIDTH, WIDTH, scale=WIDTH**-0.5)
            bias = self._parameter(WIDTH) if self._random.random() < 0.5 else lambda p: None
            return lambda f, x, _, p: f.dense(x, weight(p), bias(p))

        def gate():
            first, second = dense(), dense()
            return lambda f, *rest: ACTIVATIONS[2](f, first(f, *rest)) * second(f, *rest)

        def layer_norm():
            gamma, beta = self._parameter(WIDTH), self._parameter(WIDTH)
            return lambda f, x, other, p: f.layer_norm(x + other, gamma(p), beta(p))

        def rms_norm():
            gamma = self._parameter(WIDTH)
            return lambda f, x, _, p: f.times(
                f.times(x, f.rsqrt(f.row_mean(x**2) + 0.01)), gamma(p)
            )

        def softmax():
            return lambda f, x, _, p: f.softmax(x * 0.5)

        layers = [dense, dense, gate, layer_norm, rms_norm, softmax]
        return [lambda make=make: self._activated(make()) for make in layers]


def images(seed, batch=2):
    """Their elements make whole tokens."""
    return np.random.default_rng([seed, batch]).standard_normal((batch, CHANNELS, 5, 6))


def assert_as_accurate(ours, theirs, exact, epsilon):
    for own, other, right in zip(ours, theirs, exact, strict=True):
        errors = [np.linalg.norm(each - right) for each in (own, other)]
        assert own.shape == right.shape
        assert errors[0] <= max(2 * errors[1], 4 * epsilon * np.linalg.norm(right))
