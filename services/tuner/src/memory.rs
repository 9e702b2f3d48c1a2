//! What the tuner remembers of one pipeline, and which strategy it asks.

use weir_proto::v1::{self as pb, Strategy};

use crate::{
    baselines,
    proposal::{Measured, Proposal, assigned, capacity::Claim},
    safe::Safe,
    vrebalance::VRebalance,
};

/// This and all that it holds are a stored format.
#[derive(Clone, prost::Message)]
pub(crate) struct Memory {
    #[prost(message, required, tag = "1")]
    pub tuning: pb::Tuning,
    /// The number of the call that last used it.
    #[prost(uint64, tag = "2")]
    pub call: u64,
    #[prost(message, optional, tag = "3")]
    safe: Option<Safe>,
    #[prost(message, optional, tag = "4")]
    vrebalance: Option<VRebalance>,
    #[prost(message, optional, tag = "5")]
    usage: Option<baselines::Usage>,
    /// For so many more intervals, limits are not cut, and raised only if it is late.
    #[prost(uint32, tag = "6")]
    holding: u32,
    #[prost(message, optional, tag = "7")]
    autothrottle: Option<crate::autothrottle::Autothrottle>,
}

impl Memory {
    pub fn new(tuning: pb::Tuning, holding: u32) -> Memory {
        Memory { tuning, holding, ..Memory::default() }
    }

    pub fn portray(
        &self,
        measured: &Measured,
        demands: &[f64],
        limits: &[Vec<u32>],
        model: &mut pb::TunerModel,
    ) {
        let learns = self.tuning.strategy() != Strategy::Queueing;
        self.safe.iter().for_each(|safe| safe.portray(measured, demands, learns, limits, model));
    }

    pub fn propose(&mut self, measured: &Measured) -> Proposal {
        let plain = |claims| Proposal { claims, ..Proposal::default() };
        let pb::Tuning { millicores, .. } = self.tuning;
        let mut proposal = match self.tuning.strategy() {
            Strategy::Unspecified | Strategy::SafeBo => {
                self.safe.get_or_insert_default().propose(measured, true)
            }
            Strategy::Queueing => self.safe.get_or_insert_default().propose(measured, false),
            Strategy::Vrebalance => {
                plain(self.vrebalance.get_or_insert_default().propose(measured, self.tuning.acquisition()))
            }
            Strategy::Autothrottle => plain(self.autothrottle.get_or_insert_default().propose(measured)),
            Strategy::Static => plain(baselines::fixed(measured, millicores)),
            Strategy::HillClimb => plain(baselines::hill_climb(measured, millicores)),
            Strategy::UsagePercentile => plain(self.usage.get_or_insert_default().propose(measured)),
        };
        if let Some(left) = self.holding.checked_sub(1) {
            self.holding = left;
            for (claim, worker) in proposal.claims.iter_mut().zip(&measured.pipeline.workers) {
                if claim.wanted < assigned(worker) || !measured.late() {
                    let reason = "the limit holds while a lost model is learned again".to_owned();
                    *claim = Claim::whole(measured.limit(assigned(worker).into()), reason);
                }
            }
        }
        proposal
    }
}
