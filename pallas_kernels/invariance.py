"""Whether a prompt chunk is summed in a window's order, so that a row has the same bits in both.

    with invariant(True):
        ...  # programs traced here, as with `jax.default_matmul_precision`

Windows are the same either way. Without it, chunks take the quickest order, and dense products go to cuBLAS.
"""

import jax

invariant = jax.make_user_context(False)
