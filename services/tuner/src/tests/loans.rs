use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_proto::v1 as pb;

use super::gateway::{pipeline, request, tuner};
use crate::Tuner;

/// A worker that needs 500m, give or take 10%, and answers in 10 ms.
struct Borrower {
    tuner: Tuner,
    limit: u32,
    slo_ms: f64,
    lendable: Option<f64>,
    lent: f64,
    random: ChaCha8Rng,
}

impl Borrower {
    fn new(slo_ms: f64, lendable: Option<f64>) -> Borrower {
        Borrower {
            tuner: tuner("safe-bo"),
            limit: 1000,
            slo_ms,
            lendable,
            lent: 0.0,
            random: ChaCha8Rng::seed_from_u64(1),
        }
    }

    /// Returns whether its next limit counts on loans.
    fn step(&mut self, p95_ms: f64) -> bool {
        let load = 500.0 * self.random.random_range(0.9..1.1);
        let mut measured = pb::TunePipeline {
            slo_p95_ms: self.slo_ms,
            ..pipeline("p", load, p95_ms, (self.limit, load, 0.0))
        };
        measured.workers[0].lendable_millicores = self.lendable;
        measured.workers[0].lent_millicores = Some(self.lent);
        let answer = self.tuner.tune(&request(4000, vec![measured])).unwrap();
        self.limit = answer.limits[0].millicores;
        answer.diagnoses[0].counts_on_loans
    }

    fn settle(&mut self) -> bool {
        (0..40).fold(false, |_, _| self.step(10.0))
    }
}

#[test]
fn less_is_reserved_only_where_a_loan_would_be_large_enough_and_come_in_time() {
    let settled = |slo_ms, lendable| {
        let mut worker = Borrower::new(slo_ms, lendable);
        (worker.settle(), worker.limit)
    };
    let (lean, alone) = (settled(300.0, Some(2000.0)), settled(300.0, None));
    assert!(lean.0 && (540..610).contains(&lean.1) && !alone.0 && alone.1 > lean.1, "{lean:?} {alone:?}");
    assert_eq!(settled(300.0, Some(300.0)), alone);
    let mut far = Borrower::new(1000.0, Some(2000.0));
    assert!((0..40).all(|_| !far.step(950.0)));
    assert_eq!(settled(200.0, Some(2000.0)), settled(200.0, None));
}

#[test]
fn a_worker_that_keeps_borrowing_gets_room_of_its_own_for_longer_until_it_has_rested() {
    let mut worker = Borrower::new(300.0, Some(2000.0));
    for (rest, pause) in [(0, 30), (0, 60), (400, 30)] {
        assert!(worker.settle() && (0..rest).all(|_| worker.step(10.0)));
        worker.lent = 50.0;
        assert_eq!((0..20).take_while(|_| worker.step(10.0)).count(), 8);
        worker.lent = 0.0;
        assert_eq!((0..300).take_while(|_| !worker.step(10.0)).count(), pause - 1);
    }
}

#[test]
fn loans_that_come_too_late_are_not_counted_on_until_the_budget_has_grown_back() {
    let mut worker = Borrower::new(300.0, Some(2000.0));
    assert!(worker.settle() && !worker.step(400.0) && worker.step(10.0));
    assert!(!worker.step(400.0));
    let wary = (0..300).take_while(|_| !worker.step(10.0)).count();
    assert!((190..200).contains(&wary), "{wary}");
}
