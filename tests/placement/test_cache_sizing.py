import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_jax.placement.cache_sizing import CacheSizing


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    words=st.lists(st.sampled_from([8, 12, 20, 36]), min_size=1, max_size=9),
    experts=st.integers(8, 40),
    room=st.integers(0, 30_000),
    borrowed=st.integers(0, 5_000),
)
def test_slots_fit_their_room_overlap_nowhere_and_cover_the_loan(words, experts, room, borrowed):
    window = 8
    sizing = CacheSizing(tuple(words), experts, window, room, borrowed)
    fixed = sizing.most_fixed
    layout = sizing.lay_out(fixed)
    assert layout.nbytes <= max(room, 4 * window * sum(set(words)))
    if fixed and layout.nbytes < sizing.all_bytes - 4 * sum(words):
        assert layout.lent_bytes >= borrowed

    rows = []
    for slots in layout.classes:
        layers = words.count(slots.size.words)
        assert slots.size.fixed == fixed * layers
        assert slots.size.kept >= min(window, experts - fixed) and slots.size.slots <= experts * layers
        for slot in range(slots.first, slots.lent.stop):
            first = slots.first_row + (slot - slots.first) * slots.rows
            if slot >= slots.lent.start:
                first = slots.first_lent_row + (slot - slots.lent.start) * slots.rows
            assert (first >= layout.kept_rows) == (slot >= slots.lent.start)
            rows += range(first, first + slots.size.words // layout.row_words)
    np.testing.assert_array_equal(sorted(rows), np.arange(layout.nbytes // 4 // layout.row_words))
