//! Paces what follows an operator's turn: its status, its levels and its need of a checkpoint. For a turn that
//! handles one event, looking at all that would cost as much as the work.

use weir_operators::api::clock::{MILLISECOND, Nanos};

const INTERVAL: Nanos = 50 * MILLISECOND;

#[derive(Default)]
pub struct Bookkeeping {
    next_at: Nanos,
    is_owed: bool,
}

impl Bookkeeping {
    /// Returns whether to keep the books after this turn. Only a routine turn may put that off.
    pub fn is_due(&mut self, is_routine: bool, now: Nanos) -> bool {
        self.is_owed = is_routine && now < self.next_at;
        if !self.is_owed {
            self.next_at = now + INTERVAL;
        }
        !self.is_owed
    }

    /// What was put off is done by this time. It lies one interval further, so that a steady flow of events
    /// gets there first and needs no extra wake-up.
    pub fn wake_at(&self) -> Option<Nanos> {
        self.is_owed.then_some(self.next_at + INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_routine_turns_put_it_off_and_the_last_of_them_is_made_up_for() {
        let mut books = Bookkeeping::default();
        let mut turn = |is_routine, millis: Nanos| {
            let is_due = books.is_due(is_routine, millis * MILLISECOND);
            (is_due, books.wake_at().map(|at| at / MILLISECOND))
        };
        assert_eq!([turn(true, 0), turn(true, 49)], [(true, None), (false, Some(100))]);
        assert_eq!([turn(true, 50), turn(false, 51)], [(true, None); 2]);
        assert_eq!([turn(true, 100), turn(true, 151)], [(false, Some(151)), (true, None)]);
    }
}
