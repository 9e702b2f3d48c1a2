//! Answers the analyzer's question whether some operators could run on this node.

use std::os::unix::fs::MetadataExt;

use weir_model::catalog::connectors::needed_by;
use weir_proto::v1 as pb;

use crate::{
    CONNECTORS,
    api::{
        Config,
        background::runtime,
        host::Host,
        probe::{Failure, within},
    },
};

/// The analyzer waits twice as long for the agent's answer.
const PROBE_SECONDS: u64 = 5;

impl Host {
    /// Checks whether operators could run on this node. It creates and changes nothing.
    pub fn check(&self, check: &pb::Check) -> pb::CheckResult {
        let mut result = pb::CheckResult { id: check.id, ..Default::default() };
        let mut probes = Vec::new();
        for operator in &check.operators {
            let name = operator.name.clone();
            let checked = Config::new(operator).map_err(anyhow::Error::from);
            match checked.and_then(|config| Ok((self.check_one(operator, &config)?, config))) {
                Ok((file, config)) => {
                    result.files.extend(file.map(|file| (name.clone(), file)));
                    let probe = config.probe(self, check.is_for_move);
                    probes.extend(probe.map(|probe| async { (name, within(PROBE_SECONDS, probe).await) }));
                }
                Err(error) => drop(result.problems.insert(name, format!("{error:#}"))),
            }
        }
        let runtime = (!probes.is_empty()).then(runtime).and_then(Result::ok);
        let answers = runtime.map(|runtime| runtime.block_on(futures_util::future::join_all(probes)));
        for (name, answer) in answers.unwrap_or_default() {
            match answer {
                Ok(()) => {}
                // A server may start after the pipeline.
                Err(Failure::Passing(_)) if !check.is_for_move => {}
                Err(failure) => drop(result.problems.insert(name, format!("{:#}", failure.into_error()))),
            }
        }
        result
    }

    /// Returns the identity of the operator's file, if it has one that exists.
    fn check_one(&self, operator: &pb::Operator, config: &Config) -> anyhow::Result<Option<String>> {
        if let Some(lacking) = needed_by(operator).find(|name| !CONNECTORS.contains(name)) {
            anyhow::bail!("its agent was built without the connector `{lacking}`");
        }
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
