//! The planner's algorithms, as users name them.

use weir_proto::v1::Algorithm;

use crate::basics::problem::suggest;

pub const NAMES: [(&str, Algorithm); 7] = [
    ("auto", Algorithm::Auto),
    ("annealing", Algorithm::Annealing),
    ("mcts", Algorithm::Mcts),
    ("mcts-uct", Algorithm::MctsUct),
    ("tdts-sarsa", Algorithm::TdtsSarsa),
    ("cloud-only", Algorithm::CloudOnly),
    ("tcep", Algorithm::Tcep),
];

pub fn parse(text: &str) -> Result<Algorithm, String> {
    let found = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, algorithm)| *algorithm).ok_or_else(|| suggest(text, NAMES.map(|(name, _)| name)))
}
