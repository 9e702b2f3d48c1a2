//! Operators and the streams between them, as an acyclic graph.

use std::collections::{HashMap, HashSet};

use weir_proto::v1 as pb;

use super::problem::Problems;

const MOST_OPERATORS: usize = 10_000;
const MOST_STREAMS: usize = 100_000;

pub type OperatorIndex = usize;
pub type StreamIndex = usize;

/// Operators and streams have the same indices here as in the message's lists.
#[derive(Debug, Default)]
pub struct Graph {
    pub names: Vec<String>,
    /// Each pair holds the sending operator and the receiving one.
    pub streams: Vec<(OperatorIndex, OperatorIndex)>,
    pub inputs: Vec<Vec<StreamIndex>>,
    pub outputs: Vec<Vec<StreamIndex>>,
    /// The order is breadth first from the sources, with each operator after all that feed it.
    pub order: Vec<OperatorIndex>,
    indices: HashMap<String, OperatorIndex>,
}

impl Graph {
    /// Builds the graph, or adds problems and returns `None`.
    pub fn check(
        operators: &[pb::Operator],
        streams: &[pb::Stream],
        problems: &mut Problems,
    ) -> Option<Graph> {
        if !problems.at_most("operators", operators.len(), MOST_OPERATORS)
            || !problems.at_most("streams", streams.len(), MOST_STREAMS)
        {
            return None;
        }
        let problems_before = problems.0.len();
        let mut graph = Graph {
            names: operators.iter().map(|operator| operator.name.clone()).collect(),
            streams: Vec::new(),
            inputs: vec![Vec::new(); operators.len()],
            outputs: vec![Vec::new(); operators.len()],
            order: Vec::new(),
            indices: HashMap::new(),
        };
        if operators.is_empty() {
            problems.add("operators", "there are no operators", "list them under `operators:`");
        }
        for (index, name) in graph.names.iter().enumerate() {
            let path = || format!("operators[{index}].name");
            if name.is_empty() {
                problems.add(path(), "`name` is missing", "add a name");
            } else if graph.indices.insert(name.clone(), index).is_some() {
                problems.add(
                    path(),
                    format!("the name `{name}` is used twice"),
                    "rename one of the operators",
                );
            }
        }
        graph.connect(streams, problems);
        if problems.0.len() == problems_before {
            graph.sort(problems);
        }
        (problems.0.len() == problems_before).then_some(graph)
    }

    pub fn find(&self, name: &str) -> Option<OperatorIndex> {
        self.indices.get(name).copied()
    }

    pub fn upstream(&self, operator: OperatorIndex) -> impl Iterator<Item = OperatorIndex> {
        self.inputs[operator].iter().map(|&stream| self.streams[stream].0)
    }

    pub fn downstream(&self, operator: OperatorIndex) -> impl Iterator<Item = OperatorIndex> {
        self.outputs[operator].iter().map(|&stream| self.streams[stream].1)
    }

    pub fn require(&self, path: String, name: &str, problems: &mut Problems) -> Option<OperatorIndex> {
        self.find(name).or_else(|| {
            let message = match name {
                "" => "a stream needs both `from` and `to`".to_owned(),
                _ => format!("no operator is called `{name}`"),
            };
            problems.add(path, message, problems.suggest(name, self.names.iter().map(String::as_str)));
            None
        })
    }

    fn connect(&mut self, streams: &[pb::Stream], problems: &mut Problems) {
        let mut seen = HashSet::new();
        for (index, stream) in streams.iter().enumerate() {
            let from = self.require(format!("streams[{index}].from"), &stream.from, problems);
            let to = self.require(format!("streams[{index}].to"), &stream.to, problems);
            let (Some(from), Some(to)) = (from, to) else { continue };
            if !seen.insert((from, to)) {
                let message = format!("the stream from `{}` to `{}` is listed twice", stream.from, stream.to);
                problems.add(format!("streams[{index}]"), message, "remove one");
            }
            self.outputs[from].push(self.streams.len());
            self.inputs[to].push(self.streams.len());
            self.streams.push((from, to));
        }
    }

    fn sort(&mut self, problems: &mut Problems) {
        let mut waiting: Vec<usize> = self.inputs.iter().map(Vec::len).collect();
        let mut order: Vec<OperatorIndex> = (0..waiting.len()).filter(|&index| waiting[index] == 0).collect();
        let mut visited = 0;
        while let Some(&operator) = order.get(visited) {
            visited += 1;
            for next in self.downstream(operator) {
                waiting[next] -= 1;
                if waiting[next] == 0 {
                    order.push(next);
                }
            }
        }
        self.order = order;
        if let Some(stuck) = waiting.iter().position(|&inputs| inputs > 0) {
            self.report_cycle(stuck, &waiting, problems);
        }
    }

    /// Finds the cycle by walking upstream through unsorted operators, which must lead back to one of them.
    fn report_cycle(&self, mut operator: OperatorIndex, waiting: &[usize], problems: &mut Problems) {
        let mut step_at = HashMap::new();
        let mut walked: Vec<StreamIndex> = Vec::new();
        while !step_at.contains_key(&operator) {
            step_at.insert(operator, walked.len());
            let unsorted = self.inputs[operator].iter().find(|&&stream| waiting[self.streams[stream].0] > 0);
            let Some(&stream) = unsorted else { return };
            walked.push(stream);
            operator = self.streams[stream].0;
        }
        let cycle = &walked[step_at[&operator]..];
        let mut names = vec![self.names[operator].as_str()];
        names.extend(cycle.iter().rev().map(|&stream| self.names[self.streams[stream].1].as_str()));
        let path = format!("streams[{}]", cycle.iter().max().copied().unwrap_or_default());
        problems.add(path, format!("the streams form a cycle: {}", names.join(" -> ")), "remove one of them");
    }
}
