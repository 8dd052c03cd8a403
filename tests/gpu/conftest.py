from importlib.util import find_spec

from harness.platforms import ON_ACCELERATOR

# CUDA's plugin would disturb the other tests, so tests/run gives it only to these.
collect_ignore_glob = [] if ON_ACCELERATOR or find_spec("jax_cuda12_plugin") else ["*"]
