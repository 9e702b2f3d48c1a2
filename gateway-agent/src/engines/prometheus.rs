//! Reads a latency histogram from a page in Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use weir_model::{catalog::Histogram, pipeline::slo, suggest, units::show_duration};
use weir_proto::v1 as pb;

/// A bucket's events are spread evenly over this many narrower ones, as `histogram_quantile` assumes.
const SLICES: u64 = 20;
const MOST_BUCKETS: usize = 500;

struct Line<'a> {
    name: &'a str,
    labels: BTreeMap<&'a str, String>,
    value: f64,
}

fn parse(line: &str) -> Option<Line<'_>> {
    let (name, rest) = line.split_at(line.find(['{', ' ', '\t'])?);
    let (mut labels, mut rest) = (BTreeMap::new(), rest.trim_start());
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside.trim_start();
        while !rest.starts_with('}') {
            let (key, quoted) = rest.split_once('=')?;
            let (value, behind) = unquote(quoted.trim_start().strip_prefix('"')?)?;
            labels.insert(key.trim(), value);
            rest = behind.trim_start_matches([',', ' ', '\t']);
        }
        rest = &rest[1..];
    }
    Some(Line { name, labels, value: rest.split_whitespace().next()?.parse().ok()? })
}

/// Returns the unescaped text up to the closing quote, and what follows the quote.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut characters) = (String::new(), text.chars());
    loop {
        value.push(match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => characters.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
            plain => plain,
        });
    }
}

fn lines<'a>(page: &'a str, name: &'a str) -> impl Iterator<Item = Line<'a>> {
    let candidates = page.lines().map(str::trim_start).filter(move |line| line.starts_with(name));
    candidates
        .filter_map(parse)
        .filter(move |line| line.name == name && line.value.is_finite() && line.value >= 0.0)
}

/// Sums a metric over all its labels. Returns `None` if the page does not have it.
pub fn sum(page: &str, name: &str) -> Option<f64> {
    lines(page, name).map(|line| line.value).reduce(|sum, value| sum + value)
}

/// Sums a gauge over the series that `labels` selects. A label that the gauge never has is ignored.
fn backlog(page: &str, name: &str, labels: &BTreeMap<String, String>) -> Option<f64> {
    let all: Vec<Line> = lines(page, name).collect();
    let known: Vec<_> = labels
        .iter()
        .filter(|(key, _)| all.iter().any(|line| line.labels.contains_key(key.as_str())))
        .collect();
    let is_wanted =
        |line: &&Line| known.iter().all(|(key, value)| line.labels.get(key.as_str()) == Some(value));
    (!all.is_empty()).then(|| all.iter().filter(is_wanted).map(|line| line.value).sum())
}

/// Returns the cumulative counts by bound in microseconds, with `+Inf` as `u64::MAX`.
fn buckets(page: &str, series: &Histogram) -> anyhow::Result<BTreeMap<u64, u64>> {
    let (name, mut buckets) = (format!("{}_bucket", series.histogram), BTreeMap::new());
    let is_wanted =
        |line: &Line| series.labels.iter().all(|(key, value)| line.labels.get(key.as_str()) == Some(value));
    let mut exact: BTreeMap<u64, u64> = BTreeMap::new();
    for line in lines(page, &name).filter(is_wanted) {
        let bound =
            line.labels.get("le").and_then(|bound| bound.parse::<f64>().ok()).filter(|bound| *bound >= 0.0);
        let count = exact
            .entry(bound.with_context(|| format!("`{name}` has a bucket without a bound"))?.abs().to_bits())
            .or_default();
        *count = count.saturating_add(line.value as u64);
    }
    // Of bounds within one microsecond, the greatest stands for all.
    buckets
        .extend(exact.into_iter().map(|(bits, count)| ((f64::from_bits(bits) * 1e6).round() as u64, count)));
    // A client library may leave a series out until its first event.
    let is_declared = |line: &str| line.split_whitespace().eq(["#", "TYPE", &series.histogram, "histogram"]);
    if buckets.is_empty() && !page.lines().any(is_declared) && lines(page, &name).next().is_none() {
        let names = page.lines().filter_map(|line| line.split(['{', ' ']).next()?.strip_suffix("_bucket"));
        let names: std::collections::BTreeSet<&str> = names.take(10_000).collect();
        let fix = if names.is_empty() {
            "it has none at all".to_owned()
        } else {
            suggest(&series.histogram, names)
        };
        bail!("the page has no histogram `{}`; {fix}", series.histogram);
    }
    ensure!(buckets.is_empty() || buckets.contains_key(&u64::MAX), "`{name}` has no bucket for `+Inf`");
    ensure!(buckets.len() <= MOST_BUCKETS, "`{name}` has more than {MOST_BUCKETS} buckets");
    ensure!(
        buckets.values().is_sorted(),
        "the series of `{name}` have different buckets; pick some with `labels`"
    );
    Ok(buckets)
}

/// Checks that the histogram could show a missed objective.
pub fn check(page: &str, series: &Histogram, pipeline: &pb::Pipeline) -> anyhow::Result<()> {
    counters(page, series)?;
    let buckets = buckets(page, series)?;
    let has_others = lines(page, &format!("{}_bucket", series.histogram)).next().is_some();
    ensure!(!(buckets.is_empty() && has_others), "no series of `{}` has these `labels`", series.histogram);
    let objective = pipeline
        .slo
        .and_then(|slo| slo.medium_p95_seconds.or(slo.p95_seconds))
        .unwrap_or(slo::DEFAULT_SECONDS);
    let top = buckets.keys().rev().nth(1).map_or(0.0, |micros| *micros as f64 / 1e6);
    ensure!(
        buckets.is_empty() || top >= objective,
        "the buckets of `{}` end at {}, below the objective of {}",
        series.histogram,
        show_duration(top),
        show_duration(objective)
    );
    Ok(())
}

/// Reads the counters, without names or a time. Events past the last bound count as up to twice it.
pub fn counters(page: &str, series: &Histogram) -> anyhow::Result<pb::TaskCounters> {
    let (mut slices, mut lower, mut below) = (BTreeMap::<u64, u64>::new(), 0u64, 0);
    for (bound, cumulative) in buckets(page, series)? {
        let upper = if bound == u64::MAX { lower.saturating_mul(2) } else { bound };
        let count = cumulative - std::mem::replace(&mut below, cumulative);
        for slice in 0..SLICES {
            // The remainder is dealt out in a fixed order, so that no slice's count ever falls.
            let dealt = count / SLICES + u64::from(slice * 7 % SLICES < count % SLICES);
            let width = u128::from(upper - lower) * u128::from(slice + 1) / u128::from(SLICES);
            *slices.entry(lower + width as u64).or_default() += dealt;
        }
        lower = upper;
    }
    let backlog = series.backlog.as_ref().map(|name| {
        backlog(page, name, &series.labels).with_context(|| format!("the page has no gauge `{name}`"))
    });
    let (upper_bounds_micros, counts) = slices.into_iter().filter(|(_, count)| *count > 0).unzip();
    Ok(pb::TaskCounters {
        events_in: below,
        backlog_events: backlog.transpose()?.unwrap_or_default() as u64,
        latencies: vec![pb::PriorityLatency {
            priority: pb::Priority::Medium.into(),
            histogram: Some(pb::Histogram { upper_bounds_micros, counts }),
        }],
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use weir_model::latency::LatencyHistogram;

    use super::*;

    fn series(labels: &[(&str, &str)]) -> Histogram {
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Histogram { histogram: "wait_seconds".into(), labels, backlog: None }
    }

    const PAGE: &str = r#"# TYPE wait_seconds histogram
wait_seconds_bucket{path="/a,\"}",le="0.1"} 900
wait_seconds_bucket{path="/a,\"}",le="0.2"} 1000 1700000000
wait_seconds_bucket{ path="/a,\"}" , le="+Inf", } 1e3
wait_seconds_bucket{le="0.1",path="/b"} 0
wait_seconds_bucket{le="0.2",path="/b"} 0
wait_seconds_bucket{le="+Inf",path="/b"} 1000
wait_seconds_bucket_other{le="+Inf"} 5
"#;

    fn p95(series: &Histogram) -> (u64, f64) {
        let (read, mut merged) = (counters(PAGE, series).unwrap(), LatencyHistogram::default());
        merged.merge(read.latencies[0].histogram.as_ref().unwrap());
        (read.events_in, (merged.quantile_seconds(0.95).unwrap() * 100.0).round() / 100.0)
    }

    #[test]
    fn a_quantile_is_interpolated_within_its_bucket_over_the_chosen_series() {
        assert_eq!(p95(&series(&[("path", "/a,\"}")])), (1000, 0.15));
        assert_eq!(p95(&series(&[])), (2000, 0.38));
    }

    #[test]
    fn a_histogram_that_cannot_serve_says_why() {
        let refusal = |page: &str, series: Histogram, p95_seconds| {
            let slo = Some(pb::Slo { p95_seconds: Some(p95_seconds), ..Default::default() });
            check(page, &series, &pb::Pipeline { slo, ..Default::default() })
                .err()
                .map(|error| error.to_string())
        };
        assert_eq!(refusal(PAGE, series(&[]), 0.2), None);
        assert_eq!(refusal("# TYPE wait_seconds histogram\n", series(&[]), 0.2), None);
        assert!(refusal(PAGE, series(&[]), 0.3).unwrap().contains("below the objective"));
        assert!(refusal(PAGE, series(&[("path", "/c")]), 0.2).unwrap().contains("has these `labels`"));
        let misspelt = Histogram { histogram: "wait_second".into(), ..series(&[]) };
        assert!(refusal(PAGE, misspelt, 0.2).unwrap().contains("wait_seconds"));
        let uneven = format!("{PAGE}wait_seconds_bucket{{le=\"0.15\"}} 1\n");
        assert!(refusal(&uneven, series(&[]), 0.2).unwrap().contains("different buckets"));
    }

    proptest! {
        #[test]
        fn every_event_is_in_one_slice(
            bounds in prop::collection::vec(prop_oneof![any::<f64>(), 0.0..10.0, Just(-0.0)], 0..6),
            counts in prop::collection::vec(prop_oneof![any::<u64>(), 0..100u64], 7),
            noise in "wait_seconds_bucket[{}=\"\\\\, leé0-9]{0,20}",
        ) {
            let (mut bounds, mut counts) = (bounds, counts);
            bounds.sort_by(f64::total_cmp);
            counts.sort();
            let rows = bounds.iter().chain([&f64::INFINITY]).zip(counts);
            let page: String = rows.map(|(le, count)| format!("wait_seconds_bucket{{le=\"{le}\"}} {count}\n")).collect();
            if let Ok(read) = counters(&(page + &noise), &series(&[])) {
                prop_assert_eq!(read.latencies[0].histogram.as_ref().unwrap().counts.iter().sum::<u64>(), read.events_in);
            }
        }
    }

    #[test]
    fn the_backlog_is_only_that_of_the_series_which_the_labels_select() {
        let labels = [("queue".to_owned(), "a".to_owned())].into();
        let page = "w{queue=\"a\",pod=\"1\"} 2\nw{queue=\"a\",pod=\"2\"} 3\nw{queue=\"b\"} 900\nplain 7\nother{queue=\"b\"} 9\n";
        assert_eq!(
            ["w", "plain", "other", "none"].map(|name| backlog(page, name, &labels)),
            [Some(5.0), Some(7.0), Some(0.0), None]
        );
    }
}
