//! Keeps a node's limits within its capacity.

use weir_model::pipeline::{LEAST_MILLICORES, fit_to_capacity};

/// What a worker asks for, in rising totals. Everyone's lower tier is served before anyone's higher.
#[derive(Clone, prost::Message)]
pub(crate) struct Claim {
    /// What it cannot do without.
    #[prost(uint32, tag = "1")]
    pub essential: u32,
    #[prost(uint32, tag = "2")]
    pub prudent: u32,
    #[prost(uint32, tag = "3")]
    pub wanted: u32,
    #[prost(string, tag = "4")]
    pub reason: String,
}

impl Claim {
    pub fn whole(millicores: u32, reason: String) -> Claim {
        Claim { essential: millicores, prudent: millicores, wanted: millicores, reason }
    }

    /// Served only after the others.
    pub fn yielding(millicores: u32, reason: String) -> Claim {
        Claim { essential: LEAST_MILLICORES, prudent: LEAST_MILLICORES, ..Claim::whole(millicores, reason) }
    }
}

/// The lower tiers are shared so that a greedy worker cannot starve a modest one, and the last in proportion.
pub(crate) fn share_out(claims: &[&Claim], capacity: u32) -> Vec<u32> {
    type Tier = (fn(&Claim) -> u32, fn(&[u32], u32) -> Vec<u32>);
    let tiers: [Tier; 3] = [
        (|claim| claim.essential, fit_to_capacity),
        (|claim| claim.prudent, fit_to_capacity),
        (|claim| claim.wanted, in_proportion),
    ];
    let mut granted = vec![0; claims.len()];
    for (total, share) in tiers {
        let lacking: Vec<u32> = claims
            .iter()
            .zip(&granted)
            .map(|(claim, granted)| total(claim).saturating_sub(*granted))
            .collect();
        let more = share(&lacking, capacity - granted.iter().sum::<u32>());
        granted.iter_mut().zip(more).for_each(|(granted, more)| *granted += more);
    }
    granted
}

fn in_proportion(wanted: &[u32], capacity: u32) -> Vec<u32> {
    let total: u64 = wanted.iter().copied().map(u64::from).sum();
    wanted
        .iter()
        .map(|wanted| (u64::from(*wanted) * total.min(capacity.into()) / total.max(1)) as u32)
        .collect()
}
