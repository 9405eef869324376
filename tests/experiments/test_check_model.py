"""llama.cpp is played by this engine here, with faults planted. Only the picture needs the real one."""

import sys
import types
import unicodedata

import numpy as np
import pytest

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.runners import activation_peak, picture_check
from strata_jax.runners.check_model import check_model
from tests.checkpoint.files import GOLDEN, SMALL, load_gguf, save_gguf
from tests.experiments.models import one_layer_model


@pytest.fixture
def check(tiny_model, shape, tmp_path, text, questions, monkeypatch):
    def model(seed):
        return str(one_layer_model(tiny_model, seed))

    def run(seed=0, tokenize=lambda text, ids: ids):
        class Llama:
            def __init__(self, path, **_):
                self.engine = Engine.load(model(seed), **shape)
                self.close = self.engine.close

            def eval(self, ids):
                self.scores = self.engine.logits(ids)

            def tokenize(self, text, **_):
                return tokenize(text, self.engine.encode(text.decode()))

        monkeypatch.setitem(sys.modules, "llama_cpp", types.SimpleNamespace(Llama=Llama, __version__="0"))
        return check_model(model(0), shape, tmp_path, text=text, questions=questions, max_new=4)

    return run


@pytest.mark.slow
def test_agreement_passes_and_the_report_names_no_folder(check, tmp_path):
    assert check()
    written = (tmp_path / "report.md").read_text()
    assert written.startswith("# Model check: PASS") and "qwen3moe" in written and str(tmp_path.parent) not in written
    assert "The largest activation is" in written


@pytest.mark.parametrize(("gain", "fits"), [(500, True), (50_000, False)])
def test_the_peak_is_the_largest_activation(tmp_path, gain, fits):
    """Every token is one unit vector, which the first norm turns into 8 times its weight."""
    metadata, arrays = load_gguf(GOLDEN / "converted-qwen3.gguf")
    arrays["token_embd.weight"] = np.tile(np.eye(64)[0], (128, 1))
    arrays["blk.0.attn_norm.weight"] = np.full(64, gain)
    arrays["blk.0.attn_v.weight"] /= gain
    model = save_gguf(tmp_path / "m.gguf", metadata, arrays)
    peak = activation_peak.measure(model, {"max_context": 64, "prefill": 8}, list(range(8)))
    assert peak.value == pytest.approx(8 * gain, rel=1e-3)
    assert (peak.fits, peak.matrix[1]) == (fits, 64)


def test_other_logits_fail_and_a_peer_that_does_not_normalise_passes(check, report, tmp_path):
    assert not check(seed=1, tokenize=lambda text, ids: ids if unicodedata.is_normalized("NFC", text.decode()) else [])
    assert report()["combining marks"][-1] == "PASS"
    written = (tmp_path / "report.md").read_text()
    assert "given the NFC of: combining marks." in written
    assert "No picture was compared, as the model has no picture encoder." in written
    assert [report()[row][-1] for row in ("the text", "as a prompt", "by the decoding program")] == [
        "PASS",
        *["FAIL"] * 2,
    ]


def test_a_lost_token_fails(check, report):
    assert not check(tokenize=lambda text, ids: ids[:-1] if b"\t" in text else ids)
    assert report()["white space"][-1].endswith("and None in llama.cpp") and report()["as a prompt"][-1] == "PASS"


@pytest.mark.slow
@pytest.mark.parametrize("same_encoder", [True, False])
def test_a_picture_is_compared_with_the_real_llama_cpp(
    tiny_model, shape, tmp_path, text, questions, report, monkeypatch, same_encoder
):
    pytest.importorskip("llama_cpp.mtmd_cpp")
    sizes = SMALL | {"experts": 0, "vocab": 1024, "encoder": "tiny"}
    model, other = (tiny_model("tiny-qwen35", f32=True, mtp="none", seed=seed, **sizes) for seed in (0, 1))
    shown, ask = open_checkpoint(model if same_encoder else other).encoder, picture_check.ask_llama_cpp
    monkeypatch.setattr(picture_check, "ask_llama_cpp", lambda path, sample: ask(path, sample._replace(encoder=shown)))
    assert check_model(str(model), shape, tmp_path, text=text, questions=questions, max_new=2) == same_encoder
    verdicts = [report()[row][-1] for row in ("as a prompt", "after a picture")]
    assert verdicts == ["PASS", "PASS" if same_encoder else "FAIL"]
    assert str(tmp_path.parent) not in (tmp_path / "report.md").read_text()


def test_without_llama_cpp_the_message_says_what_to_install(moe, tmp_path, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(StrataError, match="pip install llama-cpp-python"):
        check_model(moe, {}, tmp_path, text=text, questions=None, max_new=4)
