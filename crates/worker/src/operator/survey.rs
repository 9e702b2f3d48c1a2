//! Paces the work that goes over all of an operator's inputs, so that an event costs no more when there are many.

use weir_operators::api::clock::{MILLISECOND, Nanos};

/// With so few inputs, every turn can go over them.
const FEW_INPUTS: usize = 16;
/// Going over an input takes about a thousandth of this.
const WAIT_PER_INPUT: Nanos = MILLISECOND / 10;
const LONGEST_WAIT: Nanos = 250 * MILLISECOND;

#[derive(Default)]
pub struct Survey {
    next_at: Nanos,
    /// The last turn went by the results of an earlier survey.
    pub is_skipped: bool,
    /// The last turn made one of the surveys that are paced, so its results must not be passed over.
    pub is_rare: bool,
}

impl Survey {
    pub fn begin_turn(&mut self, inputs: usize, now: Nanos) {
        self.is_skipped = inputs > FEW_INPUTS && now < self.next_at;
        self.is_rare = inputs > FEW_INPUTS && !self.is_skipped;
        if !self.is_skipped {
            self.next_at = now + (inputs as Nanos * WAIT_PER_INPUT).min(LONGEST_WAIT);
        }
    }

    /// A turn without a survey is always followed by one with, so that nothing stays out of date.
    pub fn wake_at(&self) -> Option<Nanos> {
        self.is_skipped.then_some(self.next_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_inputs_are_surveyed_now_and_then_and_always_after_the_last_turn() {
        let mut survey = Survey::default();
        let mut turn = |inputs, millis: Nanos| {
            survey.begin_turn(inputs, millis * MILLISECOND);
            survey.wake_at().map(|at| at / MILLISECOND)
        };
        assert_eq!(
            [0, 1, 99, 100, 101].map(|at| turn(1000, at)),
            [None, Some(100), Some(100), None, Some(200)]
        );
        assert_eq!([102, 102].map(|at| turn(FEW_INPUTS, at)), [None, None]);
        let mut is_rare =
            |inputs, millis: Nanos| (survey.begin_turn(inputs, millis * MILLISECOND), survey.is_rare).1;
        assert_eq!([is_rare(1000, 200), is_rare(1000, 201), is_rare(1, 400)], [true, false, false]);
    }
}
