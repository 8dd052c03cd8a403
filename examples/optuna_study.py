"""An Optuna study with a run for each trial. A finding prunes the trial that blows up."""

import optuna

import monitor_client as mc


def objective(trial):
    """The number of steps that gradient descent needs."""
    rate = trial.suggest_categorical("lr", [0.01, 0.1, 3.0])
    with mc.run("study", config=trial.params, stop_on=["non_finite", "blow_up"]):
        x, step = 5.0, 0
        while not mc.snapshot("loss", x * x, step) < 1e-6:
            x, step = x - rate * 2 * x, step + 1
            if mc.should_stop():
                raise optuna.TrialPruned
    return step


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
print(study.best_params)
