"""One page of metrics for the whole cluster, on which a sum over `replica` counts nothing twice."""

from collections.abc import Mapping

from prometheus_client import generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from duplex_server.telemetry.metrics import Families

_OF_THE_GATEWAY = ("duplex_queue", "duplex_queue_wait_seconds", "duplex_http_requests")
_OF_REPLICAS = ("duplex_calls", "duplex_slots", "duplex_call_limit", "duplex_overloaded")


def merge_metrics(gateway: str, replicas: Mapping[str, str | None]) -> bytes:
    """None is a replica that did not answer."""
    up = GaugeMetricFamily("duplex_replica_up", "1 if the replica answered for its metrics", labels=["replica"])
    families: dict[str, Metric] = {up.name: up}

    def add(name: str, text: str, left_out: tuple[str, ...]) -> None:
        for family in text_string_to_metric_families(text):
            if family.name not in left_out:
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [each._replace(labels={**each.labels, "replica": name}) for each in family.samples]

    add("door", gateway, (*_OF_REPLICAS, "duplex_ready") if any(replicas.values()) else _OF_REPLICAS)
    for name, text in replicas.items():
        up.add_metric([name], text is not None)
        add(name, text or "", _OF_THE_GATEWAY)
    return generate_latest(Families(families.values()))
