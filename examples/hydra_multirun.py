"""A run for each job of a Hydra multirun: python hydra_multirun.py -m +lr=0.01,0.1 +seed=0,1"""

import hydra

import monitor_client as mc


@hydra.main(version_base=None)
def main(config):
    with mc.run("multirun", config=config):
        x = 5.0 + config.seed
        for step in range(100):
            x -= config.lr * 2 * x
            mc.snapshot("loss", x * x, step)


main()
