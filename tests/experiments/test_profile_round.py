import pytest

from strata_jax import StrataError
from strata_jax.runners import profile_round
from strata_jax.runners.traces import Event, device_events

ROUND = [  # kernel, program, start and duration within a round of 100 us
    ("loop_select_fusion_1", "jit_open_window", 0, 1),
    ("loop_select_fusion", "jit_open_window", 1, 1),
    ("matmul_mosaic_gpu_kernel", "jit_verify", 40, 10),
    ("expert_fetch_mosaic_gpu_kernel", "jit_verify", 52, 8),
    ("matmul_mosaic_gpu_kernel", "jit_verify", 60, 30),
    ("MemcpyD2H", "", 98, 2),
]


def trace(rounds, start=0):
    return [
        Event(name, start + 100 * number + offset, duration, program)
        for number in range(rounds)
        for name, program, offset, duration in ROUND
    ]


def test_the_table_covers_the_steady_rounds_after_the_last_prompt(tmp_path):
    events = [*trace(5), Event("gemm", 600, 300, "jit_layer"), *trace(7, start=1000)]
    rounds = profile_round.steady_rounds(events)
    assert [each[0].start_us for each in rounds] == [1200, 1300, 1400, 1500]
    *lines, summary = profile_round.table(rounds).splitlines()
    rows = {line[:44].strip(): line[44:].split() for line in lines}
    assert rows["matmul"] == rows["verify"] == ["2.0", "40.0", "20.0"]
    assert rows["loop_select_fusion"] == ["2.0", "2.0", "1.0"]
    assert (rows["expert fetch"][1], rows["hand-off"][1], rows["all"][:2]) == ("8.0", "2.0", ["6.0", "52.0"])
    assert summary == "4 rounds of 100 us; idle 48.0%, or 3.7% without the gaps between programs"
    profile_round.draw(rounds, str(tmp_path / "timeline.png"))
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_too_little_is_refused(tmp_path):
    with pytest.raises(StrataError, match="3 rounds"):
        profile_round.steady_rounds(trace(3))
    with pytest.raises(StrataError, match="no profiler trace"):
        device_events(tmp_path)
