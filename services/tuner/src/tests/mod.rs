mod gateway;
mod loans;
mod published;
mod safe;
mod seasons;

use proptest::prelude::*;
use weir_proto::v1 as pb;

use crate::store::Store;
use gateway::{Worker, pipeline, request, tuner};

const STRATEGIES: [&str; 7] = [
    "safe-bo",
    "queueing",
    "vrebalance",
    "static:4000",
    "hill-climb:200",
    "usage-percentile",
    "autothrottle",
];

#[test]
fn capacity_beats_demand_and_the_floor() {
    let limits = |capacity| {
        let pipelines = vec![
            pipeline("big", 900.0, 900.0, (500, 500.0, 4000.0)),
            pipeline("small", 10.0, 5.0, (150, 10.0, 0.0)),
        ];
        let response = tuner("safe-bo").tune(&request(capacity, pipelines)).unwrap();
        response.limits.iter().map(|limit| limit.millicores).collect::<Vec<_>>()
    };
    assert!(matches!(limits(600)[..], [big, small @ 20..100] if big + small == 600), "{:?}", limits(600));
    assert_eq!(limits(30), [15, 15]);
}

#[test]
fn autothrottle_grows_with_throttling_and_takes_back_a_cut_that_went_too_far() {
    let tuner = tuner("autothrottle");
    let next = |limit, throttled| {
        let mut measured = pipeline("p", 100.0, 20.0, (limit, 200.0, 0.0));
        measured.workers[0].throttled_share = Some(throttled);
        tuner.tune(&request(4000, vec![measured])).unwrap().limits[0].millicores
    };
    assert_eq!([next(1000, 0.0), next(500, 0.25), next(200, 0.25)], [500, 1500, 250]);
}

#[test]
fn unsound_figures_are_refused_by_field() {
    let problems = tuner("safe-bo")
        .tune(&request(1000, vec![pipeline("p", f64::NAN, 1.0, (1, -1.0, 0.0))]))
        .unwrap_err();
    let paths: Vec<&str> = problems.0.iter().map(|problem| problem.path.as_str()).collect();
    assert_eq!(paths, ["pipelines[0].events_per_second", "pipelines[0].workers[0].used_millicores"]);
}

fn model(tuner: &crate::Tuner, pipeline: &str) -> pb::TunerModel {
    tuner.model(&pb::GetModelRequest { pipeline: pipeline.into(), ..Default::default() }).unwrap()
}

#[test]
fn the_curve_holds_the_truth_and_is_surest_where_it_has_been() {
    let truth = |busy: f64| 9.0 / (1.0 - busy);
    let mut worker = Worker::new("safe-bo", 1000, truth);
    worker.noise = 0.03;
    worker.run(80, 500.0);
    let model = model(&worker.tuner, "p");
    let nearest = |limit: f64| model.curve.iter().find(|point| point.limit_millicores >= limit).unwrap();
    let (chosen, cliff) = (nearest(worker.limit.into()), nearest(0.0));
    assert!(
        (chosen.low_p95_ms..chosen.high_p95_ms)
            .contains(&truth(model.demand_millicores / chosen.limit_millicores)),
        "{chosen:?}"
    );
    assert!(cliff.high_p95_ms - cliff.low_p95_ms > 3.0 * (chosen.high_p95_ms - chosen.low_p95_ms));
    assert!(model.samples.len() > 3);
    for sample in &model.samples {
        assert!(
            (sample.p95_ms / truth(model.demand_millicores / sample.limit_millicores) - 1.0).abs() < 0.01
        );
    }
    let (answer, others) = model.forecasts.split_first().unwrap();
    assert_eq!(answer.limits_millicores["gw"], worker.limit);
    assert!(others.len() >= 2 && others.iter().all(|other| other.score > 0.97 * answer.score), "{others:?}");
    assert!(worker.tuner.model(&Default::default()).is_none());
}

fn figure() -> impl Strategy<Value = f64> {
    prop_oneof![Just(0.0), Just(1e-300), Just(1e18), 0.0..10.0, 0.0..5000.0, 0.0..5000.0]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn no_figures_break_a_node_s_capacity_or_the_model(
        capacity in 1..6000u32,
        intervals in prop::collection::vec((prop::array::uniform6(figure()), 0..5000u32), 1..12),
    ) {
        for strategy in STRATEGIES {
            let mut worker = Worker::new(strategy, 1000, |_| 20.0);
            for ([offered, p95_ms, used, backlog, slo, seconds], limit) in intervals.clone() {
                let mut wild = pipeline("p", offered, p95_ms, (limit, used, backlog));
                wild.slo_p95_ms = slo.max(1e-300);
                let others = [pipeline("q", 900.0, 900.0, (500, 500.0, 4000.0)), pipeline("r", 1.0, 1.0, (150, 1.0, 0.0))];
                let request = pb::TuneRequest { interval_seconds: seconds.max(1e-300), ..request(capacity, [&[wild][..], &others].concat()) };
                let pb::TuneResponse { limits, diagnoses, .. } = worker.tuner.tune(&request).unwrap();
                for (limit, diagnosis) in limits.iter().zip(diagnoses) {
                    let again = crate::replay(&model(&worker.tuner, &limit.pipeline).replay).unwrap();
                    prop_assert_eq!((again.limits, again.diagnoses), (vec![limit.clone()], vec![diagnosis]));
                }
                prop_assert!(limits.iter().map(|limit| limit.millicores).sum::<u32>() <= capacity);
            }
            if strategy == "safe-bo" {
                worker.run(150, 500.0);
                prop_assert!(worker.run(10, 500.0) == 0 && worker.limit < 1000, "{:?}", worker.answer);
            }
        }
    }
}

#[test]
fn a_restart_changes_nothing_and_after_damage_limits_hold() {
    for strategy in STRATEGIES {
        let directory = tempfile::tempdir().unwrap();
        let open =
            || Store::open(directory.path(), weir_model::pipeline::tuning::parse(strategy).unwrap()).unwrap();
        let [mut unbroken, mut restarted] =
            [(); 2].map(|()| Worker::new(strategy, 1000, |busy| 9.0 / (1.0 - busy)));
        (unbroken.noise, restarted.noise) = (0.05, 0.05);
        for _ in 0..10 {
            let store;
            (store, restarted.tuner) = open();
            assert_eq!(restarted.limits(3, 500.0), unbroken.limits(3, 500.0), "{strategy}");
            store.save(&restarted.tuner).unwrap();
        }

        let path = directory.path().join("tuner.state");
        let whole = std::fs::read(&path).unwrap();
        for kept in [0, 4, whole.len() / 2] {
            std::fs::write(&path, &whole[..kept]).unwrap();
            (restarted.tuner, restarted.limit, restarted.backlog) = (open().1, 900, 0.0);
            assert_eq!(restarted.limits(10, 500.0), [900; 10], "{strategy}");
            assert!(restarted.answer.warnings[0].contains("damaged"));
            assert_eq!(std::fs::read(path.with_extension("damaged")).unwrap(), whole[..kept]);
        }
    }
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("tuner.state");
    weir_mesh::sealed::write(&path, &[0x08, 2, 0x10, 7]).unwrap();
    let refusal = Store::open(directory.path(), pb::Tuning::default()).err().unwrap();
    assert!(refusal.to_string().contains("newer release") && path.exists());
}
