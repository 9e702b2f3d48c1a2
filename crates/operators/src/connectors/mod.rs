//! Sources and sinks.

mod buffered_source;
pub mod file;
pub mod grpc_sink;
pub mod grpc_source;
pub mod http_sink;
pub mod http_source;
mod journal;
pub mod kafka;
mod listen;
pub mod modbus;
pub mod mqtt;
pub mod opcua;
pub mod postgres;
pub mod program_sink;
pub mod program_source;
mod sink_buffer;
mod source_buffer;
#[cfg(feature = "sparkplug")]
mod sparkplug;
pub mod tls;
#[cfg(any(feature = "kafka", feature = "postgres"))]
mod transactional_sink;

/// Implements [`Build`](crate::api::Build) for settings whose connector this build leaves out.
macro_rules! unless_built {
    ($feature:literal, $settings:ty) => {
        #[cfg(not(feature = $feature))]
        impl crate::api::Build for $settings {
            fn build(&self, _: &crate::api::BuildArgs) -> anyhow::Result<crate::api::BuiltOperator> {
                anyhow::bail!("its agent was built without the connector `{}`", $feature)
            }
        }
    };
}
pub(crate) use unless_built;

/// Keeps the digits that a 32-bit float has, so that 21.3 does not become 21.299999237.
#[cfg(any(feature = "modbus", feature = "onnx", feature = "opcua", feature = "sparkplug"))]
pub(crate) fn widened(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

/// Each sink that can write the format `influx` has these two settings in its manual.
const INFLUX_TIME: (&str, &str) = (
    "time",
    "The field that holds the point's [time](../connectors.md#times) under the format `influx`; \
    the default is `timestamp`. A record without it gets the time at which the sink takes it.",
);
const INFLUX_TIME_UNIT: (&str, &str) = (
    "time_unit",
    "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
    is [inferred from the number's size](../connectors.md#times).",
);
