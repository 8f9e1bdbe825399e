import csv
from pathlib import Path

import pytest
import torch

from duplex_model import minicpmo
from duplex_model.errors import StartupError
from duplex_model.minicpmo.loading.checkpoint import read_tensors
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from tests.model.minicpmo.token2wav.small import FLOW_YAML, manifests
from tests.paths import DATA


def test_the_model_asks_for_exactly_the_released_tensors():
    released = {"flow.pt": {}, "hift.pt": {}}
    with (DATA / "full" / "token2wav-tensors.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            released[row["file"]][row["name"]] = tuple(map(int, row["shape"].split("x")))
    config = Token2WavConfig.read(Path(minicpmo.__file__).parent / "full_size" / "flow.yaml")
    assert manifests(config) == released


def read_config(tmp_path, text):
    (tmp_path / "flow.yaml").write_text(text)
    return Token2WavConfig.read(tmp_path / "flow.yaml")


def test_tags_are_read_as_data_and_references_are_followed(tmp_path):
    made = tmp_path / "made"
    header = f"""\
seed: !apply:os.mkdir ['{made}']
again: !!python/object/apply:os.mkdir ['{made}']
tokenizer: !name:some.function
layers: 2
"""
    config = read_config(tmp_path, header + FLOW_YAML.replace("depth: 2", "depth: !ref <layers>"))
    assert config == read_config(tmp_path, FLOW_YAML)
    assert not made.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FLOW_YAML.replace("depth: 2", ""), "lacks the key 'depth'"),
        (FLOW_YAML.replace("up_stride: 2", "up_stride: 4"), "up_stride is 4"),
        (FLOW_YAML.replace("depth: 2", "depth: !ref <nowhere>"), "<nowhere>"),
        ("flow: [", "unusable"),
        ("", "unusable"),
    ],
    ids=["missing key", "unsupported", "dangling reference", "not yaml", "empty"],
)
def test_an_unusable_configuration_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(tmp_path, text)


@pytest.mark.parametrize("zipped", [True, False])
def test_older_tensor_names_are_accepted(tmp_path, zipped):
    names = ["generator.ups.0.weight_g", "generator.ups.0.weight_v", "conv_pre.bias"]
    stored = {name: torch.tensor(index) for index, name in enumerate(names)}
    torch.save(stored, tmp_path / "hift.pt", _use_new_zipfile_serialization=zipped)
    assert read_tensors(tmp_path / "hift.pt") == {
        "ups.0.parametrizations.weight.original0": 0,
        "ups.0.parametrizations.weight.original1": 1,
        "conv_pre.bias": 2,
    }


@pytest.mark.parametrize(
    "write",
    [
        lambda path: None,
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: torch.save({"weight": path}, path),
        lambda path: torch.save([torch.zeros(1)], path),
    ],
    ids=["missing", "not a checkpoint", "an object", "a list"],
)
def test_an_unusable_tensor_file_is_named(tmp_path, write):
    write(tmp_path / "flow.pt")
    with pytest.raises(StartupError, match=r"flow\.pt"):
        read_tensors(tmp_path / "flow.pt")
