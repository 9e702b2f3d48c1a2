//! Sources and sinks.

mod buffered_source;
pub mod file;
pub mod grpc_sink;
pub mod grpc_source;
pub mod http_sink;
pub mod http_source;
mod journal;
mod listen;
pub mod mqtt;
mod sink_buffer;
mod source_buffer;
pub mod tls;
