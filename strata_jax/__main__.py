import sys

from strata_jax.cli.main import main

sys.exit(main())
