//! Holds what users have declared of the fleet: sites, links, labels and prices.

use std::collections::BTreeMap;

use weir_model::{Problems, labels, scenario::fleet::Fleet};
use weir_proto::v1 as pb;

#[derive(Debug, Default)]
pub struct FleetSpec {
    /// The sites, nodes and links in it are sorted by name.
    pub message: pb::Fleet,
    /// This is what `--fleet` said at the last start.
    pub file: pb::Fleet,
    pub checked: Fleet,
}

impl PartialEq for FleetSpec {
    fn eq(&self, other: &FleetSpec) -> bool {
        (&self.message, &self.file) == (&other.message, &other.file)
    }
}

/// A link is the same in either direction.
fn link_key(link: &pb::Link) -> String {
    let mut ends = link.between.clone();
    ends.sort();
    ends.join(" ")
}

/// Returns the items of `first`, and then those of `rest` that they do not replace.
fn overlaid<T: Clone>(first: &[T], rest: &[T], key: fn(&T) -> String) -> Vec<T> {
    let replaced: std::collections::HashSet<String> = first.iter().map(key).collect();
    first.iter().chain(rest.iter().filter(|item| !replaced.contains(&key(item)))).cloned().collect()
}

/// Applies to `stored` what has changed between two versions of a file.
fn rebased<T: Clone + PartialEq>(stored: &[T], old: &[T], new: &[T], key: fn(&T) -> String) -> Vec<T> {
    let [stored_by_key, old] =
        [stored, old].map(|items| items.iter().map(|item| (key(item), item)).collect::<BTreeMap<_, _>>());
    let in_force = |item: &T| match old.get(&key(item)) == Some(&item) {
        true => stored_by_key.get(&key(item)).copied().cloned(),
        false => Some(item.clone()),
    };
    let applied: Vec<T> = stored.iter().filter(|item| !old.contains_key(&key(item))).cloned().collect();
    overlaid(&new.iter().filter_map(in_force).collect::<Vec<_>>(), &applied, key)
}

impl FleetSpec {
    /// Checks `message` before sorting it, so that the paths in problems match the order that was given.
    pub fn new(mut message: pb::Fleet, file: pb::Fleet) -> Result<FleetSpec, Problems> {
        let checked = Fleet::declared(&message)?;
        message.sites.sort_by(|a, b| a.name.cmp(&b.name));
        message.nodes.sort_by(|a, b| a.name.cmp(&b.name));
        message.links.sort_by_cached_key(link_key);
        Ok(FleetSpec { message, file, checked })
    }

    /// Lays `applied` over this fleet. With `replaces`, whatever `applied` does not list is removed.
    pub fn with(&self, applied: &pb::Fleet, replaces: bool) -> Result<FleetSpec, Problems> {
        let kept = if replaces { &pb::Fleet::default() } else { &self.message };
        let message = pb::Fleet {
            sites: overlaid(&applied.sites, &kept.sites, |site| site.name.clone()),
            links: overlaid(&applied.links, &kept.links, link_key),
            nodes: overlaid(&applied.nodes, &kept.nodes, |node| node.name.clone()),
            prices: applied.prices.or(kept.prices),
        };
        FleetSpec::new(message, self.file.clone())
    }

    /// Only what is new in the file counts, so that a restart does not undo `weir apply`.
    pub fn with_file(&self, file: pb::Fleet) -> Result<FleetSpec, Problems> {
        let FleetSpec { message: stored, file: old, .. } = self;
        let message = match file == *old {
            true => stored.clone(),
            false => pb::Fleet {
                sites: rebased(&stored.sites, &old.sites, &file.sites, |site| site.name.clone()),
                links: rebased(&stored.links, &old.links, &file.links, link_key),
                nodes: rebased(&stored.nodes, &old.nodes, &file.nodes, |node| node.name.clone()),
                prices: if file.prices == old.prices { stored.prices } else { file.prices },
            },
        };
        FleetSpec::new(message, file)
    }

    pub fn site(&self, name: &str) -> Option<&weir_model::scenario::fleet::Site> {
        Some(&self.checked.sites[self.checked.site(name)?])
    }

    pub fn node(&self, name: &str) -> Option<&weir_model::scenario::fleet::Node> {
        Some(&self.checked.nodes[self.checked.node(name)?])
    }

    pub fn site_labels(&self, name: &str) -> labels::Labels {
        labels::layered(name, self.site(name).map(|site| &site.labels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sites(regions: &[(&str, &str)]) -> pb::Fleet {
        let site = |&(name, region): &(&str, &str)| pb::Site {
            name: name.into(),
            kind: pb::SiteKind::Edge.into(),
            labels: [("region".into(), region.into())].into(),
            lan: None,
        };
        pb::Fleet { sites: regions.iter().map(site).collect(), ..Default::default() }
    }

    #[test]
    fn a_restart_takes_only_what_has_changed_in_the_file() {
        let first = sites(&[("a", "eu"), ("b", "eu"), ("c", "eu")]);
        let started = FleetSpec::default().with_file(first.clone()).unwrap();
        let applied = started.with(&sites(&[("a", "us"), ("d", "us")]), false).unwrap();
        assert_eq!(applied.with_file(first).unwrap(), applied);
        let edited = applied.with_file(sites(&[("a", "eu"), ("b", "asia")])).unwrap();
        assert_eq!(edited.message, sites(&[("a", "us"), ("b", "asia"), ("d", "us")]));
        assert_eq!(edited.with(&sites(&[("d", "us")]), true).unwrap().message, sites(&[("d", "us")]));
    }
}
