//! Builds and checks operators of any kind. The rest of Weir knows them only by the traits in [`crate::api`].

use std::os::unix::fs::MetadataExt;

use weir_model::catalog::{Config, Role};
use weir_proto::v1 as pb;

use crate::{
    api::{Logic, OperatorContext, OperatorSpec, clock::Nanos, host::Host},
    connectors, transforms,
};

impl Logic {
    /// An empty `state` starts the operator afresh.
    pub fn new(
        spec: &OperatorSpec,
        state: &[u8],
        context: &OperatorContext,
        now: Nanos,
    ) -> anyhow::Result<Logic> {
        let mut logic = match spec.config.role() {
            Role::Source => return connectors::source(spec, state, context, now).map(Logic::Source),
            Role::Sink => return connectors::sink(spec, state, context).map(Logic::Operator),
            Role::Transform => Logic::Operator(transforms::build(spec, context)?),
        };
        logic.restore(state).map(|()| logic)
    }
}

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
        let config = Config::new("", operator)?;
        match &config {
            Config::External(external) => {
                transforms::find_program(external, &operator.files, self)?;
                external.secrets.values().try_for_each(|secret| self.secret(secret).map(drop))?
            }
            other => connectors::check(other, self)?,
        }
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
