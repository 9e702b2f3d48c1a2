//! A pipeline with `for_each`, and its parts: an instance for each site, and its fleet-wide operators.

use std::collections::BTreeSet;

use weir_proto::v1 as pb;

pub use super::variables::has_variable;
use super::{
    validate,
    variables::{Variable, each_in_config, each_string, fill},
};
use crate::{
    ProblemKind,
    basics::{
        labels::{self, Labels},
        problem::Problems,
    },
    catalog::Catalog,
    pipeline,
};

/// This stand-in for a variable is valid as a name, a number or a part of a path.
pub(super) const EXAMPLE: &str = "1";

pub fn instance_name(pipeline: &str, site: &str) -> String {
    format!("{pipeline}@{site}")
}

/// Returns the name that frames use for an operator of another part.
pub fn far_name(pipeline: &str, operator: &str) -> String {
    format!("{pipeline}/{operator}")
}

/// Splits a [`far_name`] into its pipeline and its operator, or returns `None` for any other name.
pub fn split_far_name(name: &str) -> Option<(&str, &str)> {
    name.split_once('/')
}

pub fn crossings(pipeline: &pb::Pipeline) -> &[pb::Stream] {
    pipeline.part.as_ref().map_or(&[], |part| &part.crossings)
}

/// Finds an operator of the fleet-wide part `fed` that instances feed, and that `other` lacks.
pub fn entry_missing<'a>(fed: &'a pb::Pipeline, other: &pb::Pipeline) -> Option<&'a str> {
    let mut entries = crossings(fed).iter().map(|stream| stream.to.as_str());
    entries.find(|entry| other.operators.iter().all(|operator| operator.name != *entry))
}

/// Returns the name by which the sender of a stream or a crossing knows its receiver.
pub fn receiver(pipeline: &pb::Pipeline, stream: &pb::Stream) -> String {
    let far = pipeline.part.as_ref().filter(|part| part.crossings.contains(stream));
    far.map_or_else(|| stream.to.clone(), |part| far_name(&part.of, &stream.to))
}

/// Returns an instance's site, or `None` if the pipeline is not an instance.
pub fn site_of(pipeline: &pb::Pipeline) -> Option<&str> {
    pipeline.part.as_ref().map(|part| part.site.as_str()).filter(|site| !site.is_empty())
}

pub fn is_for(template: &pb::Pipeline, site_labels: &Labels) -> bool {
    let has = |(key, value): (&String, &String)| site_labels.get(key) == Some(value);
    template.for_each.as_ref().is_some_and(|for_each| for_each.labels.iter().chain(&template.within).all(has))
}

/// Returns the whole pipeline with its variables filled in. Fleet-wide operators are left as they are.
fn filled(
    template: &pb::Pipeline,
    mut value: impl FnMut(&str, Variable) -> Result<String, String>,
    problems: &mut Problems,
) -> pb::Pipeline {
    let mut whole = pb::Pipeline { for_each: None, ..template.clone() };
    let mut visit = |path: &str, text: &mut String| match fill(text, |variable| value(path, variable)) {
        Ok(filled) => *text = filled,
        Err(message) => {
            problems.add(path, message, "use `${site}`, or a label that every one of its sites has")
        }
    };
    whole.allow.iter_mut().enumerate().for_each(|(index, place)| visit(&format!("allow[{index}]"), place));
    whole.placement.iter_mut().for_each(|(name, node)| visit(&format!("placement.{name}"), node));
    if let Some(engine) = &mut whole.engine {
        visit("engine.pin", &mut engine.pin);
        each_in_config("engine", &mut engine.config, &mut visit);
    }
    for (index, operator) in whole.operators.iter_mut().enumerate() {
        if !std::mem::take(&mut operator.fleet_wide) {
            each_string(&format!("operators[{index}]"), operator, &mut visit);
        }
    }
    whole
}

/// Keeps the operators of `whole` that belong to the site, or the fleet-wide ones if `site` is empty.
fn cut(template: &pb::Pipeline, mut whole: pb::Pipeline, site: &str) -> pb::Pipeline {
    let own = template.operators.iter().filter(|operator| operator.fleet_wide == site.is_empty());
    let own: BTreeSet<&String> = own.map(|operator| &operator.name).collect();
    whole.operators.retain(|operator| own.contains(&operator.name));
    whole.placement.retain(|name, _| own.contains(name) || template.engine.is_some());
    let crossings =
        whole.streams.extract_if(.., |stream| own.contains(&stream.from) != own.contains(&stream.to));
    let part = pb::Part { of: template.name.clone(), site: site.to_owned(), crossings: crossings.collect() };
    whole.streams.retain(|stream| own.contains(&stream.from));
    pb::Pipeline { part: Some(part), for_each: None, rollout: None, ..whole }
}

/// Makes the instance for one site. The paths of its problems refer to the template.
pub fn instance(
    template: &pb::Pipeline,
    site: &str,
    site_labels: &Labels,
    catalog: &dyn Catalog,
) -> Result<pb::Pipeline, Problems> {
    let value = |path: &str, variable: Variable| match variable {
        Variable::Site => Ok(site.to_owned()),
        Variable::Label(key) => match site_labels.get(key) {
            // Such a value would add terms to a selector, or turn a name into one.
            Some(value) if is_place(path) && value.contains([',', '=']) => {
                Err(format!("the label `{key}` of {site} has `,` or `=` in it, and so names no place"))
            }
            Some(value) if value.is_empty() && is_place(path) => {
                Err(format!("the label `{key}` of {site} is empty"))
            }
            Some(value) => Ok(value.clone()),
            None => Err(format!("{site} has no label `{key}`")),
        },
    };
    let mut problems = Problems::default();
    let whole = filled(template, value, &mut problems);
    problems.or(())?;
    validate(&whole, catalog).map_err(|mut problems| {
        problems.0.iter_mut().for_each(|problem| problem.message = format!("at {site}: {}", problem.message));
        problems
    })?;
    Ok(pb::Pipeline { name: instance_name(&template.name, site), ..cut(template, whole, site) })
}

fn is_place(path: &str) -> bool {
    !path.contains(".config.")
        && (path.ends_with(".pin") || path.contains("allow[") || path.starts_with("placement."))
}

/// Returns the fleet-wide part, if there is one. It keeps the entries of `allow` that depend on no site.
pub fn fleet_wide(template: &pb::Pipeline) -> Option<pb::Pipeline> {
    template.operators.iter().find(|operator| operator.fleet_wide)?;
    let mut part = cut(template, template.clone(), "");
    part.allow.retain(|place| !has_variable(place));
    let mut unescape =
        |_: &str, text: &mut String| *text = fill(text, |_| Ok(String::new())).unwrap_or_default();
    part.operators.iter_mut().for_each(|operator| each_string("", operator, &mut unescape));
    Some(part)
}

/// Fills each variable with a stand-in, and lists the paths that got one. Other pipelines stay as they are.
pub fn example(template: &pb::Pipeline) -> (pb::Pipeline, Vec<String>, Problems) {
    example_at(template, &Labels::new())
}

/// Does what [`example`] does, for a site of which these labels are known. Its name is the label `site`.
pub fn example_at(template: &pb::Pipeline, own: &Labels) -> (pb::Pipeline, Vec<String>, Problems) {
    let (mut guessed, mut problems) = (Vec::new(), Problems::default());
    let Some(pb::ForEach { labels }) = &template.for_each else {
        return (template.clone(), guessed, problems);
    };
    let value = |path: &str, variable: Variable| {
        let known = if let Variable::Label(key) = variable {
            own.get(key).or(labels.get(key))
        } else {
            own.get(labels::SITE)
        };
        guessed.extend(known.is_none().then(|| path.to_owned()));
        Ok(known.map_or(EXAMPLE, String::as_str).to_owned())
    };
    (filled(template, value, &mut problems), guessed, problems)
}

/// Checks what a user applies, as far as that can be done without a fleet.
pub fn check(written: &pb::Pipeline, catalog: &dyn Catalog) -> Result<(), Problems> {
    let mut problems = Problems::default();
    if written.part.is_some() {
        problems.add("part", "only the analyzer sets `part`", "apply the pipeline that this was made of");
    }
    if written.replication.is_some() {
        problems.add("replication", "only the analyzer sets `replication`", "apply its `written`");
    }
    if written.steering.is_some() {
        problems.add("steering", "only the analyzer sets `steering`", "apply its `written`");
    }
    if let Some(index) = written.engine.as_ref().and(written.operators.iter().position(|own| own.fleet_wide))
    {
        problems.add(
            format!("operators[{index}].fleet_wide"),
            "each site's engine runs a job of its own",
            "remove it",
        );
    }
    if !pipeline::limits::can_be_read(written, catalog, &mut problems) || !problems.is_empty() {
        return Err(problems);
    }
    let (example, guessed, mut problems) = example(written);
    // Each site's own values are checked when its instance is made.
    let is_sure = |problem: &crate::basics::problem::Problem| {
        let is_guessed = |path: &String| path.starts_with(&problem.path) && problem.path.contains(".config");
        problem.kind == ProblemKind::UnknownKey || !guessed.iter().any(is_guessed)
    };
    let found = validate(&example, catalog).and_then(|shape| {
        let mut found = super::admission::check(written, &shape).err().unwrap_or_default();
        super::fields::check((&example, &guessed), &shape, &Default::default(), &mut found);
        found.or(())
    });
    problems.0.extend(found.err().unwrap_or_default().0.into_iter().filter(is_sure));
    match &written.for_each {
        Some(for_each) => {
            labels::check("for_each", &for_each.labels, &mut problems);
            check_fleet_wide(written, catalog, &mut problems);
        }
        None => {
            for (index, _) in written.operators.iter().enumerate().filter(|(_, operator)| operator.fleet_wide)
            {
                let message = "only a pipeline with `for_each` has fleet-wide operators";
                problems.add(
                    format!("operators[{index}].fleet_wide"),
                    message,
                    "add `for_each`, or remove this",
                );
            }
        }
    }
    problems.or(())
}

fn check_fleet_wide(template: &pb::Pipeline, catalog: &dyn Catalog, problems: &mut Problems) {
    let shared = || template.operators.iter().enumerate().filter(|(_, operator)| operator.fleet_wide);
    let names: BTreeSet<&String> = shared().map(|(_, operator)| &operator.name).collect();
    for (index, pb::Stream { from, to, .. }) in template.streams.iter().enumerate() {
        if names.contains(from) && !names.contains(to) {
            let message = format!("`{from}` is fleet-wide, and so cannot feed the `{to}` of every site");
            problems.add(format!("streams[{index}]"), message, format!("give `{to}` `fleet_wide: true` too"));
        }
    }
    if !names.is_empty() && names.len() == template.operators.len() {
        problems.add(
            "for_each",
            "every operator is fleet-wide, so an instance has none",
            "remove `for_each`",
        );
    }
    let escapes_allow = !template.allow.is_empty() && template.allow.iter().all(|place| has_variable(place));
    for (index, operator) in shared() {
        let (at, name) = (format!("operators[{index}]"), &operator.name);
        let mut refuse = |path: &str, text: &mut String| {
            if has_variable(text) {
                problems.add(
                    path,
                    format!("`{name}` is fleet-wide, and so has no site"),
                    "write the value out",
                );
            }
        };
        each_string(&at, &mut operator.clone(), &mut refuse);
        template
            .placement
            .get(name)
            .cloned()
            .iter_mut()
            .for_each(|node| refuse(&format!("placement.{name}"), node));
        if escapes_allow && operator.pin.is_empty() && operator.allow.is_empty() {
            let message = format!(
                "the pipeline's `allow` depends on the site, so it does not say where `{name}` may run"
            );
            problems.add(&at, message, "give it a `pin` or an `allow` of its own");
        }
        let has_crossing =
            template.streams.iter().any(|stream| stream.to == *name && !names.contains(&stream.from));
        if has_crossing && catalog.settings(operator).is_some_and(|own| !own.takes_instances()) {
            let kind = &operator.kind;
            let fix = "let a fleet-wide `map` take each of those streams, and join the maps";
            problems.add(&at, format!("a `{kind}` cannot take the streams of all instances itself"), fix);
        }
    }
}
