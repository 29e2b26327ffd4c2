"""A plain Hydra app round one perdure run, as a user would write it: `hydra_basic.py -m +strength=1,10 +out=DIR …`."""

import hydra
from omegaconf import DictConfig

import perdure


@hydra.main(config_path=None, version_base=None)
def main(config: DictConfig) -> None:
    parts = ("method", "train", "trainer")
    settings = [f"{part}.{key}={value}" for part in parts for key, value in config[part].items()]
    perdure.run([f"method.strength={config.strength}", f"out={config.out}/{config.strength}", *settings])


main()
