from unittest.mock import Mock

import pandas as pd
from upath import UPath

from drpipe.datasets import hashing


def test_workers_hash_a_large_set_and_the_driver_checks_their_failures(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.jpg" for index in range(40)]
    for path in paths[:-1]:
        path.write_text(path.name)
    images = pd.DataFrame({"location": [*map(str, paths)], "status": "used", "reason": ""})
    expected = hashing.hash_images(images, UPath(tmp_path / "first"))

    def map_without_first_file(function, batches):
        moved = paths[0].rename(tmp_path / "moved")
        results = [*map(function, batches)]
        moved.rename(paths[0])
        return results

    monkeypatch.setattr(hashing, "MIN_PARALLEL_FILE_COUNT", len(paths))
    compute = Mock(**{"map.side_effect": map_without_first_file})
    assert hashing.hash_images(images, UPath(tmp_path / "second"), compute).equals(expected)
    assert compute.map.call_count == 1
    assert expected["status"].tolist() == ["used"] * 39 + ["rejected"]
