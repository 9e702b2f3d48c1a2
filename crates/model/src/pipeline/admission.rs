//! Faults for which a pipeline is refused when it is applied. A pipeline that is already stored with
//! one of them goes on running, so `pipeline::validate`, which agents use too, does not look for them.

use weir_proto::v1 as pb;

use super::{CheckedPipeline, priority::Classifier, template::has_variable};
use crate::{
    basics::problem::Problems,
    catalog::{Admission, Broker},
};

pub fn check(written: &pb::Pipeline, shape: &CheckedPipeline) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let all: Vec<_> = written.operators.iter().zip(shape.configs.iter().map(|config| &**config)).collect();
    for (index, (&(operator, config), classifier)) in all.iter().zip(&shape.classifiers).enumerate() {
        let at = format!("operators[{index}]");
        let own = config.expressions().into_iter().map(|(setting, rule)| (format!("config.{setting}"), rule));
        let priority = match classifier {
            Some(Classifier::Expression(rule)) => Some(("priority".to_owned(), rule)),
            _ => None,
        };
        for (setting, expression) in own.chain(priority) {
            if let Some((name, fix)) = expression.unknown_function() {
                problems.add(format!("{at}.{setting}"), format!("there is no function `{name}`"), fix);
            }
        }
        config.admit(&Admission { at: &at, operator, all: &all }, &mut problems);
    }
    check_client_ids(written, shape, &mut problems);
    problems.or(())
}

fn check_client_ids(written: &pb::Pipeline, shape: &CheckedPipeline, problems: &mut Problems) {
    let clients = written.operators.iter().zip(&shape.configs).enumerate();
    let clients: Vec<(usize, &pb::Operator, &Broker)> =
        clients.filter_map(|(index, (operator, config))| Some((index, operator, config.broker()?))).collect();
    for (place, (index, operator, broker)) in clients.iter().enumerate() {
        let at = format!("operators[{index}].config.client_id");
        let is_twin = |(_, other, theirs): &&(usize, &pb::Operator, &Broker)| {
            broker.shares_session(theirs, operator.pin == other.pin)
        };
        if let Some((_, other, _)) = clients[..place].iter().find(is_twin) {
            let message =
                format!("`{}` has this `client_id` too, so they would evict each other", other.name);
            problems.add(&at, message, "remove it, or give each its own");
        }
        let varies = |key: &str| {
            let value = operator.config.as_ref().and_then(|config| config.fields.get(key)?.kind.as_ref());
            matches!(value, Some(prost_types::value::Kind::StringValue(text)) if has_variable(text))
        };
        let is_stamped = written.for_each.is_some() && !operator.fleet_wide && broker.client_id.is_some();
        if is_stamped && !broker.is_local() && !varies("client_id") && !varies("broker") {
            let message = "every site would have this `client_id`, so they would evict each other";
            problems.add(&at, message, "put ${site} in it, or remove it");
        }
    }
}
