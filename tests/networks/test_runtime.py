"""OpenVINO's features against torch's, and the cache of its graphs."""

import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from drpipe.networks import conversion, runtime
from drpipe.networks.architectures import build_network, load_network, serialize_network
from drpipe.networks.embedding import Embedding
from drpipe.networks.spec import Dense, Detectors, FineTuned, Ricnn, Separable
from drpipe.networks.weights import Weights

SIZE = 64
TRAINED = FineTuned(backbone="test_resnet.r160_in1k", size=SIZE, stages=(1,), loss="regression")


@pytest.fixture(autouse=True)
def graph_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(runtime, "count_gpus", lambda: 0)
    return tmp_path / "drpipe" / "graphs"


def create_runner(spec, seed=0, shape=(SIZE, SIZE, 3), grade_count=5):
    torch.manual_seed(seed)
    if isinstance(spec, Embedding):
        network = timm.create_model(spec.backbone)
    else:
        network = build_network(spec, shape, grade_count, None)
    for weight in network.parameters():  # new blocks are nearly the identity, and heads are zero
        weight.data += 0.05 * torch.randn_like(weight)
    state = network.state_dict()
    if isinstance(spec, Embedding):
        data = safetensors.torch.save(state)
    else:
        data = serialize_network(state, shape, grade_count)
    return runtime.NetworkRunner(spec, Weights.from_bytes(data), "float32")


def create_images(spec):
    images = np.random.default_rng(1).integers(256, size=(3, spec.size, spec.size, 4), dtype="u1")
    images[..., 3] = np.hypot(*np.indices(images.shape[1:3]) / spec.size - 0.5) < 0.5
    return images[..., : 3 + getattr(spec, "mask", False)]


def assert_matches_torch(runner, thread_count=1):
    images = create_images(runner.spec)
    actual = runner.extract(images.__getitem__, len(images), thread_count)
    expected = runner.get_torch_runner().extract(images)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize(
    "spec",
    [
        Embedding(
            backbone="test_vit.r160_in1k",
            size=SIZE,
            stages=(1, "blocks.2.mlp.act"),
            pooling=("max", "token", "top4"),
        ),
        Embedding(backbone="test_vit.r160_in1k", size=SIZE, stages=()),
        Detectors(backbone="test_vit.r160_in1k", size=SIZE, skip_corners=True, folds=1),
        Embedding(backbone="test_convnext.r160_in1k", size=100, views=4),
        Embedding(backbone="test_efficientnet.r160_in1k", size=SIZE, mask=False),
        Embedding(backbone="swin_tiny_patch4_window7_224.ms_in1k", stages=(0,)),
        FineTuned(backbone="test_resnet.r160_in1k", size=SIZE, hidden=(8,), views=2),
        Detectors(backbone="test_resnet.r160_in1k", size=SIZE),
        Separable(size=SIZE, depth=1),
    ],
    ids=lambda spec: f"{spec.kind}-{getattr(spec, 'backbone', '')}",
)
def test_openvino_computes_the_same_features_as_torch(spec, graph_directory):
    assert_matches_torch(create_runner(spec))
    assert len(list(graph_directory.glob("*.zip"))) == 1


@pytest.mark.parametrize(
    ("spec", "shape"), [(Dense(input="a", width=8), (12,)), (Ricnn(input="a", depth=2), (2, 9, 9))]
)
def test_a_network_on_features_matches_torch(spec, shape, graph_directory):
    runner = create_runner(spec, shape=shape)
    rows = np.random.default_rng(0).standard_normal((20, np.prod(shape)), np.float32)
    expected = load_network(spec, runner.weights.read())(torch.from_numpy(rows)).detach()
    np.testing.assert_allclose(runner.transform(rows), expected, atol=1e-4)
    assert len(list(graph_directory.glob("*.zip"))) == 1


@pytest.mark.parametrize(
    "spec",
    [
        Embedding(backbone="test_vit.r160_in1k", size=128, stages=(1,), pooling=("std", "token")),
        TRAINED.model_copy(update={"views": 4}),
    ],
)
def test_occluded_regions_keep_their_position_in_every_view(spec, graph_directory):
    runner, image = create_runner(spec), create_images(spec)[0]
    half = spec.size // 2
    image[:, half:, 3] = image[half:, :, 3] = 0  # the retina is the top left quarter
    occluder = runtime.NetworkRunner(spec, runner.weights, "float32", 2)
    expected = occluder.get_torch_runner().extract([image]).reshape(1, -1)
    np.testing.assert_allclose(occluder.extract(lambda _: image, 1, 1), expected, atol=1e-3)
    rows = occluder.extract_occluded(image)
    assert len(list(graph_directory.glob("*.zip"))) == 1
    np.testing.assert_allclose(rows[0], runner.get_torch_runner().extract([image])[0], atol=1e-3)
    assert (abs(rows[1:] - rows[0]).max(1) > 1e-4).tolist() == [True, False, False, False]


def test_a_cached_graph_serves_other_weights_and_holds_none(graph_directory, monkeypatch):
    assert_matches_torch(first := create_runner(TRAINED))
    [path] = graph_directory.glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        constants = archive.read("0.bin") + archive.read("1.bin")
    for name, tensor in safetensors.torch.load(first.weights.read()).items():
        if name.endswith((".weight", ".bias")):
            assert tensor.numpy().tobytes()[:16] not in constants
    monkeypatch.delattr(conversion, "convert_network")
    assert_matches_torch(create_runner(TRAINED, seed=1), thread_count=2)


def test_a_cached_graph_does_not_serve_another_number_of_grades():
    for grade_count in 5, 3:
        assert_matches_torch(create_runner(TRAINED, grade_count=grade_count))


def test_a_damaged_graph_is_converted_again(graph_directory):
    assert_matches_torch(create_runner(TRAINED))
    [path] = graph_directory.glob("*.zip")
    path.write_bytes(damaged := path.read_bytes().replace(b'strides="2, 2"', b'strides="1, 1"'))
    assert b'strides="2, 2"' not in damaged
    assert_matches_torch(create_runner(TRAINED))
    assert b'strides="2, 2"' in path.read_bytes()


@pytest.mark.slow
def test_only_one_of_several_processes_converts_a_graph(tmp_path):
    (weights := tmp_path / "weights").write_bytes(create_runner(TRAINED).weights.read())
    script = f"""
import sys, pathlib, numpy as np
from drpipe.networks import runtime, spec, weights
runtime.count_gpus = lambda: 0
data = weights.Weights.from_bytes(pathlib.Path({str(weights)!r}).read_bytes())
settings = spec.FineTuned.model_validate_json({TRAINED.model_dump_json()!r})
runner = runtime.NetworkRunner(settings, data, "float32")
features = runner.extract(lambda _: np.full(({SIZE}, {SIZE}, 4), 99, "u1"), 1, 1)
print("torch" in sys.modules, features.sum())
"""
    with ThreadPoolExecutor(3) as executor:
        outputs = executor.map(subprocess.check_output, [[sys.executable, "-c", script]] * 3)
        imported_torch, sums = zip(*map(bytes.split, outputs), strict=True)
    assert sorted(imported_torch) == [b"False", b"False", b"True"]
    assert len(set(sums)) == 1


def test_no_writable_cache_is_needed(tmp_path):
    (tmp_path / "drpipe").touch()
    assert_matches_torch(create_runner(TRAINED))


def test_a_network_that_converts_wrongly_runs_in_torch(graph_directory, monkeypatch):
    monkeypatch.setattr(conversion.graphs, "run_graphs", lambda *_: np.zeros(1))
    assert_matches_torch(create_runner(TRAINED))
    assert not list(graph_directory.glob("*.zip"))


def test_features_do_not_depend_on_batches_or_concurrent_calls():
    runner, images = create_runner(TRAINED), create_images(TRAINED)
    with ThreadPoolExecutor(4) as executor:
        rows = executor.map(lambda i: runner.extract(lambda _: images[i % 3], 1, 1), range(30))
        actual = np.concatenate(list(rows))
    np.testing.assert_array_equal(
        actual, np.tile(runner.extract(images.__getitem__, 3, 1), (10, 1))
    )


def test_importing_openvino_loads_no_telemetry():
    script = (
        "import sys, drpipe.networks.graphs;"
        "print(sys.modules['openvino.tools.ovc.telemetry_utils'].tm.__name__)"
    )
    # Should the guard fail, CI=true keeps the telemetry package from sending.
    output = subprocess.check_output([sys.executable, "-c", script], env={"CI": "true"}, text=True)
    assert output.strip() == "openvino.tools.ovc.telemetry_stub"
