"""What Hydra's launchers need, so that a sweep stays on this machine and ends when btdsec does."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import hydra
from omegaconf import OmegaConf

from btdsec.tasks.settings import CONFIG_MODULE, plain_errors
from btdsec.tracer import linux

# Left alone, both start one job on every core, and each job holds a network and runs threads of its own.
DEFAULTS = {
    "joblib": {"hydra.launcher.n_jobs": "2"},
    "ray": {"hydra.launcher.ray.remote.num_cpus": "1", "hydra.launcher.ray.init.include_dashboard": "false"},
}


def defaults(overrides: Sequence[str]) -> list[str]:
    """Overrides for the chosen launcher's keys that the user has not set."""
    given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in overrides)}
    chosen = DEFAULTS.get(given.get("hydra/launcher", ""), {})
    return [f"++{key}={value}" for key, value in chosen.items() if key not in given]


def contained(job: Sequence[str]) -> AbstractContextManager[object]:
    """The context to launch in. `job` is the overrides of any one job, which may choose the launcher indirectly."""
    with plain_errors(), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        config = hydra.compose("config", list(job), return_hydra_config=True).hydra
    if config.launcher._target_.endswith(".JoblibLauncher"):
        return _mortal_workers()
    address = OmegaConf.select(config, "launcher.ray.init.address") or os.environ.get("RAY_ADDRESS")
    if config.launcher._target_.endswith(".RayLauncher") and address in (None, "local"):
        return _local_ray(dashboard=bool(OmegaConf.select(config, "launcher.ray.init.include_dashboard")))
    return nullcontext()


def _mortal_workers() -> AbstractContextManager[object]:
    """joblib's workers outlive a parent that is killed, and so would the binaries that they run."""
    from joblib import parallel

    mortal = partial(parallel.LokyBackend, initializer=linux.die_with, initargs=(os.getpid(),))
    # Hydra's launcher asks for this backend by name, and passes on no initializer.
    return patch.dict(parallel.BACKENDS, loky=mortal)


@contextmanager
def _local_ray(dashboard: bool) -> Iterator[None]:
    """Ray listens on the machine's own address, and its API server asks cloud metadata addresses where it runs.

    The server does so with usage reports and the dashboard both off, and no setting stops it. Jobs do not need it.
    """
    with patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):  # despite its name, on Linux too
        from ray._private import node, ray_constants

        server = nullcontext() if dashboard else patch.object(node.Node, "start_api_server")
        # Hydra has imported Ray with its plugins, and Ray has read the variable by now.
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False), server:
            yield
