"""Layer trees: what a layer holds, edits of a tree, storage, and running against PyTorch."""

import copy
import gc
import pickle
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tegula
from tegula import Adam, Dropout, Linear, Model, Relu, Shim, Softmax, chain, concatenate, with_debug


def plain(name, **parts):
    return Model(name, lambda model, X, is_train: (X, lambda dY: dY), **parts)


def fails(error, function, *arguments, **keywords):
    with pytest.raises(error):
        function(*arguments, **keywords)
    return True


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


class Note(Shim):
    def to_bytes(self):
        return self._model

    def from_bytes(self, data):
        self._model = data
        return self


def test_three_answers_and_their_errors():
    child = plain("child")
    parts = {
        "dims": {"n": 3, "m": None},
        "params": {"W": rows(3), "b": None},
        "refs": {"c": child, "d": None},
    }
    model = plain("holder", layers=[child], **parts)
    model.set_grad("W", model.ops.alloc1f(3))
    for kind, present, unset, error in [
        ("dim", "n", "m", ValueError),
        ("param", "W", "b", KeyError),
        ("grad", "W", "b", KeyError),
        ("ref", "c", "d", ValueError),
    ]:
        has, get, maybe = (getattr(model, f"{verb}_{kind}") for verb in ("has", "get", "maybe_get"))
        assert [has(present), has(unset), has("other")] == [True, None, False]
        assert maybe(present) is get(present) and maybe(unset) is None and maybe("other") is None
        fails(error, get, unset)
        fails(KeyError, get, "other")
    assert (model.dim_names, model.param_names, model.grad_names) == (("n", "m"), ("W", "b"), ("W",))
    assert Linear().dim_names == ("nO", "nI")
    fails(ValueError, model.inc_grad, "W", rows(4))
    fails(ValueError, model.set_ref, "d", plain("stranger"))


def test_a_set_dimension_changes_only_by_force_and_before_parameters():
    model = Linear(2, 3)
    fails(ValueError, model.set_dim, "nI", 4)
    fails(KeyError, model.set_dim, "other", 4)
    model.set_dim("nI", 4, force=True)
    assert model.initialize().get_param("W").shape == (2, 4)
    fails(ValueError, model.set_dim, "nI", 5, force=True)


def test_ids_are_unique_across_threads():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: plain("a").id, range(2000)))) == 2000


def test_walks_visit_a_shared_layer_once():
    a, b, c = map(plain, "abc")
    inner = chain(a, b)
    root = chain(inner, c, a)
    assert root.name == "a>>b>>c>>a"
    assert list(root.walk()) == [root, inner, c, a, b]
    assert list(root.walk(order="dfs_pre")) == [root, inner, a, b, c]
    assert list(root.walk(order="dfs_post")) == [a, b, inner, c, root]
    fails(ValueError, root.walk, order="sideways")


def test_edits_reach_every_parent_and_reference():
    a, b = plain("a"), plain("b")
    inner, sibling = chain(a, b), plain("sibling", refs={"a": a})
    root = plain("root", layers=[a, inner, sibling], refs={"a": a, "b": b})
    wrapped = with_debug(a)
    assert root.replace_node(a, wrapped) and not root.replace_node(plain("absent"), b)
    assert root.layers[0] is inner.layers[0] is root.get_ref("a") is sibling.get_ref("a") is wrapped
    assert wrapped.layers == [a]
    root.remove_node(inner)
    assert root.layers == [wrapped, sibling] and root.has_ref("b") is None and root.has_ref("a")


def test_wrapping_and_copying_keep_what_is_shared():
    shared, note = Relu(3, 3).initialize(), Note(b"")
    shared.shims.append(note)
    root = chain(shared, plain("other", shims=[note]), shared)
    root.set_ref("shared", shared)
    twin = root.copy()
    assert twin.layers[0] is twin.layers[2] is twin.get_ref("shared") and twin.layers[0].id != shared.id
    assert twin.layers[0].shims[0] is twin.layers[1].shims[0] is not note
    assert not np.shares_memory(twin.layers[0].get_param("W"), shared.get_param("W"))
    wrapped = tegula.wrap_model_recursive(root, with_debug)
    assert wrapped.name == "debug(relu>>other>>relu)" and wrapped.layers == [root]
    assert root.layers[0] is root.layers[2] is root.get_ref("shared") and root.layers[0].layers == [shared]


def test_layers_are_a_list_that_the_compiled_tree_follows():
    a, b, c = (Linear(2, 2).initialize() for _ in range(3))
    root, expected, x = chain(a, b), [a, b], rows(3, 2)
    for edit in [
        lambda layers: layers.append(c),
        lambda layers: layers.insert(0, b),
        lambda layers: layers.pop(1),
        lambda layers: layers.__setitem__(slice(0, 1), [a, c]),
        lambda layers: layers.reverse(),
        lambda layers: layers.__delitem__(-1),
        lambda layers: layers.__iadd__([a]),
        lambda layers: layers.remove(c),
    ]:
        assert edit(root.layers) == edit(expected) and root.layers == expected
        y = x
        for layer in expected:
            y = y @ layer.get_param("W").T
        np.testing.assert_allclose(root.predict(x), y, atol=1e-5)
    fails(ValueError, a.layers.append, root)
    fails(TypeError, root.layers.append, "relu")
    assert isinstance(root.layers, list) and root.layers == expected and a.layers == []


def test_a_layer_works_on_the_very_arrays_that_are_set_and_got():
    first, second, x = rows(2, 2), rows(2, 2, seed=1), np.eye(2, dtype="f")
    layer = Linear(2, 2).initialize()
    root = chain(layer, tegula.noop())
    for weights in (first, second, first):
        layer.set_param("W", weights)
        weights += 1
        assert layer.get_param("W") is weights and (root.predict(x) == weights.T).all()
    np.testing.assert_allclose(second, rows(2, 2, seed=1) + 1)
    backprop = root.begin_update(x)[1]
    backprop(x)
    gradient = layer.get_grad("W")
    layer.set_param("W", second)
    assert (backprop(x) == second).all() and (gradient == 2 * x).all()
    copied = root.copy().layers[0].get_param("W")
    layer.set_param("W", None)
    fails(ValueError, backprop, x)
    del root, layer, backprop
    gc.collect()
    assert (copied == second).all() and (gradient == 2 * x).all()


def test_only_tegulas_own_layers_convert_their_parameters():
    table, layer = np.arange(3), Linear(1, 2)
    assert plain("mine", params={"table": table}).copy().get_param("table").dtype == table.dtype
    fails(KeyError, layer.predict, rows(1, 2))
    layer.set_param("W", np.ones((2, 1)).T)
    layer.set_param("b", [0.5])
    assert layer.get_param("W").dtype == "f" and layer.predict(np.ones((1, 2))) == 2.5


def test_a_tree_keeps_its_python_objects_and_no_more():
    root = plain("root", layers=[plain("child", attrs={"size": 1})], refs={"far": plain("far")})
    root.layers[0].attrs["parent"] = root
    gc.collect()
    twin = root.copy()
    assert twin.layers[0].attrs == {"size": 1, "parent": twin} and twin.get_ref("far") is root.get_ref("far")
    child = weakref.ref(root.layers[0])
    del root
    gc.collect()
    assert child() is None


def test_threads_take_turns_with_a_shared_layer():
    shared, x = Relu(8, 8).initialize(), rows(4, 8)
    roots = [chain(shared, shared), chain(shared, shared)]
    expected = roots[0].predict(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: (roots[i % 2].begin_update(x)[0] == expected).all(), range(200)))


def test_attributes_and_dropout():
    model = chain(Dropout(), plain("a", attrs={"size": 1}), plain("a"), Dropout())
    tegula.change_attr_values(model, {"a": {"size": 2}})
    assert [layer.attrs.get("size") for layer in model.layers] == [None, 2, None, None]
    ones = np.ones((100, 100), "f")
    assert (model.begin_update(ones)[0] == 1).all()
    y, backprop = tegula.set_dropout_rate(model, 0.5).begin_update(ones)
    assert 0.22 < (y == 4).mean() < 0.28 and (backprop(ones) == y).all() and (model.predict(ones) == 1).all()


def test_operators_are_bound_for_a_block_and_a_thread():
    a, b = plain("a"), plain("b")
    for symbol in ["+", "-", "*", "@", "/", "//", "%", "**", "<<", ">>", "&", "^", "|"]:
        with Model.define_operators({symbol: chain}):
            assert eval(f"a {symbol} b").name == "a>>b"
        fails(TypeError, eval, f"a {symbol} b", {"a": a, "b": b})
    with Model.define_operators({">>": chain}):
        with Model.define_operators({"|": concatenate}):
            fails(TypeError, lambda: a >> b)
        refused = []
        thread = threading.Thread(target=lambda: refused.append(fails(TypeError, lambda: a >> b)))
        thread.start()
        thread.join()
        assert refused and (a >> b).layers == [a, b]


def test_hooks_fire_once_for_each_use():
    counts = Counter()
    hooks = {
        f"on_{name}": lambda *_, name=name: counts.update([name]) for name in ("init", "forward", "backprop")
    }
    watched = with_debug(Relu(), **hooks)
    model = chain(Relu(), watched, watched).initialize(X=rows(2, 5), Y=rows(2, 3))
    assert counts["init"] == 2 and model.get_dim("nO") == 3
    counts.clear()
    assert model(rows(4, 5), is_train=False)[1](rows(4, 3)).shape == (4, 5)
    assert counts == {"forward": 2, "backprop": 2}


@pytest.mark.parametrize(
    "inside", [lambda layer: layer, with_debug], ids=["one program", "with Python between"]
)
def test_training_follows_pytorch(inside):
    shared = inside(Relu(6))
    sides = concatenate(Linear(2), inside(Linear(4)))
    model = chain(sides, tegula.residual(shared), tegula.add(shared, tegula.clone(Linear(6), 2)), Softmax())
    x, truths = rows(9, 5), np.eye(3, dtype="f")[np.arange(9) % 3]
    model.initialize(X=x, Y=truths)
    weighted = [node for node in model.walk(order="dfs_pre") if node.param_names]
    twins = [torch.nn.Linear(node.get_dim("nI"), node.get_dim("nO")) for node in weighted]
    for node, twin in zip(weighted, twins, strict=True):
        twin.load_state_dict(
            {"weight": torch.tensor(node.get_param("W")), "bias": torch.tensor(node.get_param("b"))}
        )
    left, right, twice, first, second, last = twins
    theirs = torch.optim.AdamW(torch.nn.ModuleList(twins).parameters(), 0.01, weight_decay=0.1)
    ours = Adam(0.01, L2=0.1, grad_clip=0)
    for _ in range(4):
        given = torch.tensor(x, requires_grad=True)
        hidden = torch.cat([left(given), right(given)], 1)
        hidden = hidden + twice(hidden).relu()
        logits = last(twice(hidden).relu() + second(first(hidden)))
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor(truths), reduction="sum").backward()
        theirs.step()
        guesses, backprop = model.begin_update(x)
        np.testing.assert_allclose(guesses, logits.softmax(1).detach(), atol=1e-5)
        np.testing.assert_allclose(backprop(guesses - truths), given.grad, atol=1e-5)
        model.finish_update(ours)
    trained = model.predict(x)
    with model.use_params(ours.averages):
        assert not np.allclose(model.predict(x), trained)
    assert (model.predict(x) == trained).all()


def test_a_users_layer_trains_its_own_parameter():
    def forward(model, X, is_train):
        def backprop(dY):
            model.inc_grad("shift", dY.sum(0))
            return dY

        return X + model.get_param("shift"), backprop

    model = chain(Linear(2, 2).initialize(), Model("shift", forward, params={"shift": np.zeros(2, "f")}))
    model.begin_update(rows(3, 2))[1](np.ones((3, 2), "f"))
    model.finish_update(tegula.SGD(0.5, grad_clip=0))
    assert (model.layers[1].get_param("shift") == -1.5).all() and not model.layers[1].get_grad("shift").any()


def test_a_tree_trains_on_an_executor():
    x = rows(64, 4)
    tree = chain(Relu(16), Linear(2)).initialize(X=x)
    model = tegula.TreeModel(tree, x)
    options = tegula.Options(
        heads=[tegula.Head("mse")], micro_batch=64, optimizer=tegula.OptimizerOptions("adam", 0.02)
    )
    executor = tegula.Executor(model, options)
    for _ in range(200):
        executor({"x": x, "y": x[:, :2]})
    model.update_tree()
    assert np.abs(tree.predict(x) - x[:, :2]).mean() < 0.05


def test_a_model_of_a_tree_computes_what_the_tree_does():
    x = rows(4, 3)
    tree = chain(Relu(5, normalize=True), Softmax(3, init_W=tegula.glorot_uniform_init, temperature=2.0))
    model = tegula.TreeModel(tree.initialize(X=x), x)
    outputs = tegula.Executor(model, tegula.Options(mode="inference", micro_batch=4))({"x": x})
    np.testing.assert_allclose(outputs["output"], tree.predict(x), atol=1e-6)
    fails(NotImplementedError, tegula.TreeModel, with_debug(tree), x)


def test_a_tree_comes_back_whole(tmp_path):
    def build(note=b"", **attrs):
        return chain(
            Relu(4), plain("other", attrs=attrs, shims=[Note(note)], params={"unset": None}), Softmax(2)
        )

    model = build(b"\0note", rate=0.1, sizes=[1, 2], table=np.arange(3), function=print).initialize(
        X=rows(2, 3)
    )
    model.set_ref("first", model.layers[0])
    data = model.to_bytes()

    class Folder(type(Path())):
        pass

    for path in (str(tmp_path / "text"), Folder(tmp_path / "path")):
        model.to_disk(path)
        assert build().can_from_disk(path) and build().from_disk(path).to_bytes() == data
    loaded = build().from_dict(model.to_dict())
    assert loaded.layers[1].attrs["rate"] == 0.1 and loaded.layers[1].shims[0].to_bytes() == b"\0note"
    assert loaded.get_ref("first") is loaded.layers[0] and loaded.layers[0].get_dim("nI") == 3
    assert not Linear().can_from_bytes(data) and not build().can_from_bytes(data[:-1])
    fails(ValueError, Linear().from_bytes, data)
    layer = chain(model.layers[0], model.layers[2])
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert twin.to_bytes() == layer.to_bytes() and twin.id == layer.id
        assert (twin.predict(rows(2, 3)) == layer.predict(rows(2, 3))).all()


def test_a_tree_is_stored_with_more_arrays_than_one_layer_can_hold():
    model, twin = (chain(*(Linear(1, 1) for _ in range(2100))) for _ in range(2))
    twin.from_bytes(model.initialize().to_bytes())
    assert all(a.get_param("W") == b.get_param("W") for a, b in zip(model.layers, twin.layers, strict=True))


def test_initializing_gives_a_users_layer_real_samples_and_infers_the_same_widths_without_one():
    seen, x = [], rows(4, 3)
    watcher = plain("watcher", init=lambda model, X, Y: seen.append(X))
    models = [
        chain(Linear(5), concatenate(Dropout(), Relu(2)), last, Linear(2)).initialize(X=x)
        for last in (watcher, tegula.noop())
    ]
    assert [model.layers[-1].get_dim("nI") for model in models] == [7, 7]
    np.testing.assert_array_equal(seen[0][:, :5], models[0].layers[0].predict(x))


@pytest.mark.parametrize("is_tied", [False, True])
def test_updating_together_clips_each_gradient_and_equals_updating_one_by_one(is_tied):
    def trained(one_by_one):
        np.random.seed(0)
        model, adam = chain(Relu(3, 3), Linear(3, 3)).initialize(), Adam(0.1, grad_clip=0.5)
        if is_tied:
            model.layers[1].set_param("W", model.layers[0].get_param("W"))
        for step in range(4):
            model.begin_update(rows(4, 3))[1](rows(4, 3, seed=step) * 10**step / 100)
            model.finish_update((lambda *update: adam(*update)) if one_by_one(step) else adam)
        return np.stack([layer.get_param("W") for layer in model.layers])

    for one_by_one in (lambda step: False, lambda step: step == 2):
        np.testing.assert_allclose(trained(one_by_one), trained(lambda step: True), atol=1e-6)
    weights, gradients = np.zeros((2, 2), "f"), np.array([[3, 4], [0.3, 0.4]], "f")
    tegula.SGD(1.0).update_all([((i, "W"), weights[i], gradients[i]) for i in range(2)])
    np.testing.assert_allclose(weights, [[-0.6, -0.8], [-0.3, -0.4]], atol=1e-6)
    assert not gradients.any()


def test_a_stored_tree_still_opens():
    model = Linear().from_disk(Path(__file__).parents[1] / "stored" / "python-layers-1.safetensors")
    assert model.attrs == {"note": "kept"} and (model.get_param("W").ravel() == np.arange(6)).all()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_tree_of_every_part_opens_whole_and_is_written_the_same(version):
    shared = Relu()
    mine = plain("mine", dims={"n": None}, shims=[Note(b"")])
    model = chain(shared, mine, tegula.residual(shared), tegula.LayerNorm(), Dropout(), Softmax())
    folder = Path(__file__).parents[1] / "stored"
    model.from_disk(folder / f"python-layers-parts-{version}.safetensors")
    assert model.to_bytes() == (folder / "python-layers-parts-2.safetensors").read_bytes()
    assert mine.get_ref("sibling") is shared and mine.get_dim("n") == 0 and mine.has_param("unset") is None
    assert mine.get_param("precise")[0] == 0.1 and mine.get_param("table").dtype == np.int64
    np.testing.assert_allclose(model.predict(rows(2, 3)), mine.attrs["prediction"], atol=1e-6)
