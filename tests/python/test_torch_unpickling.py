"""What `tegula.torch`'s `load` will not run."""

import contextlib
import copyreg
import functools
import os
import pickle
import random
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import tegula
import tegula.torch as poptorch

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pt"


def with_pickle(path, edit):
    """Writes a file of the first version, with its pickle edited."""
    with zipfile.ZipFile(STORED / "torch-adamw-1.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(".pkl") else old.read(name))


def test_a_mangled_pickle_is_loaded_or_refused(tmp_path):
    generator, refusals = random.Random(0), 0

    def mangle(data):
        at = generator.randrange(len(data))
        return data[:at] + generator.randbytes(generator.randrange(2)) + data[at + 1 :]

    for _ in range(200):
        with_pickle(tmp_path / "file", mangle)
        try:
            poptorch.load(tmp_path / "file")
        except tegula.Error:
            refusals += 1
    assert refusals > 100


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class MarksWhenMade(nn.Module):
    def __init__(self, marker):
        os.mkdir(marker)


class MarksWhenRestored:
    def __setstate__(self, marker):
        os.mkdir(marker)


class MarksWhenDropped:
    def __del__(self):
        os.mkdir(self.marker)


class MarksWhenUsed:
    def __call__(self, *_arguments):
        os.mkdir(self.marker)

    setdefault = __hash__ = __call__
    marked = property(__call__)


def leave_mark(marker, *_args, **_kwargs):
    marker.mkdir()


class Instance:
    """Pickles as an object of that class with that state, without being one."""

    def __init__(self, kind, state):
        self.kind, self.state = kind, state

    __class__ = property(lambda self: self.kind)

    def __reduce_ex__(self, protocol):
        return object().__reduce_ex__(protocol)[0], (self.kind,), self.state


def marking_objects(marker):
    mark, used = functools.partial(os.mkdir, marker), Instance(MarksWhenUsed, {"marker": marker})
    optimizer = {"defaults": {}, "param_groups": [], "state": {}}
    return {
        "function": Reduced(os.mkdir, (marker,)),
        "partial": Reduced(mark, ()),
        "method": Reduced(Path(marker).mkdir, ()),
        "nested pickle": Reduced(pickle.loads, (pickle.dumps(Reduced(mark, ())),)),
        "constructor": Reduced(MarksWhenMade, (marker,)),
        "argument": Reduced(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (marker,), {})),
        "setstate": Instance(MarksWhenRestored, marker),
        "finaliser": Instance(MarksWhenDropped, {"marker": marker}),
        "property": Reduced(getattr, (used, "marked")),
        "key": {used: 1},
        "optimiser's method": Instance(torch.optim.SGD, optimizer | {"_patch_step_function": mark}),
        "optimiser's object": Instance(torch.optim.SGD, optimizer | {"defaults": used}),
    }


@pytest.mark.parametrize("way", marking_objects("marker"))
def test_what_would_run_code_is_not_loaded(way, path, tmp_path, caplog):
    model, marker = nn.Sequential(nn.Linear(2, 2)), tmp_path / "marker"
    executor = poptorch.inferenceModel(model)
    executor.compile(torch.ones(2))
    vars(model[0])["extra"] = marking_objects(str(marker))[way]
    executor.save(path)
    assert "load will refuse" in caplog.text
    with pytest.raises(tegula.InvalidError, match=r"saved\.pt: 'model\.0\.extra.*add_safe_globals"):
        poptorch.load(path)
    assert not marker.exists()


@pytest.mark.parametrize("attribute", ["_forward_pre_hooks", "forward", "named_parameters", "modules"])
def test_loading_does_not_run_the_model(attribute, path, tmp_path):
    executor = poptorch.inferenceModel(nn.Linear(2, 2))
    executor.compile(torch.ones(2))
    mark = functools.partial(leave_mark, tmp_path / "marker")
    state = vars(executor.model) | {attribute: {0: mark} if "hooks" in attribute else mark}
    vars(executor.model)["__reduce_ex__"] = lambda _protocol: (copyreg.__newobj__, (nn.Linear,), state)
    executor.save(path)
    with contextlib.suppress(tegula.InvalidError):
        poptorch.load(path)
    assert b"leave_mark" in path.read_bytes() and not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("instructions", "cause"),
    [
        (b"csaved_models\nConfig\n(N}Vwidth\nI9\nstb", "not a whole"),  # sets an attribute of a class
        (b"csaved_models\nConfig.__init__.__globals__\n", "only the members"),
        (b"csaved_models\n__dict__\nVConfig\nNs", "not a whole"),
        (b"(Vmarker\nios\nmkdir\n", "os.mkdir"),
    ],
)
def test_what_is_looked_up_is_neither_changed_nor_called(instructions, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_pickle("file", lambda data: data[:-1] + b"Vextra\n" + instructions + b"s.")
    with pytest.raises(tegula.InvalidError, match=cause):
        poptorch.load("file")
    assert sys.modules["saved_models"].Config.width == 4 and os.listdir() == ["file"]


def test_nothing_is_imported_for_a_foreign_pickle(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "foreign.py").touch()
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("file/data.pkl", b"(Vmodel\ncforeign\nModel\nd.")
    with pytest.raises(tegula.InvalidError, match="not written by"):
        poptorch.load(tmp_path / "file")
    assert "foreign" not in sys.modules


def test_a_class_can_be_vouched_for(path, tmp_path):
    model = nn.Linear(2, 2)
    executor = poptorch.inferenceModel(model)
    executor.compile(torch.ones(2))
    model.extra = Reduced(os.makedirs, (str(tmp_path / "marker"), 0o777, True))
    with torch.serialization.safe_globals([os.makedirs]):
        executor.save(path)
        (tmp_path / "marker").rmdir()
        poptorch.load(path)
    assert (tmp_path / "marker").exists()
