use super::gateway::{Worker, pipeline, request, tuner};

fn needs_1000(busy: f64) -> f64 {
    100.0 / (1.0 - busy)
}

#[test]
fn vrebalance_tries_five_limits_and_keeps_the_least_that_was_on_time() {
    for acquisition in ["ei", "pi", "lcb"] {
        let mut worker = Worker::new(&format!("vrebalance:{acquisition}"), 2000, |busy| 20.0 / (1.0 - busy));
        let limits = worker.limits(12, 100.0);
        let mut tried = [&[2000], &limits[..4]].concat();
        tried.sort_unstable();
        assert!(tried.is_sorted_by(|a, b| a < b), "{limits:?}");
        assert!(tried.iter().all(|limit| limit % 50 == 0 && (150..=4000).contains(limit)), "{limits:?}");
        assert_eq!(limits[4..], [tried[0]; 8]);
    }
}

#[test]
fn vrebalance_keeps_a_model_for_each_load_level() {
    let mut worker = Worker::new("vrebalance", 2000, needs_1000);
    let settled = [500.0, 60.0].map(|load| *worker.limits(20, load).last().unwrap());
    assert!(settled[0] >= 1000 && settled[1] < 1000, "{settled:?}");
    worker.limit = 4000;
    assert_eq!(worker.limits(3, 500.0), [settled[0]; 3]);
}

#[test]
fn vrebalance_explores_again_after_two_misses_up_to_sixteen_trials() {
    let mut worker = Worker::new("vrebalance", 2000, |_| 20.0);
    worker.run(8, 100.0);
    worker.latency_ms = |_| 500.0;
    let trying: Vec<bool> = (0..20)
        .map(|_| (worker.run(1, 100.0), worker.answer.limits[0].reason.starts_with("trial")).1)
        .collect();
    assert_eq!(trying, [&[false][..], &[true; 10], &[false; 9]].concat());
}

#[test]
fn vrebalance_searches_a_vector_and_serves_settled_pipelines_first() {
    let tuner = tuner("vrebalance");
    let settled = || pipeline("settled", 100.0, 50.0, (900, 100.0, 0.0));
    (0..5).for_each(|_| drop(tuner.tune(&request(4000, vec![settled()]))));
    let mut new = pipeline("new", 100.0, 50.0, (1000, 100.0, 0.0));
    new.workers.push(weir_proto::v1::TuneWorker { node: "vm".into(), ..new.workers[0].clone() });
    let newcomers = vec![new, pipeline("other", 100.0, 50.0, (3000, 100.0, 0.0))];
    let limits = |tuner: crate::Tuner, request| {
        tuner
            .tune(&request)
            .unwrap()
            .limits
            .iter()
            .map(|limit| f64::from(limit.millicores))
            .collect::<Vec<_>>()
    };
    let asked = limits(super::gateway::tuner("vrebalance"), request(100_000, newcomers.clone()));
    let granted = limits(tuner, request(1100, [newcomers, vec![settled()]].concat()));
    assert!(asked[0] != asked[1] && granted[3] == 900.0, "{asked:?} {granted:?}");
    assert!(
        (granted[0] - 10.0 - 180.0 * (asked[0] - 10.0) / (asked[0] + asked[2] - 20.0)).abs() <= 1.0,
        "{asked:?} {granted:?}"
    );
}

#[test]
fn baselines_follow_their_rules() {
    assert_eq!(Worker::new("static", 700, needs_1000).limits(2, 500.0), [700, 700]);
    assert_eq!(Worker::new("static:400", 700, needs_1000).limits(1, 500.0), [400]);
    assert_eq!(Worker::new("hill-climb", 875, needs_1000).limits(4, 500.0), [925, 975, 1025, 1025]);
    assert_eq!(Worker::new("hill-climb:200", 1000, |_| 5.0).limits(3, 500.0), [800, 600, 600]);

    let mut worker = Worker::new("usage-percentile", 4000, |_| 5.0);
    let usual = *worker.limits(100, 1000.0).last().unwrap();
    assert!((1150..=1210).contains(&usual));
    assert_eq!(worker.limits(9, 1140.0), [usual; 9], "under a tenth of the time does not count");
    assert!(worker.limits(5, 1140.0)[4] > 1300);
}

#[test]
fn vrebalance_does_not_settle_on_a_limit_that_lived_on_loans() {
    let (tuner, mut assigned) = (tuner("vrebalance"), 150);
    for _ in 0..20 {
        let lent = 1000u32.saturating_sub(assigned);
        let mut measured = pipeline("p", 100.0, 50.0, (assigned + lent, 900.0, 0.0));
        let worker = &mut measured.workers[0];
        (worker.assigned_millicores, worker.lent_millicores) = (Some(assigned), Some(lent.into()));
        assigned = tuner.tune(&request(4000, vec![measured])).unwrap().limits[0].millicores;
    }
    assert!(assigned >= 1000 && assigned % 50 == 0, "{assigned}");
}

#[test]
fn a_static_limit_that_is_too_low_is_named_as_the_obstacle() {
    let mut worker = Worker::new("static:400", 400, needs_1000);
    worker.run(2, 500.0);
    assert_eq!(worker.obstacle(), weir_proto::v1::Obstacle::MaxMillicores);
}
