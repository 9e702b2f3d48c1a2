//! Splits lists into pages. A token names the last item seen, so items that come and go shift no others.

use std::{borrow::Borrow, fmt::Display, ops::Bound};

use tonic::Status;
use weir_model::refusal;

const DEFAULT_PAGE: u32 = 50;
const LARGEST_PAGE: u32 = 500;
const AFTER: &str = "after:";

pub fn size(asked: u32) -> u32 {
    if asked == 0 { DEFAULT_PAGE } else { asked.min(LARGEST_PAGE) }
}

pub fn bad_token(field: &str) -> Status {
    refusal::bad_field(field, format!("`{field}` is not one that this service gave out"))
}

/// Returns one page of `all`, and the token of the next page.
pub fn by_name<K: Borrow<str> + Display + Ord, V, T>(
    all: &imbl::OrdMap<K, V>,
    page_size: u32,
    token: &str,
    describe: impl Fn(&K, &V) -> T,
) -> Result<(Vec<T>, String), Status> {
    let start = match token {
        "" => Bound::Unbounded,
        token => Bound::Excluded(token.strip_prefix(AFTER).ok_or_else(|| bad_token("page_token"))?),
    };
    let mut rest = all.range::<_, str>((start, Bound::Unbounded));
    let page: Vec<_> = rest.by_ref().take(size(page_size) as usize).collect();
    let next = rest.next().and(page.last()).map(|(name, _)| format!("{AFTER}{name}"));
    Ok((page.into_iter().map(|(name, item)| describe(name, item)).collect(), next.unwrap_or_default()))
}
