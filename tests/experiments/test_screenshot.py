import pytest

from experiments import screenshot
from tests.engine.seeing import TWO_PAGES, seeing_model
from tests.engine.support import PLAIN, SHAPE


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_both_engines_answer_the_same_texts_with_the_same_bits(tiny_model, tmp_path, together):
    """Its other targets are times."""
    load = SHAPE | TWO_PAGES | PLAIN | {"image_max_tokens": 64}
    screenshot.work(str(seeing_model(tiny_model)), load, tmp_path, width=256, height=128, repeats=2, together=together)
    assert "| Text's bits | the same | the same | yes |" in (tmp_path / "report.md").read_text()
