//! Stores the desired state.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Context;
use weir_control::{
    assignment::partners,
    state::{Definition, Deployment, FleetSpec, Node, Restored, State, StoredDefinition, changes},
};
use weir_model::{catalog::Catalog, ids::PipelineName, pipeline::template::site_of};
use weir_proto::v1 as pb;

use super::{
    Store, decisions,
    sql::{Value, blob, values},
};

const RUNS_KEPT: i64 = 100_000;

impl Store {
    pub fn load(&self, catalog: &'static dyn Catalog) -> anyhow::Result<State> {
        let (sql, mut state) = (&*self.0, State::new(catalog));
        let query = "SELECT id, generation, backup_generation, resumed_generation, trusts_agents FROM store";
        let store = sql.one(query, values![])?;
        (state.store_id, state.generation) = (store.text(0)?.to_owned(), store.integer(1)? as u64);
        let (resumed_generation, trusts_agents) = (store.integer(3)? as u64, store.integer(4)? != 0);
        state.restored = store.optional(2)?.map(|at| Restored {
            backup_generation: at as u64,
            resumed_generation,
            trusts_agents,
        });
        sql.each("SELECT name, agent, drained, lost, awaited, identity FROM nodes", values![], &mut |row| {
            let (drained, lost, awaited) = (row.integer(2)? != 0, row.integer(3)? != 0, row.integer(4)? != 0);
            let node = Node {
                agent: row.message(1)?,
                drained,
                lost,
                awaited,
                identity: row.message(5)?,
                ..Node::default()
            };
            state.nodes.insert(row.text(0)?.into(), node.into());
            Ok(())
        })?;
        let query =
            "SELECT name, definition FROM definitions UNION ALL SELECT name, definition FROM instances";
        sql.each(query, values![], &mut |row| {
            let definition =
                state.definitions.entry(PipelineName::from(row.text(0)?).applied_as()).or_default();
            row.message(1).map(|part| Arc::make_mut(definition).add_stored(part))
        })?;
        sql.each("SELECT name, deployment FROM deployments", values![], &mut |row| {
            state.deployments.insert(row.text(0)?.into(), Arc::new(row.message::<pb::Deployment>(1)?.into()));
            Ok(())
        })?;
        let fleet = sql.one("SELECT declared, file FROM fleet", values![])?;
        state.fleet = FleetSpec::new(fleet.message(0)?, fleet.message(1)?)
            .context("the stored fleet is damaged")?
            .into();
        state.access = Arc::new(sql.one("SELECT access FROM access", values![])?.message(0)?);
        let run = |row: &super::sql::Row| Ok((row.integer(0)? as u64, row.integer(1)? as u64));
        state.runs = sql.rows("SELECT id, generation FROM runs ORDER BY number", values![], run)?.into();
        let fleet_wide =
            state.deployments.values().filter(|own| is_fleet_wide(own)).map(|own| own.name.clone());
        fleet_wide.collect::<Vec<_>>().iter().for_each(|name| partners::settle_whole(&mut state, name));
        Ok(state)
    }

    /// Notes a new run, and splits up the definitions that an earlier release has stored whole.
    pub fn begin_run(&self) -> anyhow::Result<()> {
        let sql = &*self.0;
        sql.write(|| {
            let next = "(SELECT max(number) + 1 FROM runs)";
            sql.execute(
                &format!("INSERT INTO runs SELECT {next}, ?1, generation FROM store"),
                values![rand::random::<u64>()],
            )?;
            sql.execute(&format!("DELETE FROM runs WHERE number < {next} - ?1"), values![RUNS_KEPT])?;
            let stored = |row: &super::sql::Row| Ok((PipelineName::from(row.text(0)?), row.message(1)?));
            for (name, stored) in sql.rows("SELECT name, definition FROM definitions", values![], stored)? {
                let mut whole = Definition::default();
                whole.add_stored(stored);
                if Definition::default().changed_instances(&whole).next().is_some() {
                    self.save_definition(&name, None, Some(&whole))?;
                }
            }
            Ok(())
        })
    }

    /// Writes what differs, all or nothing. `drafts` are the decisions behind it, which get their ids.
    pub fn save(&mut self, old: &State, new: &State, drafts: &mut [pb::Decision]) -> anyhow::Result<()> {
        let sql = &*self.0;
        sql.write(|| {
            decisions::add_drafts(sql, drafts)?;
            sql.execute(
                "UPDATE store SET generation = ?1, backup_generation = ?2, trusts_agents = ?3, resumed_generation = ?4",
                values![
                    new.generation,
                    Value::Integer(new.restored.map(|restored| restored.backup_generation as i64)),
                    new.restored.is_some_and(|restored| restored.trusts_agents),
                    new.restored.map_or(0, |restored| restored.resumed_generation)
                ],
            )?;
            for (name, _, node) in changes(&old.nodes, &new.nodes) {
                let row = node.map(|own| values![blob(&own.agent), own.drained, own.lost, own.awaited, blob(&own.identity)]);
                self.set("nodes", &["name", "agent", "drained", "lost", "awaited", "identity"], name, row)?;
            }
            for (name, old, new) in changes(&old.definitions, &new.definitions) {
                self.save_definition(name, old.map(Arc::as_ref), new.map(Arc::as_ref))?;
            }
            for (name, _, deployment) in changes(&old.deployments, &new.deployments) {
                self.set("deployments", &["name", "deployment"], name, deployment.map(|own| values![stored(own)]))?;
            }
            if !Arc::ptr_eq(&old.fleet, &new.fleet) {
                let both = values![blob(&new.fleet.message), blob(&new.fleet.file)];
                sql.execute("UPDATE fleet SET declared = ?1, file = ?2", both)?;
            }
            if !Arc::ptr_eq(&old.access, &new.access) {
                sql.execute("UPDATE access SET access = ?1", values![blob(&*new.access)])?;
            }
            Ok(())
        })
    }

    fn save_definition(
        &self,
        name: &str,
        old: Option<&Definition>,
        new: Option<&Definition>,
    ) -> anyhow::Result<()> {
        let [before, after] = [old, new].map(|own| own.map(Definition::stored_head));
        if before != after {
            self.set("definitions", &["name", "definition"], name, after.map(|head| values![blob(&head)]))?;
        }
        let none = Definition::default();
        let [old, new] = [old, new].map(|own| own.unwrap_or(&none));
        for instance in old.changed_instances(new).collect::<BTreeSet<_>>() {
            let part =
                Some(new.stored_instance(instance)).filter(|part| *part != StoredDefinition::default());
            self.set("instances", &["name", "definition"], instance, part.map(|part| values![blob(&part)]))?;
        }
        Ok(())
    }

    /// Writes the row of this name with these further values, or deletes it.
    fn set(&self, table: &str, columns: &[&str], name: &str, row: Option<Vec<Value>>) -> anyhow::Result<()> {
        match row {
            Some(row) => self.0.put(table, (1, columns), values![name].into_iter().chain(row).collect()),
            None => self.0.execute(&format!("DELETE FROM {table} WHERE name = ?1"), values![name]),
        }
    }
}

fn is_fleet_wide(deployment: &Deployment) -> bool {
    deployment.pipeline.part.is_some() && site_of(&deployment.pipeline).is_none()
}

/// Fleet-wide operators have a partner for each instance. Those are worked out when the store is loaded, since
/// every new instance would otherwise write them all.
fn stored(deployment: &Deployment) -> Value {
    match is_fleet_wide(deployment) {
        true => blob(&Deployment { partners: Default::default(), ..deployment.clone() }.to_message()),
        false => blob(&deployment.to_message()),
    }
}
