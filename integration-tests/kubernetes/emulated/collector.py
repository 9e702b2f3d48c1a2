"""Stands in for a trace viewer: takes OTLP at the address given, and prints who sends spans."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def export(request: bytes, context: grpc.ServicerContext) -> bytes:
    for batch in ExportTraceServiceRequest.FromString(request).resource_spans:
        names = {own.key: own.value.string_value for own in batch.resource.attributes}
        sys.stdout.write(f"{names['service.name']}\n")
        sys.stdout.flush()
    return b""


if __name__ == "__main__":
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler: "grpc.RpcMethodHandler[bytes, bytes]" = grpc.unary_unary_rpc_method_handler(export)
    methods = {"Export": handler}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, methods)]
    )
    server.add_insecure_port(sys.argv[1])
    server.start()
    server.wait_for_termination()
