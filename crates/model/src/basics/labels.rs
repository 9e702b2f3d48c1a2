//! Labels, and the selectors that pick nodes by them. A selector is written `key=value,key=value`.

use std::collections::BTreeMap;

use super::problem::Problems;

pub type Labels = BTreeMap<String, String>;

/// Every site has this label. Its value is the site's name, unless the user gives another.
pub const SITE: &str = "site";
const MOST_LABELS: usize = 64;
const LONGEST_KEY: usize = 128;
const LONGEST_VALUE: usize = 512;

/// Merges the site's label with `layers`, of which later ones override earlier ones.
pub fn layered<'a>(site: &str, layers: impl IntoIterator<Item = &'a Labels>) -> Labels {
    let given = layers.into_iter().flatten().map(|(key, value)| (key.clone(), value.clone()));
    std::iter::once((SITE.to_owned(), site.to_owned())).chain(given).collect()
}

/// An `=` marks a selector, since no name of a running node or site contains one.
pub fn is_selector(place: &str) -> bool {
    place.contains('=')
}

pub fn selects(selector: &str, labels: &Labels) -> bool {
    let holds = |term: &str| {
        let term = term.split_once('=');
        term.is_some_and(|(key, value)| labels.get(key.trim()).is_some_and(|own| own == value.trim()))
    };
    is_selector(selector) && selector.split(',').all(holds)
}

pub fn tests(selector: &str, key: &str) -> bool {
    selector.split(',').filter_map(|term| term.split_once('=')).any(|(tested, _)| tested.trim() == key)
}

pub fn selector(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn is_key(key: &str) -> bool {
    (1..=LONGEST_KEY).contains(&key.len()) && key.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c))
}

/// Checks the syntax of a selector. A plain name always passes.
pub(crate) fn check_place(path: impl Into<String>, place: &str, problems: &mut Problems) {
    let is_term = |term: &str| term.split_once('=').is_some_and(|(key, _)| is_key(key.trim()));
    if is_selector(place) && (place.contains("==") || !place.split(',').all(is_term)) {
        let fix = "write it as `{key: value}`; it can only test for equality, and a value has no comma";
        problems.add(path, format!("`{place:.80}` is not a selector"), fix);
    }
}

pub fn check(at: &str, labels: &Labels, problems: &mut Problems) {
    if labels.len() > MOST_LABELS {
        return problems.add(at, format!("there are more than {MOST_LABELS} labels"), "remove some");
    }
    for (key, value) in labels {
        if !is_key(key) {
            let fix = format!("use at most {LONGEST_KEY} letters, digits, `-`, `_`, `.` and `/`");
            problems.add(format!("{at}.{key}"), format!("`{key:.80}` cannot be a label's key"), fix);
        } else if value.len() > LONGEST_VALUE || value.contains(char::is_control) || value.trim() != value {
            let fix = format!("use one line of at most {LONGEST_VALUE} bytes, with no space at either end");
            problems.add(format!("{at}.{key}"), format!("the value of `{key}` cannot be a label's"), fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_needs_all_its_terms_and_a_node_overrides_its_site() {
        let labels =
            |pairs: &[(&str, &str)]| pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let node =
            layered("lyon", [&labels(&[("region", "eu"), ("role", "any")]), &labels(&[("role", "plc")])]);
        let selectors = ["site=lyon", "region=eu, role=plc", "region=eu,role=any", "line=", "lyon", ""];
        assert_eq!(selectors.map(|text| selects(text, &node)), [true, true, false, false, false, false]);
    }

    #[test]
    fn what_only_looks_like_a_selector_is_refused() {
        for (place, is_sound) in
            [("a=b,c=d", true), ("edge-1", true), ("a!=b", false), ("a==b", false), ("a=b,c", false)]
        {
            let mut problems = Problems::default();
            check_place("pin", place, &mut problems);
            assert_eq!(problems.is_empty(), is_sound, "{place}");
        }
    }
}
