//! Expands a revision into what should run: either an instance for each of its sites and its fleet-wide
//! operators, or just the pipeline itself.

use std::{collections::BTreeMap, sync::Arc};

use weir_model::{Problems, catalog::Catalog, ids::PipelineName, labels::Labels, pipeline::template};
use weir_proto::v1 as pb;

/// Each site's name maps to its labels.
pub type Sites = BTreeMap<String, Labels>;

#[derive(Default)]
pub struct ExpandedRevision {
    written: pb::Pipeline,
    sites: Sites,
    /// The error says why a site can have no instance.
    pub by_name: BTreeMap<PipelineName, Result<Arc<pb::Pipeline>, Problems>>,
}

impl ExpandedRevision {
    pub fn of(written: &pb::Pipeline, sites: &Sites, catalog: &dyn Catalog) -> ExpandedRevision {
        let mut parts = ExpandedRevision::default();
        parts.refresh(written, sites, catalog);
        parts
    }

    /// Making an instance checks it, so only those whose site has changed are made again.
    pub fn refresh(&mut self, written: &pb::Pipeline, sites: &Sites, catalog: &dyn Catalog) {
        if self.written != *written {
            let own = if written.for_each.is_some() {
                template::fleet_wide(written)
            } else {
                Some(written.clone())
            };
            let by_name =
                own.map(|own| (written.name.as_str().into(), Ok(Arc::new(own)))).into_iter().collect();
            *self = ExpandedRevision { written: written.clone(), sites: Sites::new(), by_name };
        }
        if written.for_each.is_none() || self.sites == *sites {
            return;
        }
        let name = |site: &str| PipelineName::from(template::instance_name(&written.name, site));
        for (site, _) in self.sites.iter().filter(|(site, labels)| sites.get(*site) != Some(labels)) {
            self.by_name.remove(&name(site));
        }
        for (site, labels) in sites.iter().filter(|(_, labels)| template::is_for(written, labels)) {
            self.by_name
                .entry(name(site))
                .or_insert_with(|| template::instance(written, site, labels, catalog).map(Arc::new));
        }
        self.sites = sites.clone();
    }

    pub fn get(&self, name: &PipelineName) -> Option<&Arc<pb::Pipeline>> {
        self.by_name.get(name)?.as_ref().ok()
    }
}
