"""Which test files run in one worker, and in what order. Each worker traces and loads its own programs."""

from xdist.scheduler import LoadFileScheduling

from tests.compiler_effort import TESTS_OF_ROUNDING

# Files that share models and programs, by beginning. The longest match counts, and any other file runs on its own.
# Files that empty JAX's caches come after those whose programs they share.
# Long groups come first, so that the workers end together on short ones.
GROUPS = [
    # Granite's golden test then gets the memory that the last notebook has freed, and its file from the page cache.
    ["tests/test_notebooks.py", "tests/model/test_transformers.py", "tests/engine/test_packaged_head.py"],
    [*TESTS_OF_ROUNDING, "tests/manual/test_installs.py"],
    [
        "tests/engine/",
        "tests/placement/test_expert_cache.py",
        "tests/engine/test_interface.py",
        "tests/placement/test_binding.py",
        # These have models of their own. Among the others, they would fill the room for programs (see conftest.py).
        "tests/engine/test_disk.py",
        "tests/engine/test_small_card.py",
        "tests/engine/test_pages.py",
    ],
    ["tests/server/", "tests/cli/", "tests/manual/", "tests/experiments/", "tests/experiments/test_check_model.py"],
    ["tests/model/", "tests/model/test_serving.py"],
    ["tests/pallas_kernels/"],
]
_GROUP_OF = {beginning: number for number, group in enumerate(GROUPS) for beginning in group}


def _listed_as(test_id):
    return max(filter(test_id.startswith, _GROUP_OF), key=len, default=None)


def rank(test_id):
    """To sort the tests by."""
    return [*_GROUP_OF, None].index(_listed_as(test_id))


class GroupScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        beginning = _listed_as(nodeid)
        return f"group {_GROUP_OF[beginning]}" if beginning else super()._split_scope(nodeid)
