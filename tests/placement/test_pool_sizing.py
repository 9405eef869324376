import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_jax.placement.footprint import LayerExperts
from strata_jax.placement.pool_sizing import PoolSizing

WINDOW, PAGE_ROWS = 8, 7


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    rows=st.lists(st.sampled_from([2, 3, 5, 9]), min_size=1, max_size=9),
    experts=st.integers(8, 40),
    room=st.integers(0, 1900),
    loans=st.lists(st.integers(1, 300), max_size=3),
    pages=st.integers(1, 20),
)
def test_slots_fit_their_room_overlap_nowhere_and_cover_the_loans_and_the_pages(rows, experts, room, loans, pages):
    """Sizes are in rows of 128 bytes."""
    layers = tuple(LayerExperts(experts, 32 * each, 0) for each in rows)
    loans = tuple(sorted((128 * each for each in loans), reverse=True))
    sizing = PoolSizing(layers, WINDOW, PAGE_ROWS, pages, 128 * room, loans)
    layout = sizing.lay_out()
    assert layout.nbytes - 128 * PAGE_ROWS * layout.own_pages <= 128 * max(room, WINDOW * sum(set(rows)))
    assert len(layout.page_starts) >= pages
    has_room = sizing.least_room + 128 * PAGE_ROWS * (len(loans) + 1) <= 128 * room  # pages are rounded too
    if has_room and layout.nbytes < sizing.expert_bytes - 128 * sum(rows):
        assert all(layout.lent_bytes(arrays) >= loan for arrays, loan in enumerate(loans, 1))

    slot_at, edges = np.full(layout.nbytes // 128, -1), np.cumsum(layout.array_rows)
    for slots in layout.classes:
        count = rows.count(slots.rows)
        assert slots.size.slots <= experts * count
        counts = [slots.size.kept, *slots.size.lent]
        for array, (first_row, number) in enumerate(zip(slots.first_rows, counts, strict=True)):
            own = slot_at[first_row : first_row + number * slots.rows]
            assert (own == -1).all() and edges[array] - layout.array_rows[array] <= first_row <= edges[array] - len(own)
            own[:] = slots.first + sum(counts[:array]) + np.arange(len(own)) // slots.rows
    assert (slot_at == -1).sum() == PAGE_ROWS * layout.own_pages

    page_rows = (layout.page_starts[:, None] + np.arange(PAGE_ROWS)).ravel()
    assert len(set(page_rows)) == len(page_rows) and page_rows.max() < edges[0]
    under = layout.slots_under(range(len(layout.page_starts)))
    assert set(np.flatnonzero(under)) == set(slot_at[page_rows]) - {-1}
    for slots in layout.classes:
        assert (~under[slots.within(1)]).sum() >= min(WINDOW, experts)
