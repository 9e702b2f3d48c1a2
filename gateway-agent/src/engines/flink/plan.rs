//! Reads Weir's operators out of a Flink job's plan. The library marks each in a description:
//! `[weir PIPELINE OPERATOR NODE]`, percent-encoded, and without a node if it was given none.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{bail, ensure};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use weir_proto::v1 as pb;

use crate::engines::{
    Placement,
    http::{items, text},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The key is the vertex's id.
    pub vertices: BTreeMap<String, Vertex>,
    pub placement: Placement,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vertex {
    pub operator: String,
    /// These are the ids of the vertices that feed it.
    pub inputs: Vec<String>,
}

/// Returns a vertex's marks, each with its pipeline, its operator and perhaps its node.
fn marks(vertex: &Value) -> impl Iterator<Item = Vec<String>> {
    let inside =
        text(&vertex["description"]).split("[weir ").skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    let words = |mark: &str| {
        mark.split(' ')
            .map(|word| percent_decode_str(word).decode_utf8_lossy().into_owned())
            .collect::<Vec<_>>()
    };
    inside.map(words).filter(|words| words.len() >= 2)
}

pub fn is_of(plan: &Value, pipeline: &str) -> bool {
    items(&plan["nodes"]).iter().flat_map(marks).any(|mark| mark[0] == pipeline)
}

impl Plan {
    /// A vertex without a mark belongs to the operator that feeds it, as Flink gives it that one's slots.
    pub fn read(plan: &Value) -> anyhow::Result<Plan> {
        let (mut read, mut waiting) = (Plan::default(), items(&plan["nodes"]).iter().collect::<Vec<_>>());
        ensure!(
            waiting.iter().copied().flat_map(marks).next().is_some(),
            "the job names no operator through Weir's library"
        );
        while !waiting.is_empty() {
            let inputs = |vertex: &Value| {
                items(&vertex["inputs"]).iter().map(|input| text(&input["id"]).to_owned()).collect::<Vec<_>>()
            };
            let is_ready = |vertex: &&Value| inputs(vertex).iter().all(|id| read.vertices.contains_key(id));
            let Some(vertex) = waiting.iter().position(is_ready).map(|index| waiting.remove(index)) else {
                bail!("the job's graph has a cycle");
            };
            let (inputs, mut operators) = (inputs(vertex), BTreeSet::new());
            for mark in marks(vertex) {
                read.placement.extend(mark.get(2).map(|node| (mark[1].clone(), node.clone())));
                operators.insert(mark[1].clone());
            }
            if operators.is_empty() {
                operators.extend(inputs.iter().map(|id| read.vertices[id].operator.clone()));
            }
            let (Some(operator), None) = (operators.pop_first(), operators.first()) else {
                let shown = text(&vertex["description"]).split("<br/>").next().unwrap_or_default();
                bail!(
                    "`{shown:.80}` belongs to no single operator; give it a place of its own through Weir's library"
                );
            };
            read.vertices.insert(text(&vertex["id"]).to_owned(), Vertex { operator, inputs });
        }
        Ok(read)
    }

    /// Returns the edges between different operators. Each end has a vertex's id and its operator.
    pub fn crossings(&self) -> impl Iterator<Item = [(&String, &String); 2]> {
        let edges = self.vertices.iter().flat_map(move |(id, to)| {
            to.inputs.iter().map(move |from| [(from, &self.vertices[from].operator), (id, &to.operator)])
        });
        edges.filter(|[from, to]| from.1 != to.1)
    }

    /// Returns the job's graph and its placement.
    pub fn view(&self) -> pb::EngineView {
        let depth = |operator: &String| {
            let mut upstream = BTreeSet::from([operator]);
            for _ in 0..self.vertices.len() {
                let more: Vec<_> = self
                    .crossings()
                    .filter(|[from, to]| upstream.contains(to.1) && !upstream.contains(from.1))
                    .collect();
                if more.is_empty() {
                    break;
                }
                upstream.extend(more.iter().map(|[from, _]| from.1));
            }
            upstream.len()
        };
        let mut operators: Vec<String> = self
            .vertices
            .values()
            .map(|vertex| vertex.operator.clone())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        operators.sort_by_cached_key(depth);
        let stream = |[from, to]: [(&String, &String); 2]| pb::Stream {
            from: from.1.clone(),
            to: to.1.clone(),
            ..Default::default()
        };
        pb::EngineView {
            operators,
            streams: self.crossings().map(stream).collect(),
            placement: self.placement.clone(),
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn plan(vertices: &[(&str, &str, &[&str])]) -> Value {
        let vertex = |(id, description, inputs): &(&str, &str, &[&str])| json!({"id": id, "description": description, "inputs": inputs.iter().map(|id| json!({"id": id})).collect::<Value>()});
        json!({"nodes": vertices.iter().map(vertex).collect::<Value>()})
    }

    #[test]
    fn unmarked_vertices_join_the_operator_that_feeds_them() {
        let written = plan(&[
            ("3", "[weir p%40lyon %C3%A9crire]: Writer<br/>+- Committer<br/>", &["2"]),
            ("2", "Window", &["1"]),
            ("1", "[weir p%40lyon read edge-1]<br/>+- Map<br/>", &[]),
        ]);
        assert!(is_of(&written, "p@lyon") && !is_of(&written, "p"));
        let view = Plan::read(&written).unwrap().view();
        assert_eq!(view.operators, ["read", "écrire"]);
        assert_eq!(
            view.streams.iter().map(|own| (&*own.from, &*own.to)).collect::<Vec<_>>(),
            [("read", "écrire")]
        );
        assert_eq!(view.placement, [("read".to_owned(), "edge-1".to_owned())].into());
    }

    #[test]
    fn a_vertex_that_no_placement_would_bind_is_refused() {
        let refusal = |vertices| Plan::read(&plan(vertices)).unwrap_err().to_string();
        let union: &[(_, _, &[_])] =
            &[("1", "[weir p a]", &[]), ("2", "[weir p b]", &[]), ("3", "Join<br/>", &["1", "2"])];
        assert!(refusal(union).starts_with("`Join` belongs to no single operator"));
        assert!(refusal(&[("1", "Source", &[])]).contains("names no operator"));
        assert!(refusal(&[("1", "[weir p a]", &["1"])]).contains("cycle"));
    }
}
