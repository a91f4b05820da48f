"""Replicas on Ray Serve. Each is an application of its own, so that the frontend can choose among them."""

import logging
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica
from ray.serve.handle import DeploymentHandle

import canter
from canter.api.llm import LLM
from canter.cluster.replica import Commands, Description, Replica, Report
from canter.cluster.shares import cores_each, on_gpu, threads_each
from canter.devices.machine import usable_cores
from canter.errors import CanterError, ResourceError

_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Hosted(Replica):
    """Serve makes this in each replica's process, and again whenever that dies."""

    def __init__(self, model: str, options: Mapping[str, Any], cores: float) -> None:
        super().__init__(partial(_load, model, options, cores))
        # Next, Serve opens a gRPC port on every interface, and has no setting for where. Hold it to the node's own.
        address = build_address(ray.util.get_node_ip_address(), 0)
        vars(serve_replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)


class Handle:
    """The `Remote` for a `Hosted`."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle: Any = handle

    async def open(self) -> Description | CanterError:
        description: Description | CanterError = await self._handle.open.remote()
        return description

    async def reports(self, session: str) -> AsyncGenerator[Report, None]:
        stream = self._handle.options(stream=True).reports.remote(session)
        try:
            async for report in stream:
                yield report
        finally:
            stream.cancel()

    async def obey(self, session: str, commands: Commands) -> None:
        await self._handle.obey.remote(session, commands)


@contextmanager
def deployed(model: str, replicas: int, options: Mapping[str, Any]) -> Iterator[list[Handle]]:
    resources = _reservation(replicas, options)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)  # the links say what matters
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    deployment = serve.deployment(
        Hosted,
        ray_actor_options=resources,
        max_ongoing_requests=16,
        health_check_period_s=2,  # also how soon a death is seen, and a new process begun
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,  # the frontend has drained already
        logging_config=_QUIET,
    )
    prefix = f"canter-{secrets.token_hex(4)}"
    names = [f"{prefix}-{index}" for index in range(replicas)]
    targets = [serve.RunTarget(deployment.bind(model, options, resources["num_cpus"]), name, None) for name in names]
    try:
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:
            raise ResourceError(f"Ray could not start the replicas: {error}") from error
        yield [Handle(handle) for handle in handles]
    finally:
        for name in names:
            serve.delete(name, _blocking=False)


def _reservation(replicas: int, options: Mapping[str, Any]) -> dict[str, float]:
    """What each replica asks of Ray, which would wait in silence for resources that are not there."""
    hosts = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    cores, gpus = cores_each(hosts, replicas), int(on_gpu(options))
    free = ray.available_resources()
    for name, each in ("CPU", cores or 0.01), ("GPU", gpus):
        if round(each * replicas, 2) > free.get(name, 0):
            raise ResourceError(
                f"{replicas} replicas need {each:g} {name} each, and Ray has {free.get(name, 0):g} free"
            )
    return {"num_cpus": cores, "num_gpus": gpus}


def _load(model: str, options: Mapping[str, Any], cores: float) -> LLM:
    """A replica gets the same part of its host's cores and memory as it has reserved of Ray's CPUs there."""
    here = ray.get_runtime_context().get_node_id()
    [host] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]
    fraction = cores / host["CPU"]
    shares = {"threads": threads_each(usable_cores(), fraction)}
    if not on_gpu(options):
        shares["memory"] = int(host["memory"] * fraction)
    llm = canter.load(model, **{**shares, **options})
    llm.warm_up()
    return llm
