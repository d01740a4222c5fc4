"""A damaged capture or trace is refused by name, or else reads as it did."""

import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from embbench import UserError
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.workload.batches import inputs_sha256
from embbench.workload.inputs import timed_batches

FIXTURES = Path(__file__).parents[1] / "fixtures"
BATCH = {"indices": torch.arange(3000) % 50, "offsets": torch.arange(0, 3001, 100)}


def replayed(path, plan=None):
    return [
        (workload.rows, workload.optimizer, inputs_sha256(workload, timed_batches(workload)))
        for workload in load(WorkloadOptions((str(path),), plan=plan))
    ]


def flipped(content, position, bit):
    return content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]


def whole_file(name, folder):
    if (FIXTURES / name).exists():
        return FIXTURES / name
    path = folder / name
    if name.endswith(".npz"):
        np.savez_compressed(path, **BATCH)
    else:
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            torch.save(BATCH, file)
    return path


@pytest.mark.parametrize(
    "name",
    ["capture-v1.npz", "capture-v2.npz", "capture-v2-killed.npz", "t.npz", "t.pt", "t.pt.gz"],
)
def test_flipped_bits(tmp_path, name):
    whole, draw = whole_file(name, tmp_path), random.Random(0)
    content, expected = whole.read_bytes(), replayed(whole)
    # A zip ends with its table of contents, which has no checksum.
    positions = [*draw.sample(range(len(content)), 40), *range(len(content))[-240::3]]
    refusals = 0
    for number, position in enumerate(positions):
        path = tmp_path / f"{number}-{name}"
        path.write_bytes(flipped(content, position, draw.randrange(8)))
        try:
            assert replayed(path) == expected, position
        except UserError as error:
            assert path.name in str(error) and "\n" not in str(error)
            refusals += 1
    assert refusals > 30


@pytest.mark.parametrize("name", ["capture-v2.npz", "t.npz", "t.pt", "t.pt.gz"])
def test_cut_off(tmp_path, name):
    content = whole_file(name, tmp_path).read_bytes()
    for length in (0, 3, 100, len(content) // 2, len(content) - 1):
        (path := tmp_path / f"{length}-{name}").write_bytes(content[:length])
        with pytest.raises(UserError, match=path.name):
            replayed(path)


def test_damage_that_numpy_reads_past(tmp_path):
    np.savez(path := tmp_path / "t.npz", **BATCH, rows=np.full(3000, 50), dim=np.array([16]))
    content = path.read_bytes()
    comment_length = content.rindex(b"PK\1\2", 0, content.rindex(b"PK\1\2")) + 32
    damages = {
        "longer than its shape": content.replace(b"(3000,)", b"(1000,)"),
        "table of contents": flipped(content, comment_length, 6),  # which hides the last array
    }
    for number, (words, damaged) in enumerate(damages.items()):
        (path := tmp_path / f"{number}.npz").write_bytes(damaged)
        with pytest.raises(UserError, match=words):
            replayed(path)


def test_a_torch_file_saved_without_checksums_is_read(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(BATCH, tmp_path / "bare.pt")
    assert replayed(tmp_path / "bare.pt") == replayed(whole_file("t.pt", tmp_path))


def wrong_contents(arrays):
    first_step = [key for key in arrays if key.startswith(("0/", "calls/", "sizes/", "meta"))]
    for key in set(first_step) - {"0/inverse_indices"}:
        yield {other: array for other, array in arrays.items() if other != key}
        yield arrays | {key: np.array("text")}
        yield arrays | {key: np.ones((2, 2, 2, 2), dtype=np.int64)}
    yield arrays | {"meta": str(arrays["meta"])[:-9]}
    for *keys, last, value in [
        ("job", None),
        ("job", "steps", 1),
        ("job", "origins", [{"feature": "f", "table": "t", "rows": 1, "dim": 1}]),
        ("fields", "rows", None),
        ("place", "rank", 2),
        ("statistics_only", "perhaps"),
        ("table_dtypes", ["fp32"]),
    ]:
        meta = json.loads(str(arrays["meta"]))
        (meta[keys[0]] if keys else meta)[last] = value
        yield arrays | {"meta": json.dumps(meta)}


def test_lost_weights_are_not_made_up(tmp_path):
    arrays = np.load(FIXTURES / "capture-v2.npz")
    meta = json.loads(str(arrays["meta"]))
    meta["fields"]["weighted"] = True
    kept = {key: arrays[key] for key in arrays if "weights" not in key}
    np.savez(tmp_path / "p.npz", **kept | {"meta": json.dumps(meta)})
    with pytest.raises(UserError, match="weights do not agree"):
        replayed(tmp_path / "p.npz")


def test_wrong_meta_shapes_and_types_in_a_folder(tmp_path):
    whole = FIXTURES / "capture-v2-two-ranks"
    for number, arrays in enumerate(wrong_contents(dict(np.load(whole / "prod.rank1.npz")))):
        folder = shutil.copytree(whole, tmp_path / str(number))
        np.savez(folder / "prod.rank1.npz", **arrays)
        for plan in (None, "balanced"):
            with pytest.raises(UserError, match=r"prod\.rank1\.npz"):
                replayed(folder, plan)
