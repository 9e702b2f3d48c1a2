//! Bounds how fast Weir moves operators of its own accord, across the fleet.

#[derive(Clone, Debug)]
pub struct MoveBudget {
    pub per_minute: u32,
    /// This counts recent moves, and falls by `per_minute` each minute.
    spent: f64,
    spent_at: f64,
}

impl MoveBudget {
    pub fn new(per_minute: u32) -> MoveBudget {
        MoveBudget { per_minute, spent: 0.0, spent_at: 0.0 }
    }

    fn spent(&self, now: f64) -> f64 {
        (self.spent - (now - self.spent_at) * f64::from(self.per_minute) / 60.0).max(0.0)
    }

    /// A decision is not split,
    /// so one that is larger than the budget goes ahead when the whole budget is free.
    pub fn allows(&self, moves: usize, now: f64) -> bool {
        let most = f64::from(self.per_minute);
        self.spent(now) + most.min(moves as f64) <= most
    }

    pub fn spend(&mut self, moves: usize, now: f64) {
        (self.spent, self.spent_at) = (self.spent(now) + moves as f64, now);
    }
}
