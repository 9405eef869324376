"""Models by name, through the real client and a hub on loopback."""

import json
import shutil
from types import SimpleNamespace

import chex
import pytest
from huggingface_hub import constants, file_download

from strata_jax import Engine
from strata_jax.checkpoint import describe, open_checkpoint
from strata_jax.checkpoint.hub import snapshots
from strata_jax.checkpoint.hub_names import HubName
from strata_jax.cli import inspect
from strata_jax.errors import StrataError
from strata_jax.runners.synth_gguf import generate
from tests.checkpoint.files import GOLDEN, SMALL, load_folder, load_gguf, save_folder, save_gguf, values_of
from tests.checkpoint.mock_hub import MockHub

SHARDS = [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
SIDECAR = "MTP/mtp-m-Q4_0.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))  # between its retries
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def pack(hub, tmp_path, small):
    """A repository as Unsloth lays one out."""
    generate("tiny-qwen4exp", tmp_path / "m-Q4_K_M.gguf", f32=True, mtp="none", shards=3, overrides=SMALL)
    hub.files = {name: (tmp_path / name.partition("/")[2]).read_bytes() for name in SHARDS}
    hub.files |= {
        "m-Q8_0.gguf": small(seed=1).read_bytes(),
        SIDECAR: small(mtp="only").read_bytes(),
        "MTP/mtp-m-BF16.gguf": small(mtp="only", seed=1).read_bytes(),
        "mmproj-F16.gguf": b"pictures",
        "config.json": b"{}",
    }
    return hub


def assert_same(model, path):
    wanted = open_checkpoint(path)
    chex.assert_trees_all_equal(values_of(model.tensors), values_of(wanted.tensors))
    chex.assert_trees_all_equal(values_of(model.draft.tensors), values_of(wanted.draft.tensors))


@pytest.mark.parametrize("name", ["me/pack:Q4_K_M", "me/pack:q4_k_m", f"me/pack/{SHARDS[1]}"])
def test_all_shards_and_the_nearest_sidecar_are_downloaded(pack, small, name):
    model = open_checkpoint(name)
    assert pack.downloaded() == {*SHARDS, SIDECAR}
    pack.stop()
    assert_same(model, small())
    assert model.name == "m-Q4_K_M"
    assert model.tensors["per_layer_token_embd"].take([3]).tolist() == [
        model.tensors["per_layer_token_embd"].read()[3].tolist()
    ]


def test_no_sidecar_is_fetched_unless_it_is_needed(pack, small):
    assert_same(open_checkpoint("me/pack:Q8_0"), small(seed=1))
    assert open_checkpoint("me/pack:Q4_K_M", mtp="none").draft is None
    assert pack.downloaded() == {"m-Q8_0.gguf", *SHARDS}
    assert_same(open_checkpoint("me/pack:Q4_K_M"), small())


def test_a_draft_head_by_name(pack, small):
    assert_same(open_checkpoint(small(mtp="none"), mtp=f"me/pack/{SIDECAR}"), small())
    assert pack.downloaded() == {SIDECAR}


def test_a_repository_with_one_model_needs_no_tag_and_brings_its_table(hub, tmp_path, small):
    metadata, arrays = load_gguf(small())
    table = {name: arrays.pop(name) for name in ["per_layer_token_embd.weight"]}
    for name, tensors in {"no-ple-m.gguf": arrays, "ple-m.gguf": table}.items():
        hub.files[name] = save_gguf(tmp_path / "part.gguf", metadata, tensors).read_bytes()
    assert_same(open_checkpoint("me/pack"), small())
    assert hub.downloaded() == hub.files.keys()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("me/pack", "several models"), ("me/pack:Q2_K", "no Q2_K model"), ("me/pack/m.gguf", "no such file")],
)
def test_an_ambiguous_or_missing_name_lists_the_choices(pack, name, cause):
    with pytest.raises(StrataError, match=cause) as caught:
        open_checkpoint(name)
    sizes = sum(len(pack.files[shard]) for shard in SHARDS), len(pack.files["m-Q8_0.gguf"])
    assert [line.split() for line in str(caught.value).splitlines()[1:]] == [
        [f"{sizes[0] / 2**20:.2f}", "MiB", "me/pack:Q4_K_M"],
        [f"{sizes[1] / 2**20:.2f}", "MiB", "me/pack:Q8_0"],
    ]
    assert not pack.transfers


@pytest.mark.parametrize(
    ("tag", "meant"),
    [
        ("F16", "m-F16.gguf"),
        ("Q4_K_M", "m-MTP-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "UD-Q4_K_XL/m-00001-of-00002.gguf"),
        ("Q4_K", "simple.q4_k.gguf"),
    ],
)
def test_a_tag_is_a_whole_word(tag, meant):
    names = ["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "mtp-m-F16.gguf", "m-MTP-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"]
    names += ["UD-Q4_K_XL/m-00001-of-00002.gguf", "UD-Q4_K_XL/m-00002-of-00002.gguf", "simple.q4_k.gguf"]
    assert HubName("me/pack", tag).choose_gguf(dict.fromkeys(names, 1)) == meant


@pytest.mark.parametrize("word", ["mtp", "MTP", "imatrix", "ple"])
def test_the_header_tells_a_model_from_companions_with_like_names(hub, tmp_path, small, word):
    model, sidecar = f"m-{word}-Q4_K_M.gguf", "m-v2-mtp-Q4_K_M.gguf"
    encoder = save_gguf(tmp_path / "v.gguf", {"general.architecture": "clip"}, {"v.blk.0.attn_q.weight": [[1]]})
    hub.files = {
        model: small(mtp="none").read_bytes(),
        "m-mtp-Q4_0.gguf": small(seed=1).read_bytes(),  # a whole model, which is no sidecar
        sidecar: small(mtp="only").read_bytes(),
        "m-mtp.mmproj-Q4_K_M.gguf": encoder.read_bytes(),
    }
    assert_same(open_checkpoint("me/pack:Q4_K_M"), small())
    assert hub.downloaded() == {model, sidecar}


def test_a_cut_connection_is_taken_up_where_it_broke(pack, small):
    pack.cut = lambda name, start: 50_000 if name == SHARDS[1] and not start else None
    assert_same(open_checkpoint("me/pack:Q4_K_M"), small())
    assert (SHARDS[1], 50_000, len(pack.files[SHARDS[1]]), True) in pack.transfers


@pytest.mark.parametrize("damaged", [False, True])
def test_a_download_that_failed_is_taken_up_by_the_next(pack, tmp_path, small, damaged):
    pack.cut = lambda name, start: 50_000 if name == SHARDS[2] else None
    with pytest.raises(StrataError, match="fetching from the Hugging Face hub failed"):
        open_checkpoint("me/pack:Q4_K_M")
    pack.cut, pack.transfers = lambda *_: None, []
    if damaged:
        [partial] = tmp_path.glob("cache/*/blobs/*.incomplete")
        partial.write_bytes(bytes(50_000))
        with pytest.raises(StrataError, match="was damaged"):
            open_checkpoint("me/pack:Q4_K_M")
    assert_same(open_checkpoint("me/pack:Q4_K_M"), small())
    assert (SHARDS[2], 50_000, len(pack.files[SHARDS[2]]), True) in pack.transfers
    assert pack.downloaded() == ({SHARDS[2], SIDECAR} if damaged else {SIDECAR})


@pytest.mark.parametrize("how", ["unreachable", "HF_HUB_OFFLINE"])
def test_the_cache_serves_when_offline(pack, small, monkeypatch, caplog, how):
    open_checkpoint("me/pack:Q4_K_M")
    if how == "unreachable":
        pack.stop()
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(open_checkpoint("me/pack:Q4_K_M"), small())
    assert "using only the cache" in caplog.text
    with pytest.raises(StrataError, match=r"(?s)in the cache, the repository has no Q8_0 model.*me/pack:Q4_K_M"):
        open_checkpoint("me/pack:Q8_0")


def test_a_pack_that_is_uploaded_anew_is_not_fetched_again(pack, small):
    del pack.files["mmproj-F16.gguf"]  # it is unusable, so it is never kept, and its header is read each time
    open_checkpoint("me/pack:Q8_0")
    pack.files["m-Q8_0.gguf"], pack.transfers = small(seed=2).read_bytes(), []
    assert_same(open_checkpoint("me/pack:Q8_0"), small(seed=1))
    assert not pack.transfers


def test_a_mirror_that_lags_gives_the_commit_that_it_holds(pack):
    pack.latest_commit = "f" * 40
    open_checkpoint("me/pack:Q8_0")
    assert [each.name for each in snapshots("me/pack")] == [pack.commit]


def test_an_empty_repository_is_named_as_such(hub):
    with pytest.raises(StrataError, match=r"repository .* is empty"):
        open_checkpoint("me/pack")


def test_a_download_that_cannot_fit_is_refused_first(pack, monkeypatch):
    needed = sum(len(pack.files[name]) for name in (*SHARDS, SIDECAR))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(StrataError, match=f"needs {needed / 2**20:.2f} MiB, and .*cache has .* free"):
        open_checkpoint("me/pack:Q4_K_M")
    assert not pack.downloaded()


def test_a_model_that_cannot_run_is_refused_before_its_download(hub, tmp_path, small):
    metadata, arrays = load_gguf(small())
    rotated = save_gguf(tmp_path / "rotated.gguf", metadata | {"prism.hadamard.version": 1}, arrays)
    hub.files["m.gguf"] = rotated.read_bytes()
    with pytest.raises(StrataError, match="Hadamard"):
        open_checkpoint("me/pack")
    assert not hub.downloaded()


def test_a_model_that_would_not_fit_is_refused_before_its_download(pack):
    with pytest.raises(StrataError, match="--vram-limit"):
        Engine.load("me/pack:Q4_K_M", vram_limit="64KiB")
    assert not pack.downloaded()


def test_inspect_plans_from_the_headers_alone(pack, tmp_path, small, capsys):
    inspect.run({"model": "me/pack:Q4_K_M", "json": True, "plan": True})
    shown, wanted = json.loads(capsys.readouterr().out), describe(open_checkpoint(small()))
    assert (shown["config"], shown["bytes"]) == (wanted["config"], wanted["bytes"])
    assert shown["draft"]["source"] == f"me/pack/{SIDECAR}"
    assert shown["plan"]["stages"]
    assert max(each.stop for each in pack.transfers) <= 1 << 16
    assert not (tmp_path / "cache").exists()


def test_a_mirror_that_ignores_ranges(hub, tmp_path):
    path = generate("tiny-qwen3", tmp_path / "m.gguf", overrides={"vocab": 8000, "layers": 1})
    hub.files["m.gguf"], hub.honours_ranges = path.read_bytes(), False
    assert open_checkpoint("me/pack", download=False).vocabulary == open_checkpoint(path).vocabulary
    assert len(hub.transfers) > 2


@pytest.fixture
def folder(hub, tmp_path):
    remote = save_folder(tmp_path / "remote", *load_folder(GOLDEN / "hf-llama"), 2)
    hub.files = {file.name: file.read_bytes() for file in remote.iterdir()}
    hub.files |= {"tokenizer.json": b"{}", "tokenizer_config.json": b"{ }"}
    hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "m.gguf"], b"other")
    return hub


def test_safetensors_are_fetched_once_and_only_what_is_needed(folder):
    assert open_checkpoint("me/pack", download=False).config.layers == 2
    assert not [name for name in folder.downloaded() if name.endswith(".safetensors")]
    assert open_checkpoint("me/pack").name == "me/pack"
    assert folder.files.keys() - folder.downloaded() == {"pytorch_model.bin", "consolidated.safetensors", "m.gguf"}
    folder.requests.clear()
    cached, wanted = open_checkpoint("me/pack"), open_checkpoint(GOLDEN / "hf-llama")
    chex.assert_trees_all_equal(values_of(cached.tensors), values_of(wanted.tensors))
    assert not folder.requests


def test_safetensors_without_a_tokenizer_open_offline(folder, caplog):
    del folder.files["tokenizer.json"]
    open_checkpoint("me/pack")
    folder.stop()
    assert open_checkpoint("me/pack").config.layers == 2
    assert "using only the cache" in caplog.text


def test_the_weights_of_an_unknown_architecture_are_not_fetched(folder):
    folder.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(StrataError, match="unknown architecture"):
        open_checkpoint("me/pack")
    assert not [each for each in folder.transfers if each.name.endswith(".safetensors")]


def test_an_unknown_repository_gets_one_line(hub):
    with pytest.raises(StrataError, match=r"^me/other: no such file, and the .* hub has no such repository.*$"):
        open_checkpoint("me/other")


@pytest.mark.parametrize(
    "typo", ["model", "models/m.gguf", "./me/pack", "/me/pack", "a/b/c", "here/pack", "here/pack/m.gguf", ""]
)
def test_a_mistyped_path_is_no_hub_request(hub, tmp_path, typo):
    (tmp_path / "here").mkdir()
    with pytest.raises(StrataError, match="no such file or folder"):
        open_checkpoint(typo)
    assert not hub.requests


def test_one_picture_encoder_is_fetched_with_the_model(hub):
    encoder = (GOLDEN / "mmproj-converted-sees-qwen35.gguf").read_bytes()
    hub.files = {"Q8_0/m-Q8_0.gguf": (GOLDEN / "converted-sees-qwen35.gguf").read_bytes()}
    hub.files |= {f"mmproj-{kind}.gguf": encoder + bytes(i) for i, kind in enumerate(("F32", "F16", "BF16"))}
    assert open_checkpoint("me/pack", download=False).encoder.source == "me/pack/mmproj-F16.gguf"
    assert not hub.downloaded()
    assert open_checkpoint("me/pack", mmproj="none").encoder is None
    assert hub.downloaded() == {"Q8_0/m-Q8_0.gguf"}
    found, named = (open_checkpoint("me/pack", mmproj=each).encoder for each in (None, "me/pack/mmproj-F32.gguf"))
    assert hub.downloaded() == {"Q8_0/m-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"}
    hub.transfers = []
    assert open_checkpoint("me/pack").encoder and not hub.transfers
    hub.stop()
    chex.assert_trees_all_equal(values_of(found.tensors), values_of(named.tensors))


def test_a_folder_on_the_hub_brings_its_scale_of_pixels(hub):
    hub.files = {path.name: path.read_bytes() for path in (GOLDEN / "sees-qwen35moe").iterdir()}
    assert open_checkpoint("me/pack").encoder.config.pixel_mean == (0.4, 0.5, 0.6)
