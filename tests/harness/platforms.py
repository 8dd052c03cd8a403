"""Lowers a function for a platform that this machine does not have, and checks its callbacks."""

import re
from unittest import mock

import jax
from jax.interpreters import mlir

PLATFORMS = ["cuda", "tpu"]


def callbacks_on(platform, function, *arguments):
    """How many ways to the host the program has. Each must be one that ``platform`` can take.

    JAX's own rules write the program. They ask for the platform's runtime only to hand it each
    callback with its channels, so only that runtime is a stand-in.
    """
    runtime = mock.Mock(["make_python_callback_from_host_send_and_recv"])
    afresh = jax.jit(lambda *arguments: function(*arguments))  # or JAX reuses an earlier lowering
    with mock.patch.object(mlir.ModuleContext, "get_backend", return_value=runtime):
        lowered = afresh.trace(*arguments).lower(lowering_platforms=(platform,))
    text = lowered.as_text()
    custom = [name for name in re.findall(r"custom_call @(\w+)", text) if "python" in name]
    channels = [int(n) for n in re.findall(r"stablehlo\.(?:send|recv)\b.*?handle = (\d+)", text)]
    if platform == "cuda":
        assert (set(custom), channels) == ({"xla_ffi_python_gpu_callback"}, [])
        return len(custom)
    served = [call.args for call in runtime.method_calls]
    assert not custom
    assert sorted(channels) == sorted(n for *_, sends, recvs, _ in served for n in sends + recvs)
    assert len(set(channels)) == len(channels)
    return len(served)
