//! Tests how far grants reach, and the limits on tokens.

use weir_operators::CATALOG;
use weir_proto::v1::Right;

use super::{
    fleets::{TEMPLATE, declare, factories, parse, run},
    *,
};
use crate::{
    membership::roster,
    rights::{Rights, tokens},
    rollout::instances::ExpandedRevision,
};

#[test]
fn a_site_s_admin_has_no_right_over_a_template_that_so_far_runs_only_there() {
    let sites = [("site".to_owned(), "f00".to_owned())].into();
    let local = Rights(vec![pb::Grant { right: Right::Admin.into(), sites, ..Default::default() }]);
    for (within, is_its_own) in [("", false), ("within: {site: f00}", true)] {
        let text = TEMPLATE.replace("fleet_wide: true, allow: cloud-eu, ", "") + within;
        let (mut state, pipeline) = (factories(3), parse(&text));
        declare(&mut state, pb::ApplyRequest { pipelines: vec![pipeline.clone()], ..Default::default() })
            .unwrap();
        let instances = ExpandedRevision::of(&pipeline, &roster::sites(&state), CATALOG);
        run(&mut state, instances.get(&"v@f00".into()).unwrap(), 1);
        assert!(local.over_pipeline(Right::Admin, &state, &"v@f00".into()));
        assert_eq!(local.over_pipeline(Right::Admin, &state, &"v".into()), is_its_own);
    }
}

#[test]
fn one_maker_s_tokens_crowd_out_neither_another_s_nor_revoked_certificates() {
    let mut state = fleet();
    let create = |state: &mut State, maker: &str, number: usize| {
        let grant = Rights::all().0.pop();
        let request = pb::CreateTokenRequest { name: "ci".into(), grant, ..Default::default() };
        tokens::create(state, request, &format!("{number:064}"), (maker, &Rights::all()), 0).is_ok()
    };
    assert_eq!((0..600).filter(|number| create(&mut state, "a", *number)).count(), 500);
    assert!(create(&mut state, "b", 600));
    let mut backup = (*state.access).clone();
    assert_eq!(tokens::revoke(&mut state, |token| token.created_by == "a", 0).len(), 500);
    assert_eq!(state.access.revoked_keys(), [""; 0]);
    tokens::keep_revoked(&mut backup, state.access.revoked_tokens.clone().into_iter());
    assert_eq!(Vec::from_iter(backup.tokens.values().map(|token| &token.created_by)), ["b"]);
}
