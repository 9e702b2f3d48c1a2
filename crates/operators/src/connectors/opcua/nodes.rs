//! Finds nodes, and reads their attributes.

use std::collections::HashMap;

use anyhow::anyhow;
use opcua_client::Session;
use opcua_types::{
    AttributeId, BrowseDescription, BrowseDirection, BrowseResultMask, DataValue, NodeId, ObjectId,
    ReadValueId, ReferenceDescription, ReferenceTypeId, TimestampsToReturn, VariableId, Variant,
};
use weir_model::suggest;

use super::Address;
use crate::api::probe::Failure;

/// Small servers take no more than this in one request.
pub const MOST_IN_A_REQUEST: usize = 100;
const MOST_CHILDREN: usize = 100_000;

pub async fn read(
    session: &Session,
    nodes: &[NodeId],
    attribute: AttributeId,
) -> Result<Vec<DataValue>, Failure> {
    let mut values = Vec::new();
    for some in nodes.chunks(MOST_IN_A_REQUEST) {
        let asked = Vec::from_iter(some.iter().map(|node| ReadValueId::new(node.clone(), attribute)));
        let mut answers = session.read(&asked, TimestampsToReturn::Both, 0.0).await?;
        answers.resize(some.len(), DataValue::null());
        values.extend(answers);
    }
    Ok(values)
}

pub async fn value_of(session: &Session, variable: VariableId) -> Result<Variant, Failure> {
    Ok(read(session, &[variable.into()], AttributeId::Value)
        .await?
        .pop()
        .and_then(|own| own.value)
        .unwrap_or_default())
}

pub async fn children(session: &Session, parent: &NodeId) -> Result<Vec<ReferenceDescription>, Failure> {
    let asked = BrowseDescription {
        node_id: parent.clone(),
        browse_direction: BrowseDirection::Forward,
        reference_type_id: ReferenceTypeId::HierarchicalReferences.into(),
        include_subtypes: true,
        node_class_mask: 0,
        result_mask: BrowseResultMask::All as u32,
    };
    let (mut page, mut found) = (session.browse(&[asked], 1000, None).await?.pop(), Vec::new());
    while let Some(answer) = page.take() {
        if answer.status_code.is_bad() {
            return Err(answer.status_code.into());
        }
        let before = found.len();
        found.extend(answer.references.into_iter().flatten());
        if !answer.continuation_point.is_null_or_empty() && (before + 1..MOST_CHILDREN).contains(&found.len())
        {
            page = session.browse_next(false, &[answer.continuation_point]).await?.pop();
        }
    }
    Ok(found)
}

/// A finder remembers what it has browsed, since paths share their start. It must not outlast the server's run.
pub struct Finder<'a> {
    session: &'a Session,
    namespaces: Option<Vec<String>>,
    children: HashMap<NodeId, Vec<ReferenceDescription>>,
}

impl Finder<'_> {
    pub fn new(session: &Session) -> Finder<'_> {
        Finder { session, namespaces: None, children: HashMap::new() }
    }

    async fn namespace(&mut self, name: &str) -> Result<usize, Failure> {
        if let Ok(index) = name.parse() {
            return Ok(index);
        }
        if self.namespaces.is_none() {
            let listed = value_of(self.session, VariableId::Server_NamespaceArray).await?;
            self.namespaces =
                Some(listed.as_array().into_iter().flatten().map(ToString::to_string).collect());
        }
        let known = || self.namespaces.iter().flatten().map(String::as_str);
        let unknown =
            || Failure::Refused(anyhow!("the server has no namespace `{name}`; {}", suggest(name, known())));
        known().position(|own| own == name).ok_or_else(unknown)
    }

    async fn child(&mut self, parent: NodeId, step: &str) -> Result<NodeId, Failure> {
        if !self.children.contains_key(&parent) {
            self.children.insert(parent.clone(), children(self.session, &parent).await?);
        }
        let all = &self.children[&parent];
        let is_meant = |own: &&ReferenceDescription| {
            let (index, name) = (own.browse_name.namespace_index, own.browse_name.name.as_ref());
            step == name
                || step
                    .split_once(':')
                    .is_some_and(|(first, rest)| rest == name && first.parse() == Ok(index))
        };
        let mut meant = all.iter().filter(is_meant).map(|own| &own.node_id.node_id);
        match meant.next() {
            Some(first) if meant.all(|other| other == first) => Ok(first.clone()),
            Some(_) => Err(Failure::Refused(anyhow!(
                "several nodes are called `{step}`; use the id that `weir browse` shows"
            ))),
            None => {
                let fix = suggest(step, all.iter().map(|own| own.browse_name.name.as_ref()));
                Err(Failure::Refused(anyhow!("there is no `{step}` on that path; {fix}")))
            }
        }
    }

    /// It is `Refused` if the server has no such path or namespace. An id is not looked up.
    pub async fn find(&mut self, address: &Address) -> Result<NodeId, Failure> {
        match address {
            Address::Id { namespace, identifier } => {
                let id = format!("ns={};{identifier}", self.namespace(namespace).await?);
                id.parse().map_err(|_| Failure::Refused(anyhow!("`{identifier}` is not an identifier")))
            }
            Address::Path(steps) => {
                let mut node = NodeId::from(ObjectId::RootFolder);
                for step in steps {
                    node = self.child(node, step).await?;
                }
                Ok(node)
            }
        }
    }
}
