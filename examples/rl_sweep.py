"""Trains an agent with 4 rates and 8 seeds in one jit. It must keep a falling pole upright."""

import jax
import jax.numpy as jnp

import monitor_client as mc

ENVIRONMENTS, UPDATES, HORIZON, LONGEST = 8, 60, 50, 100


def act(weights, env, key, step, lane):
    """One step of one environment, which starts again when its episode is over."""
    angle, speed, episode_return = env
    action_key, start_key = jax.random.split(key)
    seen = jnp.array([angle, speed]) * 5
    chance = jax.nn.sigmoid(weights @ seen)
    push = jax.random.bernoulli(action_key, chance)
    speed += 0.1 * angle + jnp.where(push, 0.03, -0.03)
    env = jnp.array([angle + 0.2 * speed, speed, episode_return + 1])
    fell = abs(env[0]) > 0.3
    done = fell | (env[2] == LONGEST)

    # The environments of a lane share its chain, and those that are not done record nothing.
    mc.snapshot("episode_return", env[2], step, when=done, chain=lane)

    start = jnp.array([0.05 * jax.random.normal(start_key), 0.0, 0.0])
    return jnp.where(done, start, env), ((push - chance) * seen, fell)


def train(rate, seed, lane):
    def play(carry, step):
        weights, envs = carry
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), ENVIRONMENTS)
        envs, taken = jax.vmap(act, (None, 0, 0, None, None))(weights, envs, keys, step, lane)
        return (weights, envs), taken

    def update(carry, steps):
        """REINFORCE, with a penalty for each fall."""
        (weights, envs), (scores, fell) = jax.lax.scan(play, carry, steps)
        discount = lambda later, now: (jnp.where(now, -1.0, 0.9 * later),) * 2
        _, returns = jax.lax.scan(discount, jnp.zeros(ENVIRONMENTS), fell, reverse=True)
        gradient = ((returns - returns.mean())[..., None] * scores).mean((0, 1))
        return (weights + rate * gradient, envs), None

    steps = jnp.arange(UPDATES * HORIZON).reshape(UPDATES, HORIZON)
    (weights, _), _ = jax.lax.scan(update, (jnp.zeros(2), jnp.zeros((ENVIRONMENTS, 3))), steps)
    return weights


rates, seeds = jnp.meshgrid(jnp.array([0.1, 3.0, 10.0, 10_000.0]), jnp.arange(8), indexing="ij")
lanes = jnp.arange(rates.size).reshape(rates.shape)

with mc.run("pole", chains={"lr": rates, "seed": seeds}) as run:
    jax.jit(mc.buffered(jax.vmap(jax.vmap(train))))(rates, seeds, lanes)

table = mc.list_runs(f"id={run.id}", by_chain=True)
print(table.groupby("config.lr")["episode_return"].mean())
