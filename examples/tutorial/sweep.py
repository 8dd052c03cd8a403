"""The tutorial's sweep: which learning rate is best for the network of training.py?"""

from training import images, train

import monitor_client as mc

for rate in (0.0003, 0.003, 0.03, 0.3):
    for seed in range(3):
        with mc.run("digits", config={"rate": rate, "seed": seed}, tags=["rates"]):
            train(images, rate, seed)

runs = mc.list_runs("tag=rates")
print(runs.groupby("config.rate")["val/loss"].mean().round(2))
