"""Lowers a function for a platform that this machine does not have, and checks its callbacks."""

import re
from contextlib import contextmanager
from unittest import mock

import jax
from jax.interpreters import mlir

from monitor_client.tracing import via_callback, via_step_output

PLATFORMS = ["cuda", "tpu"]
ON_ACCELERATOR = jax.default_backend() != "cpu"


@contextmanager
def as_on_an_accelerator():
    """New code takes an accelerator's ways, and so the CPU can test what they compute."""
    otherwise = lambda *operands, default, **_: default(*operands)
    with (
        mock.patch.object(via_callback.Target, "on_cpu", False),
        mock.patch.object(via_step_output, "_is_on_cpu", return_value=False),
        mock.patch.object(jax.lax, "platform_dependent", otherwise),
    ):
        yield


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
    assert all(recvs for *_, recvs, _ in served)  # or the program would not wait for the callback
    casts = re.findall(r"bitcast_convert.*", text)
    assert {bits for cast in casts for bits in re.findall(r"[fi](\d+)\w*>", cast)} <= {"32"}
    assert not custom
    assert sorted(channels) == sorted(n for *_, sends, recvs, _ in served for n in sends + recvs)
    assert len(set(channels)) == len(channels)
    return len(served)
