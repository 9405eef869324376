import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes may share one GPU

import jax

jax.config.update("jax_num_cpu_devices", 3)
