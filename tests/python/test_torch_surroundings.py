"""The environment, files, the clock and other threads: followed, or refused with the line."""

import functools
import os
import random
import secrets
import sysconfig
import time
import timeit
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from time import perf_counter

import numpy as np
import pytest
import torch
from following_torch import assert_close, captures, follow
from torch import nn

import tegula.torch as poptorch
from tegula.errors import UnsupportedError

STARTED = time.time()


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.function = nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self, self.linear(x)).square().mean()


def test_a_variable_of_the_environment_applies_from_the_next_call(monkeypatch):
    model, x = Model(lambda m, x: x * float(os.getenv("SCALE", "1"))), torch.randn(4, 3)
    executor = poptorch.inferenceModel(model)
    for name, value in ("UNREAD", "1"), ("UNREAD", "2"), ("SCALE", "2"), ("SCALE", "3"), ("SCALE", "2"):
        monkeypatch.setenv(name, value)
        assert_close(executor(x), model(x))
    assert captures(executor) == 3


@pytest.mark.parametrize("read", [lambda path: path.read_text(), np.loadtxt])
def test_a_file_applies_from_the_next_call(read, tmp_path):
    path, x = tmp_path / "scale", torch.randn(4, 3)
    model = Model(lambda m, x: x * float(read(path)))
    executor = poptorch.inferenceModel(model)
    for text in "1", "2.5":
        path.write_text(text)
        assert_close(executor(x), model(x))
        assert_close(executor(x), model(x))
    assert captures(executor) == 2


def importing_the_module(m, x):
    import time as clock

    return x * (clock.monotonic() // 3600)


def importing_a_name(m, x):
    from datetime import date

    return x * date.today().year


def closing_over(clock):
    return lambda m, x: x * (clock() // 3600)


class Holding:
    inherited = time.time
    wrapped = staticmethod(time.time_ns)

    def __init__(self, read):
        self.now, self.module, self.read = datetime.now, time, read
        self.table = {"clocks": [(functools.partial(time.clock_gettime, time.CLOCK_REALTIME),)]}

    def __call__(self, m, x):
        return x * float(self.read(self) // 3600)


def installed(name, source, **imported):
    """A module that seems to lie among the installed packages."""
    module = types.ModuleType(name)
    vars(module).update(imported, __file__=f"{sysconfig.get_path('purelib')}/{name}.py")
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


utilities = installed(
    "utilities",
    "from time import time as now\n"
    "def hours(): return now() // 3600\n"
    "def days(): import time; return time.time() // 86400\n"
    "def weeks(depth=1): return weeks(depth - 1) if depth else days() // 7",
)
layers = installed("layers", "def scale(m, x): return x * utilities.hours()", utilities=utilities)


@pytest.mark.parametrize("function", [layers.scale, lambda m, x: x * utilities.weeks()])
def test_a_clock_in_the_helpers_of_a_package_is_refused(function):
    with pytest.raises(UnsupportedError, match=r"the time.*utilities.py:\d+"):
        poptorch.inferenceModel(Model(function))(torch.ones(4, 3))
    assert utilities.now is time.time


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * 2 if time.time() > STARTED + 3600 else x,
        lambda m, x: x * (perf_counter() // 60),
        lambda m, x: x * datetime.now().hour,
        lambda m, x: x * time.localtime().tm_year,
        lambda m, x: x * int(time.strftime("%Y")),
        lambda m, x: x * (timeit.default_timer() // 3600),
        lambda m, x, clock=time.time: x * (clock() // 3600),
        lambda m, x, *, clock=time.time: x * (clock() // 3600),
        importing_the_module,
        importing_a_name,
        closing_over(time.time),
        Holding(lambda held: held.now().timestamp()),
        Holding(lambda held: held.module.time()),
        Holding(lambda held: held.inherited()),
        Holding(lambda held: held.wrapped() // 10**9),
        Holding(lambda held: held.table["clocks"][0][0]()),
        lambda m, x: x * int.from_bytes(os.urandom(6), "little"),
        lambda m, x: x * (uuid.uuid4().int % 2**48),
        lambda m, x: x * secrets.randbelow(2**48),
        lambda m, x: x * random.SystemRandom().random(),
    ],
)
def test_computing_with_the_time_is_refused(function):
    with pytest.raises(UnsupportedError, match=r"the time.*test_torch_surroundings.py:\d+"):
        poptorch.inferenceModel(Model(function))(torch.ones(4, 3))
    assert abs(datetime.now().timestamp() - time.time()) < 60 and time.time() < STARTED + 86400
    assert Holding.inherited is time.time


def test_timing_a_layer_is_allowed():
    def timed(m, x):
        start = time.perf_counter()
        y = x.tanh()
        m.seconds, m.label = time.perf_counter() - start, f"{time.strftime('%H:%M')} {uuid.uuid4()}"
        return y

    follow(Model(timed), (torch.randn(4, 3),))


def test_a_tensor_from_another_thread_is_refused_and_a_number_is_not():
    with ThreadPoolExecutor(1) as pool:
        follow(Model(lambda m, x: x * torch.tensor(pool.submit(abs, -2.0).result())), (torch.randn(4, 3),))
        model = Model(lambda m, x: x * pool.submit(lambda: m.linear.bias.detach().abs()).result())
        with pytest.raises(UnsupportedError, match="another thread"):
            poptorch.trainingModel(model)(torch.ones(4, 3))


def test_a_hook_that_each_call_adds_to_a_parameter_is_refused_unless_one_is_as_good_as_many():
    def hooking(hook):
        return Model(lambda m, x: (m.linear.weight.register_hook(hook), x)[1])

    follow(hooking(lambda gradient: gradient.clamp(-0.1, 0.1)), (torch.randn(4, 3),))
    with pytest.raises(UnsupportedError, match="register it once"):
        poptorch.trainingModel(hooking(lambda gradient: gradient / 2))(torch.ones(4, 3))
