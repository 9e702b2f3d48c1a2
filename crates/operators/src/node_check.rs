//! Answers the analyzer's question whether some operators could run on this node.

use std::os::unix::fs::MetadataExt;

use weir_proto::v1 as pb;

use crate::api::{Config, host::Host};

impl Host {
    /// Checks whether operators could run on this node. It creates and changes nothing.
    pub fn check(&self, check: &pb::Check) -> pb::CheckResult {
        let mut result = pb::CheckResult { id: check.id, ..Default::default() };
        for operator in &check.operators {
            match self.check_one(operator) {
                Ok(file) => result.files.extend(file.map(|file| (operator.name.clone(), file))),
                Err(error) => drop(result.problems.insert(operator.name.clone(), format!("{error:#}"))),
            }
        }
        result
    }

    /// Returns the identity of the operator's file, if it has one that exists.
    fn check_one(&self, operator: &pb::Operator) -> anyhow::Result<Option<String>> {
        let config = Config::new(operator)?;
        config.check_on_node(operator, self)?;
        let Some(path) = config.path().map(|path| self.paths.resolve(path)).transpose()? else {
            return Ok(None);
        };
        // Gateways made from one image can agree on all of this but the time of the last change.
        let host = sysinfo::System::host_name().unwrap_or_default();
        let identity = |file: std::fs::Metadata| {
            format!("{host}:{}:{}:{}.{}", file.dev(), file.ino(), file.ctime(), file.ctime_nsec())
        };
        Ok(path.metadata().ok().map(identity))
    }
}
