//! Tests of pipelines with `for_each`.
use weir_model::{
    files::Document,
    pipeline::{template::*, validate},
};
use weir_operators::CATALOG;
use weir_proto::v1 as pb;

const TEMPLATE: &str = r#"name: v
for_each: {type: factory}
allow: ["${site}", {region: eu, tier: cloud}]
operators:
  - {name: in, kind: file-source, pin: {role: plc}, config: {path: "${site}/$${site}${HOME}", rate: "${labels.rate}"}}
  - {name: total, kind: running-count, fleet_wide: true, config: {key: k}}
  - {name: out, kind: file-sink, fleet_wide: true, config: {path: out}}
streams: [{from: in, to: total}, {from: total, to: out}]
"#;

fn read(text: &str) -> Result<pb::Pipeline, String> {
    Document::parse("v.yaml", text).unwrap().pipeline(CATALOG).map_err(|error| error.to_string())
}

fn at_lyon(text: &str, rate: Option<&str>) -> Result<pb::Pipeline, String> {
    let labels = rate.iter().map(|rate| ("rate".to_owned(), rate.to_string())).collect();
    instance(&read(text).unwrap(), "lyon", &labels, CATALOG).map_err(|problems| problems.to_string())
}

#[test]
fn a_template_splits_into_parts_that_are_valid_alone() {
    let (instance, shared) =
        (at_lyon(TEMPLATE, Some("50")).unwrap(), fleet_wide(&read(TEMPLATE).unwrap()).unwrap());
    assert_eq!(validate(&instance, CATALOG).unwrap().configs[0].path(), Some("lyon/${site}${HOME}"));
    assert_eq!((&*instance.name, &*instance.operators[0].pin), ("v@lyon", "role=plc"));
    assert_eq!(instance.allow, ["lyon", "region=eu,tier=cloud"]);
    assert_eq!(validate(&shared, CATALOG).unwrap().graph.names, ["total", "out"]);
    assert_eq!((&*shared.name, &shared.allow[..]), ("v", &instance.allow[1..]));
    assert_eq!((crossings(&instance).len(), crossings(&instance)), (1, crossings(&shared)));
    assert!(check(&instance, CATALOG).is_err(), "a user cannot apply a part");
}

#[test]
fn a_label_that_is_missing_or_unfit_is_named_with_its_site() {
    assert!(
        at_lyon(TEMPLATE, None).unwrap_err().contains("operators[0].config.rate: lyon has no label `rate`")
    );
    assert!(at_lyon(TEMPLATE, Some("fast")).unwrap_err().contains("config.rate: at lyon: "));
    let by_label = TEMPLATE.replace(r#"["${site}","#, r#"["${labels.rate}","#);
    assert!(at_lyon(&by_label, Some("a=b")).unwrap_err().contains("names no place"));
}

#[test]
fn what_no_site_could_put_right_is_found_without_a_fleet() {
    for (old, new, words) in [
        ("${labels.rate}", "${site.rate}", "is neither"),
        ("${labels.rate}", "${labels.rate", "has no `}`"),
        ("rate: ", "rat: ", "unknown key `rat`"),
        ("path: out", "path: '${site}'", "has no site"),
        ("file-sink, fleet_wide: true", "file-sink", "cannot feed"),
        (", {region: eu, tier: cloud}", "", "does not say where `total` may run"),
        ("for_each: {type: factory}", "rollout: {batch: 2}", "only a pipeline with `for_each`"),
        ("name: v", "name: v\nrollout: {batch: 0}", "from 1"),
        ("{role: plc}", "{}", "selects nothing"),
    ] {
        let error = read(&TEMPLATE.replace(old, new)).unwrap_err();
        assert!(error.contains(words), "{new}: {error}");
    }
}
