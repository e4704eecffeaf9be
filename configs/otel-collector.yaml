# An OpenTelemetry Collector for each node of a multi-node job. It takes the ranks' spans on loopback and retries the
# backend for them. Its queue is in memory, so start it where it outlives the job. See docs/distributed.md.
#
#   BACKEND_URL=https://traces.example.com otelcol --config configs/otel-collector.yaml

receivers:
  otlp:
    protocols:
      http:
        endpoint: 127.0.0.1:4318
      grpc:
        endpoint: 127.0.0.1:4317

# There is no batch processor: it counts spans, not bytes, and would join graphlog's requests into ones over 4 MiB.
processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 2048

exporters:
  otlp_http:  # Collectors before 0.144 call it otlphttp, here and in the pipeline
    endpoint: ${env:BACKEND_URL}
    # headers:
    #   authorization: ${env:BACKEND_AUTHORIZATION}
    sending_queue:
      queue_size: 1000  # requests, of about 1 MiB each
    retry_on_failure:
      max_elapsed_time: 10m

service:
  # By default the Collector serves its own metrics on port 8888, and exits if that is taken, as it is by Jupyter.
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
