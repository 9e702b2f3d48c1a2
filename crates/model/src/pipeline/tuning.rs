//! The tuner's strategies, as users name them: `safe-bo`, `hill-climb:200`, `vrebalance:pi`.

use weir_proto::v1::{self as pb, Acquisition, Strategy};

use super::check_millicores;
use crate::basics::problem::{Problems, suggest};

/// The cost of an event at one rate is a poor guide to a rate more than this many times higher.
pub const LARGEST_GROWTH: f64 = 8.0;

const STRATEGIES: [(&str, Strategy); 7] = [
    ("safe-bo", Strategy::SafeBo),
    ("queueing", Strategy::Queueing),
    ("vrebalance", Strategy::Vrebalance),
    ("static", Strategy::Static),
    ("hill-climb", Strategy::HillClimb),
    ("usage-percentile", Strategy::UsagePercentile),
    ("autothrottle", Strategy::Autothrottle),
];
const ACQUISITIONS: [(&str, Acquisition); 3] = [
    ("ei", Acquisition::ExpectedImprovement),
    ("pi", Acquisition::ProbabilityOfImprovement),
    ("lcb", Acquisition::LowerConfidenceBound),
];

/// The error says what is wrong and then, after a semicolon, what to write.
pub fn parse(text: &str) -> Result<pb::Tuning, String> {
    fn find<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T, String> {
        let found = choices.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        let fix = || suggest(name, choices.iter().map(|(known, _)| *known));
        found.map(|(_, value)| *value).ok_or_else(|| format!("`{name}` is not {what}; {}", fix()))
    }
    let (name, setting) =
        text.split_once(':').map_or((text, None), |(name, setting)| (name, Some(setting.trim())));
    let strategy = find("a strategy", name, &STRATEGIES)?;
    let mut tuning = pb::Tuning { strategy: strategy.into(), ..Default::default() };
    match (strategy, setting) {
        (_, None) => {}
        (Strategy::Vrebalance, Some(name)) => {
            tuning.set_acquisition(find("an acquisition", name, &ACQUISITIONS)?)
        }
        (Strategy::Static | Strategy::HillClimb, Some(amount)) => {
            let unreadable =
                |_| format!("`{amount}` is not a number of millicores; write it like {name}:200");
            tuning.millicores = Some(amount.trim_end_matches('m').parse().map_err(unreadable)?);
        }
        (_, Some(setting)) => return Err(format!("`{name}` takes no setting; remove `:{setting}`")),
    }
    let mut problems = Problems::default();
    check("", &tuning, &mut problems);
    problems
        .0
        .pop()
        .map_or(Ok(tuning), |problem| Err(format!("{}; write it like {name}:200", problem.message)))
}

/// Writes the text that [`parse`] reads back.
pub fn show(tuning: &pb::Tuning) -> String {
    let name =
        STRATEGIES.iter().find(|(_, strategy)| *strategy == tuning.strategy()).unwrap_or(&STRATEGIES[0]).0;
    let acquisition = ACQUISITIONS.iter().find(|(_, acquisition)| *acquisition == tuning.acquisition());
    let setting = tuning
        .millicores
        .map(|amount| amount.to_string())
        .or(acquisition.map(|(name, _)| (*name).to_owned()));
    setting.map_or(name.to_owned(), |setting| format!("{name}:{setting}"))
}

pub fn check(at: &str, tuning: &pb::Tuning, problems: &mut Problems) {
    if Strategy::try_from(tuning.strategy).is_err() || Acquisition::try_from(tuning.acquisition).is_err() {
        problems.add(at, "this release does not have that strategy", "leave it out");
    }
    check_millicores(at, tuning.millicores, tuning.millicores, problems);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_back_and_mistakes_get_a_fix() {
        for name in ["safe-bo", "static:400", "hill-climb:200", "vrebalance:lcb", "usage-percentile"] {
            assert_eq!(show(&parse(name).unwrap()), name);
        }
        assert_eq!(parse("safebo").unwrap_err(), "`safebo` is not a strategy; did you mean `safe-bo`?");
        assert!(
            ["static:0", "static:1.5", "safe-bo:3", "vrebalance:ucb"].iter().all(|name| parse(name).is_err())
        );
    }
}
