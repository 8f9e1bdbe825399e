"""The replicas as a Ray Serve application. A Serve config names `build`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import typer
from ray import serve
from ray.serve._private import replica as ray_replica

from duplex_model.errors import StartupError
from duplex_server.cluster.replica import Replica
from duplex_server.cluster.reports import ReplicaConfig, cluster_key, split_address
from duplex_server.engine.flags import with_engine_flags
from duplex_server.engine.selection import EngineChoice, EngineName, engine_factory
from duplex_server.options import ServerOptions
from duplex_server.options.flags import with_server_flags
from duplex_server.telemetry import logs

_CLOSE_S = 20  # after the drain, before Ray kills the replica


class ReplicaDeployment:
    """Ray places it, checks it and replaces it. No call passes through Ray."""

    async def __init__(self, config: ReplicaConfig) -> None:  # type: ignore[misc]
        logs.choose(config.options)
        logs.start()
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        _keep_rays_port_on(host)
        self._replica = Replica(config, cluster_key(), host)
        try:
            await self._replica.start()
        except StartupError:
            await self._replica.stop()
            raise

    async def check_health(self) -> None:
        self._replica.check()

    async def __del__(self) -> None:
        """Serve awaits this when it stops a replica."""
        if replica := self.__dict__.pop("_replica", None):
            await replica.stop()


def application(config: ReplicaConfig, replicas: int, gpu: bool, variables: Mapping[str, str] | None = None) -> Any:
    """With `gpu`, a replica that cannot load MiniCPM-o fails, and does not quietly serve the CPU engine."""
    if gpu and config.choice.name is EngineName.AUTO:
        config = replace(
            config, choice=replace(config.choice, name=EngineName.MINICPMO, reason="The replica has a GPU.")
        )
    if gpu and config.choice.minicpmo.device != "cuda":
        raise StartupError("Each replica is given a GPU.", "Leave --device out, and choose with CUDA_VISIBLE_DEVICES.")
    variables = {"GRPC_ENABLE_FORK_SUPPORT": "0", **(variables or {})}  # our children only exec
    return serve.deployment(
        name="replica",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(gpu), "runtime_env": {"env_vars": variables}},
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=config.options.drain_seconds + _CLOSE_S,
    )(ReplicaDeployment).bind(config)


def wants_gpu(choice: EngineChoice) -> bool:
    return choice.name is not EngineName.CASCADE and choice.minicpmo.device != "cpu"


def build(args: Mapping[str, Any]) -> Any:
    """`door` is HOST:PORT of its --reports, `flags` is a list of the server's flags, and `drain_file` is a path."""
    door, flags, drain_file = args.get("door"), args.get("flags", []), args.get("drain_file")
    well_typed = isinstance(door, str) and isinstance(flags, list) and isinstance(drain_file, str | None)
    if not (door and well_typed and args.keys() <= {"door", "flags", "drain_file"}):
        raise ValueError('args must have door: "HOST:PORT", and may have only a list of flags and a drain_file.')
    split_address(door)
    configs: list[ReplicaConfig] = []
    parser = typer.Typer(add_completion=False)

    @parser.command()
    @with_engine_flags()
    @with_server_flags
    def read(options: ServerOptions, choice: EngineChoice) -> None:
        path = Path(drain_file) if drain_file else None
        configs.append(
            ReplicaConfig(door, replace(options, api_key=None, turn_secret=None), choice, engine_factory, path)
        )

    parser([str(flag) for flag in flags], standalone_mode=False)
    return application(configs[0], 1, wants_gpu(configs[0].choice))


def _keep_rays_port_on(host: str) -> None:
    """Serve opens a port in each replica on every interface, and has no setting for it."""
    add_port, address = vars(ray_replica)["add_port_to_grpc_server"], f"[{host}]:0" if ":" in host else f"{host}:0"
    vars(ray_replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)
