"""Optimistix fits a Michaelis-Menten curve to the puromycin data (Treloar 1974)."""

import jax.numpy as jnp
import optimistix

import monitor_client as mc

concentration = jnp.repeat(jnp.array([0.02, 0.06, 0.11, 0.22, 0.56, 1.10]), 2)
rate = jnp.array([76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])


def residuals(parameters, _):
    return parameters["top"] * concentration / (parameters["half"] + concentration) - rate


def solve(guess):
    solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
    return optimistix.least_squares(residuals, solver, guess).value


# Without select, watch prints the carry's leaves. Two lines of that are:
#    3  float32[]   starts as guess['half'], ends as result['half']
#    4  float32[]   starts as guess['top'], ends as result['top']
watched = mc.watch(solve, "fit", select=lambda carry: {"half": carry[3], "top": carry[4]})
print(watched({"half": jnp.array(1.0), "top": jnp.array(100.0)}))
