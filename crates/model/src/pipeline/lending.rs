//! Lends CPU, between the tuner's intervals, to workers whose limits endanger their objectives. The agent
//! lends unassigned CPU first, and then what other workers leave unused.

use std::collections::BTreeMap;

use weir_proto::v1 as pb;

use super::{bounds, fit_to_capacity, fit_to_quotas, may_borrow, team};

/// An event that has used this share of its objective before it is handled is in danger.
pub const DANGER: f64 = 0.4;
/// A worker that is under strain reports it this often.
pub const STRAIN_REPORT_SECONDS: f64 = 0.05;
/// A loan ends when its worker has not needed it for this long.
const TERM_SECONDS: f64 = 1.0;
/// Each call for help doubles a worker's limit, and raises it by this much at least.
const LEAST_RAISE_MILLICORES: u32 = 100;

/// A worker keeps twice what it uses, and enough to wake up and ask for the rest.
const LEAST_KEPT_MILLICORES: u32 = 30;
/// A worker may have this much while it starts.
const START_MILLICORES: u32 = 300;

/// A lender manages one node's loans. Times are seconds on any monotonic clock.
#[derive(Clone, Debug, Default)]
pub struct Lender {
    spare_millicores: u32,
    /// The key is the deployment's uid.
    accounts: BTreeMap<String, Account>,
    /// Each deployment whose team has a quota here maps to that team, and to what its limits leave of the quota.
    quotas: BTreeMap<String, (String, u32)>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    assigned: u32,
    most_lent: u32,
    asked: u32,
    lent: u32,
    ends_at: f64,
    /// If `gives` is set, others may borrow the worker's unused limit. `given` is how much they have.
    gives: bool,
    used: Option<u32>,
    given: u32,
}

impl Lender {
    /// Takes in the workers' limits. Limits come before loans, which shrink to what is left.
    pub fn assign<'a>(
        &mut self,
        node: &str,
        capacity: u32,
        deployments: impl Iterator<Item = &'a pb::Deployment>,
    ) {
        let mut before = std::mem::take(&mut self.accounts);
        self.spare_millicores = capacity;
        let (mut left, mut teams) = (BTreeMap::new(), Vec::new());
        for deployment in deployments {
            let Some(&assigned) = deployment.limits_millicores.get(node) else { continue };
            if let Some((quota, pipeline)) =
                deployment.quota_millicores.get(node).zip(deployment.pipeline.as_ref())
            {
                let left = left.entry(team(pipeline)).or_insert(*quota);
                *left = left.saturating_sub(assigned);
                teams.push((&deployment.uid, team(pipeline)));
            }
            let borrower = deployment.pipeline.as_ref().filter(|pipeline| may_borrow(pipeline));
            let most_lent = borrower.map_or(0, |pipeline| bounds(pipeline).end().saturating_sub(assigned));
            // A minimum limit that the user has set is a promise, so none of it is lent.
            let gives =
                borrower.is_some_and(|own| own.cpu_limit.is_none_or(|limit| limit.min_millicores.is_none()));
            let old = before.remove(&deployment.uid).unwrap_or_default();
            // A raised limit takes the place of that much of a loan.
            let asked = old.asked.saturating_sub(assigned.saturating_sub(old.assigned)).min(most_lent);
            self.accounts
                .insert(deployment.uid.clone(), Account { assigned, most_lent, asked, gives, ..old });
            self.spare_millicores = self.spare_millicores.saturating_sub(assigned);
        }
        self.quotas =
            teams.into_iter().map(|(uid, team)| (uid.clone(), (team.to_owned(), left[team]))).collect();
        self.share_out();
    }

    /// Extends a worker's loan, and seeks more CPU if it is `starved`. Returns true if a loan changed.
    pub fn on_strain(&mut self, uid: &str, starved: bool, now: f64) -> bool {
        let Some(account) = self.accounts.get_mut(uid) else { return false };
        account.ends_at = now + TERM_SECONDS;
        if starved && account.given > 0 {
            account.used = None;
        } else if starved {
            let raise = account.assigned.saturating_add(account.lent).max(LEAST_RAISE_MILLICORES);
            account.asked = account.lent.saturating_add(raise).min(account.most_lent);
        }
        starved && self.share_out()
    }

    /// Lends a worker that is throttled while it starts enough to do so quickly. Returns true if a loan changed.
    pub fn on_start(&mut self, uid: &str, now: f64) -> bool {
        let Some(account) = self.accounts.get_mut(uid).filter(|own| own.assigned < START_MILLICORES) else {
            return false;
        };
        account.asked = account.asked.max(START_MILLICORES - account.assigned).min(account.most_lent);
        account.ends_at = now + TERM_SECONDS;
        self.share_out()
    }

    /// Records a sample of a worker's CPU use. Returns true if any loan changed.
    pub fn on_use(&mut self, uid: &str, millicores: u32) -> bool {
        self.accounts.get_mut(uid).into_iter().for_each(|account| account.used = Some(millicores));
        self.accounts.values().any(|account| account.asked > 0) && self.share_out()
    }

    /// Returns how much of a worker's own limit is lent to others.
    pub fn given(&self, uid: &str) -> u32 {
        self.accounts.get(uid).map_or(0, |account| account.given)
    }

    /// Ends the loans that have expired. Returns true if any loan changed.
    pub fn end_loans(&mut self, now: f64) -> bool {
        self.accounts
            .values_mut()
            .filter(|account| account.ends_at <= now)
            .for_each(|account| account.asked = 0);
        self.share_out()
    }

    /// Returns a worker's loan in millicores, and the time at which it ends unless it is needed again.
    pub fn loan(&self, uid: &str) -> Option<(u32, f64)> {
        self.accounts
            .get(uid)
            .filter(|account| account.lent > 0)
            .map(|account| (account.lent, account.ends_at))
    }

    fn share_out(&mut self) -> bool {
        let quota = |uid: &String| self.quotas.get(uid).map(|(team, left)| (team.as_str(), *left));
        let teams: Vec<_> = self.accounts.keys().map(quota).collect();
        let asked = fit_to_quotas(self.accounts.values().map(|account| account.asked).collect(), &teams);
        let unused = |account: &Account| {
            let used = account.used.filter(|_| account.gives && account.asked == 0);
            used.map_or(0, |used| {
                account.assigned.saturating_sub(used.saturating_mul(2).max(LEAST_KEPT_MILLICORES))
            })
        };
        let unused: Vec<u32> = self.accounts.values().map(unused).collect();
        let loans = fit_to_capacity(
            &asked,
            unused.iter().fold(self.spare_millicores, |sum, own| sum.saturating_add(*own)),
        );
        let gifts = fit_to_capacity(&unused, loans.iter().sum::<u32>().saturating_sub(self.spare_millicores));
        self.accounts.values_mut().zip(loans.into_iter().zip(gifts)).fold(false, |changed, (account, new)| {
            let old = (account.lent, account.given);
            (account.lent, account.given) = new;
            changed || old != new
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deployment(uid: &str, limit: u32, lend: Option<bool>) -> pb::Deployment {
        let cpu_limit = Some(pb::CpuLimit { lend, ..Default::default() });
        pb::Deployment {
            uid: uid.into(),
            pipeline: Some(pb::Pipeline { cpu_limit, ..Default::default() }),
            limits_millicores: [("gw".into(), limit)].into(),
            ..Default::default()
        }
    }

    #[test]
    fn loans_grow_into_what_is_unassigned_and_give_way_and_end() {
        let mut lender = Lender::default();
        let mut all =
            [deployment("a", 150, None), deployment("b", 300, None), deployment("c", 550, Some(false))];
        lender.assign("gw", 2000, all.iter());
        let lent = |lender: &Lender| ["a", "b", "c"].map(|uid| lender.loan(uid).map_or(0, |(lent, _)| lent));
        let growth = [0.0, 0.1, 0.2].map(|now| (lender.on_strain("a", true, now), lent(&lender)[0]).1);
        assert_eq!(growth, [150, 450, 1000]);
        lender.on_strain("b", true, 0.5);
        assert!(!lender.on_strain("c", true, 0.5));
        assert_eq!(lent(&lender), [700, 300, 0]);

        all[2] = deployment("c", 1150, Some(false));
        lender.assign("gw", 2000, all.iter());
        assert_eq!(lent(&lender), [200, 200, 0]);
        lender.on_strain("b", false, 1.0);
        assert!(lender.end_loans(1.9) && lent(&lender) == [0, 300, 0]);
        assert!(lender.end_loans(2.0) && lent(&lender) == [0; 3]);
    }

    #[test]
    fn a_team_s_limits_and_loans_stay_within_its_quota() {
        let mut all = [deployment("a", 100, None), deployment("b", 200, None), deployment("c", 100, None)];
        all[..2].iter_mut().for_each(|own| own.quota_millicores = [("gw".into(), 500)].into());
        let mut lender = Lender::default();
        lender.assign("gw", 4000, all.iter());
        (0..3).for_each(|_| ["a", "b", "c"].into_iter().for_each(|uid| _ = lender.on_strain(uid, true, 0.0)));
        assert_eq!(["a", "b", "c"].map(|uid| lender.loan(uid).unwrap().0), [100, 100, 700]);
    }

    #[test]
    fn what_idle_workers_leave_unused_goes_to_a_late_one_until_they_need_it() {
        let (mut lender, idle) = (Lender::default(), ["a", "b", "c", "d", "e"]);
        let mut all: Vec<_> = idle
            .iter()
            .map(|uid| deployment(uid, 150, None))
            .chain([deployment("busy", 250, None)])
            .collect();
        all[4].pipeline.as_mut().unwrap().cpu_limit =
            Some(pb::CpuLimit { min_millicores: Some(150), ..Default::default() });
        lender.assign("gw", 1000, all.iter());
        idle.into_iter().for_each(|uid| _ = lender.on_use(uid, 2));
        let loans =
            |lender: &Lender| (lender.loan("busy").unwrap_or_default().0, idle.map(|uid| lender.given(uid)));
        assert_eq!(loans(&lender), (0, [0; 5]));
        lender.on_strain("busy", true, 0.0);
        lender.on_strain("busy", true, 0.1);
        assert_eq!(loans(&lender), (480, [120, 120, 120, 120, 0]));
        assert!(lender.on_strain("a", true, 0.2) && lender.on_use("b", 60));
        assert_eq!(loans(&lender), (270, [0, 30, 120, 120, 0]));
        assert!(lender.end_loans(9.0) && loans(&lender) == (0, [0; 5]));
    }
}
