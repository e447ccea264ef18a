"""Health, metrics and devices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tapewire.errors import Unavailable
from tapewire_service.api import models, routing
from tapewire_service.api.routing import Server
from tapewire_service.runtime.state import Runtime

router = routing.router("server")


@router.get("/healthz")
async def health() -> models.Status:
    """Whether the process is alive. Needs no token."""
    return models.Status(status="ok")


@router.get("/readyz")
async def ready(runtime: Server) -> models.Status:
    """Whether it takes work. Needs no token."""
    if runtime.stopping:
        raise Unavailable("the server is stopping")
    return models.Status(status="ok")


@dataclass
class _Gauges:
    runtime: Runtime

    def collect(self) -> Iterator[Metric]:
        runtime, feeds = self.runtime, self.runtime.feeds.all()
        for name, meaning, value in (
            ("sessions", "Open sessions", len(runtime.sessions)),
            ("functions", "Registered defs", len(runtime.functions.all())),
            ("variables", "Named variables", len(runtime.variables.all())),
            ("feeds", "Feeds", len(feeds)),
            ("feed_items", "Items in all feeds", sum(len(feed.items) for feed in feeds)),
            ("live_tensors", "Arrays on all devices", runtime.meter.tensors),
            ("live_bytes", "Bytes in those arrays", runtime.meter.bytes),
        ):
            yield GaugeMetricFamily(f"tapewire_{name}", meaning, value)
        yield CounterMetricFamily("tapewire_fused_kernels_run", "Launches", runtime.meter.launches)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(runtime: Server) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(_Gauges(runtime)), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/devices", response_model=models.DeviceList)
async def list_devices(runtime: Server) -> object:
    """The first is the default."""
    fields = models.DeviceInfo.model_fields
    return {"devices": [{k: getattr(x, k) for k in fields} for x in runtime.devices.values()]}
