//! Lists a server's nodes, for `weir browse`.

use std::collections::HashSet;

use opcua_client::Session;
use opcua_types::{AttributeId, NodeClass, NodeId, ObjectId};

use super::{
    Address, Server, changes,
    nodes::{self, Finder},
};
use crate::api::{host::Host, probe::Failure};

pub struct Listed {
    /// It is written as an `opcua-source` reads it, unless the listing started at an id.
    pub path: String,
    pub id: String,
    pub class: String,
    /// A variable has its `value`, `timestamp` and `quality` here.
    pub reading: Option<serde_json::Value>,
}

pub struct Limits {
    pub depth: usize,
    pub nodes: usize,
}

async fn walk(session: &Session, start: &Address, limits: Limits) -> Result<Vec<Listed>, Failure> {
    let step = |name: &str| format!("/{}", name.replace('&', "&&").replace('/', "&/"));
    let path = if let Address::Path(steps) = start {
        steps.iter().map(|name| step(name)).collect()
    } else {
        ".".to_owned()
    };
    let first = Finder::new(session).find(start).await?;
    let mut seen = HashSet::from([first.clone()]);
    let (mut stack, mut found) =
        (vec![(first, NodeClass::Unspecified, path, 0)], Vec::<(NodeId, NodeClass, String)>::new());
    while let Some((id, class, path, depth)) = stack.pop().filter(|_| found.len() < limits.nodes) {
        // The server's own diagnostics are hundreds of nodes, so they are listed only if that is where it starts.
        if depth < limits.depth && (depth == 0 || id != ObjectId::Server) {
            let children = nodes::children(session, &id).await?.into_iter().rev();
            let new = children.filter(|child| seen.insert(child.node_id.node_id.clone()));
            stack.extend(new.map(|child| {
                (
                    child.node_id.node_id,
                    child.node_class,
                    path.clone() + &step(child.browse_name.name.as_ref()),
                    depth + 1,
                )
            }));
        }
        found.extend((depth > 0).then_some((id, class, path)));
    }
    let variables = Vec::from_iter(
        found.iter().filter(|(_, class, _)| *class == NodeClass::Variable).map(|(id, ..)| id.clone()),
    );
    let mut values = nodes::read(session, &variables, AttributeId::Value).await?.into_iter();
    let listed = |(id, class, path): (NodeId, NodeClass, String)| {
        let reading = (class == NodeClass::Variable)
            .then(|| values.next())
            .flatten()
            .map(|value| changes::describe(&value));
        Listed { path, id: id.to_string(), class: format!("{class:?}").to_lowercase(), reading }
    };
    Ok(found.into_iter().map(listed).collect())
}

/// Lists what lies below `start`, each node before its children.
pub async fn list(
    server: &Server,
    host: &Host,
    start: &Address,
    limits: Limits,
) -> anyhow::Result<Vec<Listed>> {
    let connection = server.connect(host).await.map_err(Failure::into_error)?;
    let listed = walk(&connection.session, start, limits).await;
    connection.leave().await;
    listed.map_err(Failure::into_error)
}
