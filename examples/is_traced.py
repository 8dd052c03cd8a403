"""Ask whether any leaf of a pytree is a tracer, here to check values only when they are known."""

import jax
import jax.numpy as jnp

import monitor_client as mc


def log_scale(params):
    if mc.is_traced(params):
        print("traced: the values are not known yet")
    else:
        print(f"concrete: scale is {params['scale']}")
    return params["power"] * jnp.log(params["scale"])


log_scale({"scale": jnp.array(2.0), "power": 3})
jax.jit(lambda scale: log_scale({"scale": scale, "power": 3}))(2.0)
