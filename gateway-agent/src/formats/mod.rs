//! From text to records. An error is the reason for which a row is rejected.

pub mod csv;
pub mod json;
pub mod lines;
pub mod senml;
pub mod trace;

/// Records are small, so a scan beats a set until they are not.
fn repeated_name<'a>(names: impl ExactSizeIterator<Item = &'a str> + Clone) -> Option<&'a str> {
    if names.len() <= 16 {
        return names
            .clone()
            .enumerate()
            .find(|(index, name)| names.clone().take(*index).any(|other| other == *name))
            .map(|(_, name)| name);
    }
    let mut seen = std::collections::HashSet::new();
    names.into_iter().find(|name| !seen.insert(*name))
}
