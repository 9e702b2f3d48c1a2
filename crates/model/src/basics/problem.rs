//! What is wrong with an input, where, and how to put it right.

use std::fmt;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

/// More problems would help nobody, and would overflow the header that carries a gRPC status.
const MOST_SENT: usize = 12;
const LONGEST_SENT: usize = 280;
const MOST_SUGGESTIONS: usize = 64;
const CHECK_THE_NAME: &str = "check the name";
const FIX_SEPARATOR: &str = "; fix: ";

/// This bound keeps every product of input figures finite.
const LARGEST_FIGURE: f64 = 1e18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The path names the field at fault, such as `operators[2].pin`.
    pub path: String,
    pub message: String,
    pub fix: String,
    pub kind: ProblemKind,
}

/// Code that treats some problems differently tells them apart by this, and never by their wording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProblemKind {
    #[default]
    Other,
    UnknownKey,
    /// The input holds a secret, so none of its lines may be shown.
    Secret,
}

/// This holds everything that was found wrong with one input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub fn add(&mut self, path: impl Into<String>, message: impl Into<String>, fix: impl Into<String>) {
        self.add_as(ProblemKind::Other, path, message, fix);
    }

    pub fn add_as(
        &mut self,
        kind: ProblemKind,
        path: impl Into<String>,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Problem { path: path.into(), message: message.into(), fix: fix.into(), kind });
    }

    /// Reports a secret that is written in a pipeline's file. `what` names it without its value.
    pub fn add_secret(&mut self, path: impl Into<String>, what: &str, fix: impl Into<String>) {
        self.add_as(ProblemKind::Secret, path, format!("{what} would be stored with the pipeline"), fix);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a problem and returns false if there are more than `most` of `what`.
    pub fn at_most(&mut self, what: &str, count: usize, most: usize) -> bool {
        if count > most {
            self.add(what, format!("there are more than {most} {what}"), "split it into several");
        }
        count <= most
    }

    /// Calls [`suggest`] only while there are few problems, because it is slow among many names.
    pub fn suggest<'a>(&self, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
        if self.0.len() < MOST_SUGGESTIONS { suggest(name, known) } else { CHECK_THE_NAME.to_owned() }
    }

    /// Returns `value` if nothing was found wrong, and the problems otherwise.
    pub fn or<T>(self, value: T) -> Result<T, Problems> {
        if self.is_empty() { Ok(value) } else { Err(self) }
    }

    /// Checks that `parent.field` is finite and not negative.
    pub fn non_negative(&mut self, parent: &str, field: &str, value: f64) -> f64 {
        if !(0.0..=LARGEST_FIGURE).contains(&value) {
            let fault = if value < 0.0 { "is negative" } else { "is too large, or not a number" };
            self.add(join(parent, field), format!("the value {fault}"), "use a number from 0 to 1e18");
        }
        value
    }

    /// Checks that `parent.field` is finite and above zero.
    pub fn positive(&mut self, parent: &str, field: &str, value: f64) -> f64 {
        if value == 0.0 {
            self.add(join(parent, field), "the value is 0", "use a number above 0");
        }
        self.non_negative(parent, field, value)
    }

    pub fn required(&mut self, parent: &str, field: &str, value: Option<f64>, example: &str) -> Option<f64> {
        if value.is_none() {
            let key = example.split(':').next().unwrap_or(field);
            self.add(
                join(parent, field),
                format!("`{key}` is missing"),
                format!("add it, as in `{example}`"),
            );
        }
        value
    }

    /// Recovers the problems from a status that was made from `Problems`.
    pub fn from_status(status: &Status) -> Option<Problems> {
        let violations = status.get_details_bad_request()?.field_violations;
        let problem = |violation: FieldViolation| {
            let text = violation.description;
            let (message, fix) = text.split_once(FIX_SEPARATOR).unwrap_or((&text, ""));
            Problem {
                path: violation.field,
                message: message.to_owned(),
                fix: fix.to_owned(),
                kind: ProblemKind::Other,
            }
        };
        Some(Problems(violations.into_iter().map(problem).collect()))
    }
}

pub(crate) fn join(parent: &str, field: &str) -> String {
    if parent.is_empty() { field.to_owned() } else { format!("{parent}.{field}") }
}

/// Suggests a fix for a name that is not among `known`.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 16;
    const LONGEST_COMPARED: usize = 128;
    if name.len() > LONGEST_COMPARED {
        return CHECK_THE_NAME.to_owned();
    }
    let mut known: Vec<&str> = known.into_iter().filter(|other| other.len() <= LONGEST_COMPARED).collect();
    known.sort_unstable();
    let lowercase = name.to_lowercase();
    let distances =
        known.iter().map(|other| (strsim::osa_distance(&lowercase, &other.to_lowercase()), other));
    match distances.min() {
        None => "there are none to choose from".to_owned(),
        Some((distance, near)) if distance <= name.len().div_ceil(4).min(2) => {
            format!("did you mean `{near}`?")
        }
        Some(_) if known.len() <= MOST_LISTED => format!("use one of: {}", known.join(", ")),
        Some((_, near)) => format!("the nearest is `{near}`"),
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{FIX_SEPARATOR}{}", self.path, self.message, self.fix)
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}

impl From<Problems> for Status {
    fn from(problems: Problems) -> Status {
        let clip = |text: &str| text[..text.floor_char_boundary(LONGEST_SENT)].to_owned();
        let violation = |problem: &Problem| {
            let description = format!("{}{FIX_SEPARATOR}{}", problem.message, problem.fix);
            FieldViolation::new(clip(&problem.path), clip(&description))
        };
        let violations: Vec<_> = problems.0.iter().take(MOST_SENT).map(violation).collect();
        let mut summary = problems.0.first().map(|first| clip(&first.to_string())).unwrap_or_default();
        if problems.0.len() > 1 {
            summary += &format!(" (and {} more)", problems.0.len() - 1);
        }
        Status::with_error_details(Code::InvalidArgument, summary, ErrorDetails::with_bad_request(violations))
    }
}

/// Checks the name of a pipeline, operator or running node, since it ends up in paths and on command lines.
pub fn check_name(path: &str, name: &str, problems: &mut Problems) {
    let valid = name.len() <= 63
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if name.is_empty() {
        problems.add(path, "`name` is missing", "add a name");
    } else if !valid {
        let fix = "use at most 63 letters, digits, `-`, `_` and `.`, and start with a letter or digit";
        problems.add(path, format!("`{name:.80}` cannot be a name"), fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn problems_survive_a_status() {
        let mut problems = Problems::default();
        problems.add("operators[1].pin", "no node is called `egde`", suggest("egde", ["cloud", "edge"]));
        assert_eq!(problems.0[0].fix, "did you mean `edge`?");
        assert_eq!(Problems::from_status(&problems.clone().into()), Some(problems));
    }
}
