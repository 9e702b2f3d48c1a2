//! Lists every kind of operator. The rest of Weir knows them only by the traits in [`crate::api`].

use std::sync::Arc;

use weir_model::{
    Problems,
    catalog::{Catalog, Settings, read_kind},
};
use weir_proto::v1 as pb;

use crate::{
    api::{Config, Kind},
    connectors, transforms,
};

/// Editors offer the kinds in this order.
pub const KINDS: &[Kind] = &[
    connectors::file::source::KIND,
    connectors::mqtt::source::KIND,
    connectors::http_source::KIND,
    connectors::grpc_source::KIND,
    connectors::kafka::SOURCE,
    connectors::opcua::KIND,
    connectors::modbus::KIND,
    connectors::program_source::KIND,
    connectors::file::sink::KIND,
    connectors::mqtt::sink::KIND,
    connectors::http_sink::KIND,
    connectors::grpc_sink::KIND,
    connectors::kafka::SINK,
    connectors::postgres::SINK,
    connectors::program_sink::KIND,
    transforms::senml_parse::KIND,
    transforms::filter::KIND,
    transforms::map::KIND,
    transforms::route::KIND,
    transforms::split::KIND,
    transforms::join::KIND,
    transforms::window::by_count::KIND,
    transforms::window::time_kind::KIND,
    transforms::window::by_session::KIND,
    transforms::window_average::KIND,
    transforms::alarm::KIND,
    transforms::silence::KIND,
    transforms::deadband::KIND,
    transforms::previous::KIND,
    transforms::counter::KIND,
    transforms::deduplicate::KIND,
    transforms::throttle::KIND,
    transforms::running_count::KIND,
    transforms::range::KIND,
    transforms::bloom::KIND,
    transforms::annotate::KIND,
    transforms::interpolate::KIND,
    transforms::kalman::KIND,
    transforms::regression::KIND,
    transforms::distinct::KIND,
    transforms::decision_tree::KIND,
    transforms::linear_regression::KIND,
    transforms::onnx::KIND,
    transforms::external::KIND,
];

/// This build can run these of the connectors that are optional.
pub const CONNECTORS: &[&str] = &[
    #[cfg(feature = "influx")]
    "influx",
    #[cfg(feature = "kafka")]
    "kafka",
    #[cfg(feature = "modbus")]
    "modbus",
    #[cfg(feature = "onnx")]
    "onnx",
    #[cfg(feature = "opcua")]
    "opcua",
    #[cfg(feature = "postgres")]
    "postgres",
    #[cfg(feature = "sparkplug")]
    "sparkplug",
];

/// Validation and the control plane see the kinds through this catalog.
pub const CATALOG: &dyn Catalog = &Registry;

#[derive(Debug)]
struct Registry;

impl Catalog for Registry {
    fn read(&self, at: &str, operator: &pb::Operator) -> Result<Arc<dyn Settings>, Problems> {
        Ok(read_kind(KINDS, at, &operator.kind, operator.config.as_ref())?.settings())
    }

    fn has_expression_tables(&self, kind: &str) -> bool {
        KINDS.iter().any(|known| known.name == kind && known.has_expression_tables)
    }
}

impl Config {
    /// Reads an operator's `kind` and `config`.
    pub fn new(operator: &pb::Operator) -> Result<Config, Problems> {
        read_kind(KINDS, "", &operator.kind, operator.config.as_ref())
    }
}
