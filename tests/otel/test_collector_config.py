"""No Collector runs here. This holds the file to what graphlog sends by default, and to itself."""

from urllib.parse import urlsplit

import yaml

from graphlog_exporters.otel import variables
from support import ROOT


def test_the_collector_listens_where_graphlog_sends_and_names_only_what_it_defines(monkeypatch):
    config = yaml.safe_load((ROOT / "configs" / "otel-collector.yaml").read_text())
    for section, names in config["service"]["pipelines"]["traces"].items():
        assert set(names) == set(config[section])
    for protocol, receiver in (("http/protobuf", "http"), ("grpc", "grpc")):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        port = urlsplit(variables.target().url).port
        assert config["receivers"]["otlp"]["protocols"][receiver]["endpoint"] == f"127.0.0.1:{port}"
