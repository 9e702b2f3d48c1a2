use weir_proto::v1::Obstacle;

use super::gateway::{Worker, pipeline, request, tuner};

#[test]
fn it_learns_how_busy_each_workload_can_be_without_being_late() {
    // To be on time they need 1,026 and 1,538.
    for (latency_ms, enough) in
        [((|busy| 5.0 / (1.0 - busy)) as fn(f64) -> f64, 1100), (|busy| 70.0 / (1.0 - busy), 1750)]
    {
        let mut worker = Worker::new("safe-bo", 4000, latency_ms);
        worker.noise = 0.01;
        assert_eq!(worker.run(100, 1000.0), 0);
        assert!(worker.limit <= enough, "{}", worker.limit);
    }
}

#[test]
fn the_prior_alone_is_late_where_queues_are_worse_than_it_thinks() {
    let [learned, prior] = ["safe-bo", "queueing"].map(|strategy| {
        let mut worker = Worker::new(strategy, 4000, |busy| 40.0 / (1.0 - busy));
        worker.noise = 0.01;
        worker.run(100, 1000.0)
    });
    assert!(learned == 0 && prior > 20, "{learned} and {prior}");
}

#[test]
fn only_the_worker_that_is_offered_more_than_it_can_do_gets_more() {
    let mut starved = Worker::new("safe-bo", 300, |_| 20.0);
    assert!(starved.limits(1, 1000.0)[0] > 1000);
    assert!(starved.run(20, 1000.0) <= 1 && starved.backlog == 0.0);
    let limits = Worker::new("safe-bo", 300, |_| 20.0).limits(20, 300.0);
    assert_eq!(limits, [300; 20]);
}

#[test]
fn a_worker_that_drops_what_it_cannot_do_gets_more() {
    let dropping = pipeline("p", 1000.0, 900.0, (300, 300.0, 0.0));
    assert!(tuner("safe-bo").tune(&request(4000, vec![dropping])).unwrap().limits[0].millicores >= 450);
}

#[test]
fn limits_settle_under_noise_after_a_slow_warm_up() {
    let mut worker = Worker::new("safe-bo", 1000, |busy| 3.0 / (1.0 - busy));
    worker.noise = 0.1;
    for interval in 0..20 {
        worker.cost_ms = 1.5 - f64::from(interval) / 38.0;
        worker.run(1, 500.0);
    }
    assert!(worker.run(80, 500.0) <= 1);
    let limits = worker.limits(100, 500.0);
    assert!(limits.windows(2).filter(|pair| pair[0] != pair[1]).count() <= 5, "{limits:?}");
    assert!((555..=640).contains(&worker.limit), "{limits:?}");
}

#[test]
fn a_slow_first_interval_is_soon_forgotten() {
    let mut worker = Worker::new("safe-bo", 4000, |_| 3000.0);
    worker.run(1, 500.0);
    worker.latency_ms = |busy| 3.0 / (1.0 - busy);
    assert!(worker.run(15, 500.0) == 0 && worker.limit < 620, "{}", worker.limit);
}

#[test]
fn it_stays_ahead_of_a_load_that_keeps_rising() {
    let mut worker = Worker::new("safe-bo", 400, |busy| 3.0 / (1.0 - busy));
    let late: usize = (0..60).map(|interval| worker.run(1, 300.0 * 1.04f64.powi(interval))).sum();
    assert!(late <= 1 && worker.limit < 3600, "{late} late, at {}", worker.limit);
}

#[test]
fn what_it_learned_gives_way_when_costs_change() {
    let mut worker = Worker::new("safe-bo", 1000, |busy| 3.0 / (1.0 - busy));
    worker.noise = 0.01;
    worker.run(200, 500.0);
    let lean = worker.limit;
    (worker.cost_ms, worker.latency_ms) = (2.0, |busy| 100.0 + 20.0 / (1.0 - busy));
    assert!(worker.run(10, 500.0) <= 4);
    assert!(worker.run(100, 500.0) <= 1 && (1250..1500).contains(&worker.limit), "{}", worker.limit);
    (worker.cost_ms, worker.latency_ms) = (1.0, |busy| 3.0 / (1.0 - busy));
    assert!(worker.run(100, 500.0) == 0 && worker.limit < lean + 30, "{} after {lean}", worker.limit);
}

#[test]
fn a_slow_link_is_told_from_a_want_of_cpu() {
    let mut worker = Worker::new("safe-bo", 1000, |busy| 3.0 / (1.0 - busy));
    worker.run(30, 300.0);
    worker.latency_ms = |busy| 500.0 + 3.0 / (1.0 - busy);
    worker.run(6, 300.0);
    assert!(worker.obstacle() == Obstacle::NotCpu && worker.limit <= 500, "{:?}", worker.answer);
    worker.latency_ms = |busy| 3.0 / (1.0 - busy);
    assert_eq!((worker.run(30, 300.0), worker.obstacle()), (0, Obstacle::Unspecified));

    // Late at a third of its limit, as with bursts, and still helped by more.
    let mut bursty = Worker::new("safe-bo", 900, |busy| 900.0 * busy);
    bursty.run(6, 300.0);
    assert!(bursty.run(50, 300.0) <= 2 && bursty.obstacle() == Obstacle::Unspecified, "{:?}", bursty.answer);
}

#[test]
fn a_hiccup_of_the_link_costs_nothing_that_was_learned() {
    let mut worker = Worker::new("safe-bo", 1000, |busy| 3.0 / (1.0 - busy));
    let learned = *worker.limits(100, 300.0).last().unwrap();
    let mut hiccup = pipeline("p", 300.0, 900.0, (600, 300.0, 0.0));
    hiccup.workers[0].throttled_share = Some(0.0);
    let answer = worker.tuner.tune(&request(4000, vec![hiccup])).unwrap();
    assert_eq!(answer.diagnoses[0].obstacle(), Obstacle::NotCpu);
    worker.limit = answer.limits[0].millicores;
    assert!(worker.limits(1, 300.0)[0].abs_diff(learned) < 10, "{learned}: {:?}", worker.answer);
}

#[test]
fn idle_rare_and_uncounted_loads_are_cut_too_and_no_limit_means_the_node() {
    for (offered, p95_ms, used, first, expected) in [
        (0.0, 0.0, 1.0, 1000, 20..=20),
        (0.1, 1.0, 10.0, 1000, 20..=40),
        (100.0, 5.0, 19.0, 1000, 20..=45),
        (0.0, 40.0, 300.0, 1000, 301..=600),
        (500.0, 40.0, 300.0, 0, 301..=600),
    ] {
        let (tuner, mut limit) = (tuner("safe-bo"), first);
        for _ in 0..30 {
            let measured = pipeline("p", offered, p95_ms, (limit, used, 0.0));
            limit = tuner.tune(&request(4000, vec![measured])).unwrap().limits[0].millicores;
            assert!(f64::from(limit) > used);
        }
        assert!(expected.contains(&limit), "{limit}m at {offered} events/s");
    }
}

#[test]
fn a_tiny_loan_brings_a_tiny_raise() {
    let mut worker = Worker::new("safe-bo", 480, |busy| 70.0 / (1.0 - busy));
    worker.noise = 0.02;
    let before = *worker.limits(60, 288.0).last().unwrap();
    let mut borrowed = pipeline("p", 288.0, 170.0, (before + 1, 288.0, 0.0));
    (borrowed.workers[0].assigned_millicores, borrowed.workers[0].lent_millicores) =
        (Some(before), Some(1.0));
    let after = worker.tuner.tune(&request(4000, vec![borrowed])).unwrap().limits[0].millicores;
    assert!((before + 1..before + 15).contains(&after), "{before} to {after}");
}

#[test]
fn a_pipeline_that_waits_is_not_forecast_to_be_on_time() {
    let tuner = tuner("safe-bo");
    for interval in 1..10 {
        let mut waiting =
            pipeline("p", 60.0, 1000.0 * f64::from(interval), (550, 20.0, 600.0 * f64::from(interval)));
        waiting.workers[0].throttled_share = Some(0.0);
        assert!(!tuner.tune(&request(4000, vec![waiting])).unwrap().limits[0].reason.contains("on time"));
        assert!(
            super::model(&tuner, "p")
                .forecasts
                .iter()
                .all(|own| own.chance_late == 1.0 && own.p95_ms.is_none())
        );
    }
}

#[test]
fn a_trial_that_the_node_had_no_room_for_proves_nothing() {
    let tuner = tuner("safe-bo");
    for _ in 0..10 {
        let answer =
            tuner.tune(&request(1000, vec![pipeline("p", 600.0, 230.0, (1000, 600.0, 0.0))])).unwrap();
        assert_ne!(answer.diagnoses[0].obstacle(), Obstacle::NotCpu);
    }
}

#[test]
fn a_shortage_names_its_cause() {
    let mut overloaded = Worker::new("safe-bo", 1000, |_| 20.0);
    overloaded.run(3, 6000.0);
    assert_eq!(overloaded.obstacle(), Obstacle::MaxMillicores);
    let answer = tuner("safe-bo")
        .tune(&request(500, vec![pipeline("p", 900.0, 900.0, (500, 500.0, 4000.0))]))
        .unwrap();
    assert_eq!(answer.diagnoses[0].obstacle(), Obstacle::NodeFull);
}
