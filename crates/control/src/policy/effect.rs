//! Judges whether things were better after a decision than before it.

use weir_model::units::{show_bytes, show_duration, show_number};
use weir_proto::v1::{self as pb, EffectKind};

/// A load that differs by more than this factor may be the cause of any other difference.
const SAME_LOAD: f64 = 1.25;
/// Latency is clearly better or worse by these factors, and by these shares of the objective.
const FASTER: (f64, f64) = (0.8, 0.02);
const SLOWER: (f64, f64) = (2.0, 0.25);
/// WAN traffic is clearly less or more by these factors per event, and by this many bytes a second.
const LESS_TRAFFIC: f64 = 0.9;
const MORE_TRAFFIC: f64 = 1.5;
const LEAST_TRAFFIC: f64 = 100.0;
/// A loss that stays within this factor of a plan's prediction was part of the plan's price.
const AS_PLANNED: f64 = 1.25;

pub fn unclear(why: &str) -> pb::Effect {
    pb::Effect { kind: EffectKind::Unclear.into(), summary: why.to_owned(), measured: None }
}

fn median(samples: &[pb::Figures]) -> pb::Figures {
    let of = |figure: fn(&pb::Figures) -> Option<f64>| {
        let mut values: Vec<f64> = samples.iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    pb::Figures {
        p95_seconds: of(|figures| figures.p95_seconds),
        objective_seconds: of(|figures| figures.objective_seconds),
        late: of(|figures| figures.late.map(f64::from)).map(|late| late > 0.0),
        offered_per_second: of(|figures| figures.offered_per_second),
        backlog_events: of(|figures| figures.backlog_events),
        wan_bytes_per_second: of(|figures| figures.wan_bytes_per_second),
        limit_millicores: of(|figures| figures.limit_millicores),
        used_millicores: of(|figures| figures.used_millicores),
        chance_late: None,
    }
}

/// Returns the p95 latency as a share of its objective.
fn strain(figures: &pb::Figures) -> Option<f64> {
    Some(figures.p95_seconds? / figures.objective_seconds?)
}

/// Compares the figures before and after a decision. `planned` is what a plan accepted as the price of its
/// gain. A change must show in every interval of `after` to count as a loss.
pub fn judge(
    before: &pb::Figures,
    planned: Option<&pb::Figures>,
    after: &[pb::Figures],
    (moved, freed_millicores): (bool, u32),
) -> pb::Effect {
    let (measured, planned) = (median(after), planned.copied().unwrap_or_default());
    let growth = |figures: &pb::Figures| {
        figures.offered_per_second().max(1e-9) / before.offered_per_second().max(1e-9)
    };
    let always = |holds: &dyn Fn(&pb::Figures) -> bool| after.iter().all(holds);
    let latency = before.p95_seconds.zip(measured.p95_seconds);
    let latency =
        latency.map(|(old, new)| format!("p95 went from {} to {}", show_duration(old), show_duration(new)));
    let [old_traffic, new_traffic] = [before, &measured].map(pb::Figures::wan_bytes_per_second);
    let traffic =
        format!("WAN traffic went from {}/s to {}/s", show_bytes(old_traffic), show_bytes(new_traffic));

    // Behind a backlog, latency goes on rising whatever is done.
    let was_behind =
        before.backlog_events() > (before.offered_per_second() * before.objective_seconds()).max(1.0);
    let is_slower = |now: &pb::Figures| {
        strain(before).zip(strain(now)).is_some_and(|(old, new)| new >= (SLOWER.0 * old).max(old + SLOWER.1))
            && now.p95_seconds() > AS_PLANNED * planned.p95_seconds()
    };
    let is_faster = strain(before)
        .zip(strain(&measured))
        .is_some_and(|(old, new)| new <= (FASTER.0 * old).min(old - FASTER.1));
    let sends_more = |now: &pb::Figures| {
        let accepted = (MORE_TRAFFIC * old_traffic).max(AS_PLANNED * planned.wan_bytes_per_second());
        now.wan_bytes_per_second() / growth(now) > accepted.max(old_traffic + LEAST_TRAFFIC)
    };
    let sends_less =
        new_traffic / growth(&measured) < (LESS_TRAFFIC * old_traffic).min(old_traffic - LEAST_TRAFFIC);

    let load = growth(&measured);
    // While a pipeline is on time, a few milliseconds make up for no traffic.
    let only_sends_more = moved && !was_behind && !before.late() && always(&sends_more);
    let (kind, verdict) = match (before.late(), measured.late()) {
        (false, _) if always(&pb::Figures::late) => {
            (EffectKind::Worse, "it was on time, and became late".to_owned())
        }
        (true, false) => (EffectKind::Helped, "it was late, and is on time".to_owned()),
        (_, false) if moved && sends_less => {
            (EffectKind::Helped, "it sends less between sites, and is on time".to_owned())
        }
        (_, false) if !moved && freed_millicores > 0 => {
            (EffectKind::Helped, format!("it stayed on time with {freed_millicores}m less CPU"))
        }
        _ if is_faster && !only_sends_more => (EffectKind::Helped, "events arrive sooner".to_owned()),
        _ if moved && !was_behind && always(&is_slower) => {
            (EffectKind::Worse, "events take much longer".to_owned())
        }
        _ if moved && !was_behind && always(&sends_more) => {
            (EffectKind::Worse, "it sends much more between sites".to_owned())
        }
        (true, true) => (EffectKind::Neutral, "it is still late".to_owned()),
        (_, true) => (EffectKind::Neutral, "it was late in some intervals".to_owned()),
        _ => (EffectKind::Neutral, "it stayed on time".to_owned()),
    };
    let is_the_loads_doing = match kind {
        // Traffic is compared for each event, so no load explains it.
        EffectKind::Worse => load > SAME_LOAD && !only_sends_more,
        EffectKind::Helped => {
            load < 1.0 / SAME_LOAD
                && (before.late() || if moved { !sends_less } else { freed_millicores == 0 })
        }
        _ => false,
    };
    let loads = [before, &measured].map(|figures| show_number(figures.offered_per_second()));
    let load = (!(1.0 / SAME_LOAD..=SAME_LOAD).contains(&load))
        .then(|| format!("the load went from {} to {} events/s", loads[0], loads[1]));
    let details: Vec<String> = [latency, moved.then_some(traffic), load].into_iter().flatten().collect();
    pb::Effect {
        kind: if is_the_loads_doing { EffectKind::Unclear } else { kind }.into(),
        summary: if details.is_empty() { verdict } else { format!("{verdict}: {}", details.join(", and ")) },
        measured: Some(measured),
    }
}
