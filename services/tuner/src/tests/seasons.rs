//! Tests that peaks which repeat are foreseen, and that nothing else is.

use std::time::{Duration, UNIX_EPOCH};

use rand::{RngExt, SeedableRng};

use super::gateway::{pipeline, request, tuner};

/// Follows a demand for some intervals, with noise. Of the last `judged`, it returns how many had a limit below their
/// demand, and the limits over the demand. An interval whose demand is NaN is not reported.
fn follow(seconds: f64, intervals: u32, judged: u32, mut demand: impl FnMut(f64) -> f64) -> (u32, f64) {
    let (tuner, mut random) = (tuner("queueing"), rand_chacha::ChaCha8Rng::seed_from_u64(1));
    let (mut limit, mut short, mut sums) = (1000, 0, (0.0, 0.0));
    for interval in 0..intervals {
        let mean = (0..10)
            .map(|tenth| demand((f64::from(interval) + f64::from(tenth) / 10.0) * seconds))
            .sum::<f64>()
            / 10.0;
        let needed = mean * random.random_range(0.97..1.03);
        if needed.is_nan() {
            continue;
        }
        if interval >= intervals - judged {
            (short, sums) =
                (short + u32::from(f64::from(limit) < needed), (sums.0 + f64::from(limit), sums.1 + needed));
        }
        let mut measured = pipeline("p", needed, 20.0, (limit, needed.min(limit.into()), 0.0));
        measured.workers[0].demand_millicores = Some(needed);
        measured.end_time = Some((UNIX_EPOCH + Duration::from_secs_f64(seconds) * interval).into());
        let request =
            weir_proto::v1::TuneRequest { interval_seconds: seconds, ..request(4000, vec![measured]) };
        limit = tuner.tune(&request).unwrap().limits[0].millicores;
    }
    (short, sums.0 / sums.1)
}

fn bursts(period: f64, length: f64) -> impl Fn(f64) -> f64 {
    move |time| if (time + period / 2.0) % period < length { 1200.0 } else { 300.0 }
}

#[test]
fn a_burst_every_few_minutes_is_met_even_out_of_step_with_the_intervals() {
    for (period, length) in [(300.0, 30.0), (250.0, 40.0), (100.0, 20.0), (3600.0, 120.0)] {
        let intervals = (period / 15.0) as u32;
        let (short, ratio) = follow(15.0, 60 + 5 * intervals, 20 + 2 * intervals, bursts(period, length));
        assert!(short == 0 && ratio < 2.0, "every {period} s: {short} short, at {ratio}");
    }
}

#[test]
fn a_daily_peak_is_met_on_the_third_day() {
    let (short, ratio) = follow(120.0, 3 * 720, 720, bursts(86_400.0, 1800.0));
    assert!(short == 0 && ratio < 1.25, "{short} short, at {ratio}");
}

#[test]
fn a_peak_is_still_met_after_time_without_measurements() {
    for (seconds, period, length, periods) in [(120.0, 86_400.0, 1800.0, 4.0), (15.0, 600.0, 60.0, 8.0)] {
        let (burst, outage) = (bursts(period, length), (periods - 1.0) * period..(periods - 0.8) * period);
        let demand = |time| if outage.contains(&time) { f64::NAN } else { burst(time) };
        let (short, _) =
            follow(seconds, (periods * period / seconds) as u32, (period / seconds) as u32, demand);
        assert_eq!(short, 0, "every {period} s");
    }
}

#[test]
fn a_weekly_peak_is_met_in_the_third_week_beside_a_daily_one() {
    let (daily, weekly) = (bursts(86_400.0, 3600.0), bursts(7.0 * 86_400.0, 7200.0));
    let (short, ratio) =
        follow(900.0, 3 * 672, 672, |time| daily(time).max(2.0 * weekly(time + 30_000.0) - 300.0));
    assert!(short == 0 && ratio < 1.4, "{short} short, at {ratio}");
}

#[test]
fn a_peak_that_has_stopped_coming_is_forgotten() {
    let burst = bursts(300.0, 30.0);
    let (_, ratio) = follow(15.0, 300, 100, |time| if time < 1500.0 { burst(time) } else { 300.0 });
    assert!(ratio < 1.25, "{ratio}");
}
