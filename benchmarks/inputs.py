"""Photographs to time: those under --data, or else synthetic ones."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from benchmarks.harness import CORES, Bench, run_drpipe
from drpipe.imaging.preprocess import open_crop, preprocess_image
from drpipe.imaging.synthetic import draw_fundus, write_dataset

BORDER = 650  # makes a drawing as wide as EyePACS's most frequent frame size


def ensure_directory(directory: Path, populate: Callable[[Path], object]) -> Path:
    if not directory.exists():
        (partial := directory.with_suffix(".partial")).mkdir(exist_ok=True)
        populate(partial)
        partial.rename(directory)
    return directory


def _draw_originals(directory: Path) -> None:
    for index in range(10):
        rng = np.random.default_rng(index)
        frame = cv2.resize(draw_fundus(index % 5, rng, 864)[0], (2592, 2592))
        frame = cv2.add(frame, rng.integers(0, 6, frame.shape, np.uint8))
        frame = cv2.copyMakeBorder(frame, 0, 0, BORDER, BORDER, cv2.BORDER_CONSTANT)
        (directory / f"{index}.jpeg").write_bytes(_encode_jpeg(frame))


def _encode_jpeg(frame: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(frame, 92, colorsubsampling="420", fastdct=True)


def list_originals(bench: Bench) -> list[Path]:
    if bench.data:
        return sorted((bench.data / "eyepacs-originals").rglob("*.jpeg"))
    return sorted(ensure_directory(bench.directory / "originals", _draw_originals).iterdir())


def load_crops(bench: Bench, size: int) -> list[np.ndarray]:
    return [
        open_crop(preprocess_image(path.read_bytes())[0], size) for path in list_originals(bench)
    ]


def get_dataset(bench: Bench, name: str) -> Path:
    if bench.data:
        return bench.data / name
    return ensure_directory(
        bench.directory / name, lambda path: write_dataset(path, 1400, seed=len(name))
    )


def get_fast_workspace(bench: Bench) -> Path:
    """Its `dr:1` is `fast`, trained on Rahim."""
    if not (workspace := bench.directory / "fast").exists():
        run_drpipe("train", get_dataset(bench, "rahim"), "--recipe=fast", "--workspace", workspace)
    return workspace


def _deform_image(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = frame.shape[:2]
    grid = np.stack(np.meshgrid(np.linspace(0, width, 24), np.linspace(0, height, 24)), axis=-1)
    radius = np.linalg.norm(grid - (width / 2, height / 2), axis=-1, keepdims=True)
    grid += rng.normal(0, 0.025 * height, grid.shape) * (radius < 0.36 * height)  # keeps the rim
    coordinates = cv2.resize(grid.astype(np.float32), (width, height))
    return cv2.remap(frame, coordinates, None, cv2.INTER_NEAREST)


def get_augmented_originals(bench: Bench, count: int, seed: int) -> Path:
    """Full-size photographs, rotated, mirrored and deformed until they are no longer copies of each
    other. The grade identifies the original."""

    def populate(directory: Path) -> None:
        frames = [simplejpeg.decode_jpeg(path.read_bytes()) for path in list_originals(bench)]

        def write_copy(index: int) -> str:
            rng, frame = np.random.default_rng([seed, index]), frames[index % len(frames)]
            size = np.array(frame.shape[1::-1])
            transform = cv2.getRotationMatrix2D(size / 2, rng.uniform(0, 360), rng.uniform(0.85, 1))
            if rng.random() < 0.5:
                transform = transform @ [[-1, 0, size[0]], [0, 1, 0], [0, 0, 1]]
            augmented = cv2.warpAffine(frame, transform, size.tolist(), flags=cv2.INTER_NEAREST)
            augmented = _deform_image(augmented, rng)
            (directory / f"{index:05d}.jpeg").write_bytes(_encode_jpeg(augmented))
            return f"{index:05d}.jpeg,{index % len(frames) % 5}"

        with ThreadPoolExecutor(CORES) as pool:
            rows = ["image,grade", *pool.map(write_copy, range(count))]
        (directory / "labels.csv").write_text("\n".join(rows))

    return ensure_directory(bench.directory / f"varied-{count}", populate)
