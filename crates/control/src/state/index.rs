//! Finds nodes and deployments without going over all of them, so that a change costs what it touches.

use std::{
    collections::BTreeSet,
    fmt::{self, Debug},
    sync::Arc,
};

use imbl::{OrdMap, OrdSet, ordmap::DiffItem};
use weir_model::ids::NodeName;

use super::{Deployment, Node};

/// A copy of a table shares its rows, and two copies are compared in the time that their differences take.
pub type Table<K, V> = OrdMap<K, Arc<V>>;

/// Yields each key whose value differs, with its old and its new value.
pub fn changes<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>, Option<&'a V>)> {
    old.diff(new).map(|change| match change {
        DiffItem::Add(key, new) => (key, None, Some(new)),
        DiffItem::Update { old, new } => (new.0, Some(old.1), Some(new.1)),
        DiffItem::Remove(key, old) => (key, Some(old), None),
    })
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tag {
    /// The deployment has a worker, a limit or a copy on this node, or is being restored from it.
    Involves(NodeName),
    HasEngine,
    /// An operator moves, is rescaled or is being restored.
    Unsettled,
    /// An operator has this `client_id` at some broker.
    ClientId(String),
    AtSite(String),
    InCloud,
    Removed,
}

impl Tag {
    pub fn client_id(operator: &weir_proto::v1::Operator) -> Option<Tag> {
        Some(Tag::ClientId(format!("{:?}", operator.config.as_ref()?.fields.get("client_id")?)))
    }
}

pub trait Tagged: Eq {
    fn tags(&self) -> BTreeSet<Tag>;
}

impl Tagged for Deployment {
    fn tags(&self) -> BTreeSet<Tag> {
        let recoveries = || self.operators.values().flat_map(|owner| &owner.recovery);
        let nodes = (self.agents().into_iter())
            .chain(self.limits.keys().chain(self.wanted_limits.keys()).chain(self.copy_holders.values()))
            .chain(recoveries().flat_map(|recovery| [&recovery.holder, &recovery.from]));
        (nodes.cloned().map(Tag::Involves))
            .chain(self.has_engine().then_some(Tag::HasEngine))
            .chain((self.is_moving() || recoveries().next().is_some()).then_some(Tag::Unsettled))
            .chain(self.pipeline.operators.iter().filter_map(Tag::client_id))
            .collect()
    }
}

impl Tagged for Node {
    fn tags(&self) -> BTreeSet<Tag> {
        let marks =
            [self.is_in_cloud().then_some(Tag::InCloud), self.identity.removed.then_some(Tag::Removed)];
        marks.into_iter().flatten().chain([Tag::AtSite(self.agent.site.clone())]).collect()
    }
}

/// An index remembers the table that it was made from, and looks at later changes itself. So it is never wrong,
/// and only slower until it is refreshed.
#[derive(Clone, Default)]
pub struct Index<K: Ord, V> {
    of: Table<K, V>,
    entries: OrdSet<(Tag, K)>,
}

impl<K: Ord + Clone + Default, V: Tagged> Index<K, V> {
    pub fn refresh(&mut self, table: &Table<K, V>) {
        for (key, old, new) in changes(&self.of, table) {
            let [old, new] = [old, new].map(|row| row.map(|row| row.tags()).unwrap_or_default());
            old.difference(&new).for_each(|tag| _ = self.entries.remove(&(tag.clone(), key.clone())));
            new.difference(&old).for_each(|tag| _ = self.entries.insert((tag.clone(), key.clone())));
        }
        self.of = table.clone();
    }

    /// Returns the rows with this tag, in the order of their keys.
    pub fn find<'a>(&self, table: &'a Table<K, V>, tag: &Tag) -> Vec<&'a Arc<V>> {
        let entries = self.entries.range((tag.clone(), K::default())..).take_while(|(own, _)| own == tag);
        let mut keys: BTreeSet<&K> = entries.map(|(_, key)| key).collect();
        for (key, _, new) in changes(&self.of, table) {
            if new.is_some_and(|new| new.tags().contains(tag)) {
                keys.insert(key)
            } else {
                keys.remove(key)
            };
        }
        keys.into_iter().filter_map(|key| table.get(key)).collect()
    }
}

/// An index says nothing that its table does not.
impl<K: Ord, V> PartialEq for Index<K, V> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<K: Ord, V> Debug for Index<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Index")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_finds_what_a_search_of_all_rows_does_however_stale_it_is() {
        let (mut table, mut index) = (Table::<NodeName, Node>::new(), Index::default());
        for step in 0..6000usize {
            let (name, mut node) = (NodeName::from(format!("n{}", step * 7919 % 701)), Node::default());
            (node.agent.name, node.agent.site) = (name.to_string(), format!("s{}", step % 13));
            if step % 5 == 0 {
                table.remove(&name)
            } else {
                table.insert(name, node.into())
            };
            if step % 37 < 3 {
                index.refresh(&table);
            }
            let site = format!("s{}", step % 11);
            let searched: Vec<_> = table.values().filter(|node| node.agent.site == site).collect();
            assert_eq!(index.find(&table, &Tag::AtSite(site.clone())), searched);
        }
    }
}
