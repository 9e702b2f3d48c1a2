//! Checks a plan against the scenario's message, with none of the model's code.

use std::collections::{BTreeMap, HashMap};

use weir_proto::v1 as pb;

/// A name, a latency and a bandwidth.
type Hop = (String, f64, f64);

/// By trying every simple path, which only small fleets allow.
fn wan_route(scenario: &pb::Scenario, from: &str, to: &str, visited: &[&str]) -> Option<Vec<Hop>> {
    if from == to {
        return Some(Vec::new());
    }
    let routes = scenario.links.iter().filter_map(|link| {
        let next = &link.between[1 - link.between.iter().position(|site| site == from)?];
        let rest = (!visited.contains(&next.as_str()))
            .then(|| wan_route(scenario, next, to, &[visited, &[from]].concat()))??;
        Some([vec![(format!("{from}>{next}"), link.latency_seconds, link.bandwidth_bps)], rest].concat())
    });
    let latency = |route: &Vec<Hop>| route.iter().map(|hop| hop.1).sum::<f64>();
    routes.min_by(|a, b| latency(a).total_cmp(&latency(b)))
}

fn node<'a>(scenario: &'a pb::Scenario, name: &str) -> &'a pb::Node {
    scenario.nodes.iter().find(|node| node.name == name).unwrap()
}

fn route(scenario: &pb::Scenario, from: &str, to: &str) -> Result<Vec<Hop>, String> {
    if from == to {
        return Ok(Vec::new());
    }
    let access = |name: &str, direction| {
        let lan =
            scenario.sites.iter().find(|site| site.name == node(scenario, name).site).unwrap().lan.unwrap();
        vec![(format!("{name} {direction}"), lan.latency_seconds(), lan.bandwidth_bps())]
    };
    let wan =
        wan_route(scenario, &node(scenario, from).site, &node(scenario, to).site, &[]).ok_or("no route")?;
    Ok([access(from, "up"), wan, access(to, "down")].concat())
}

/// The first broken constraint. Operators must be listed after all that feed them.
pub fn check(scenario: &pb::Scenario, placement: &BTreeMap<String, String>) -> Result<(), String> {
    let require = |holds: bool, what: &str| if holds { Ok(()) } else { Err(what.to_owned()) };
    let limit = scenario.max_utilisation.unwrap_or(0.9);
    let (mut flows, mut outputs) = (HashMap::new(), HashMap::<&str, (f64, f64)>::new());
    let (mut busy, mut memory, mut load) = (HashMap::new(), HashMap::new(), HashMap::new());
    let inputs =
        |name: &'_ String| scenario.streams.iter().filter(|stream| stream.to == *name).collect::<Vec<_>>();
    for operator in &scenario.operators {
        let host = node(scenario, placement.get(&operator.name).ok_or("not deployed")?);
        let (mut rate, mut traffic) = (operator.rate(), operator.rate() * operator.event_size_bytes());
        for stream in inputs(&operator.name) {
            let (events, size) = outputs[stream.from.as_str()];
            (rate, traffic) = (rate + events, traffic + events * size);
            for (hop, _, bandwidth) in route(scenario, &placement[&stream.from], &host.name)? {
                *load.entry(hop).or_insert(0.0) += 8.0 * events * size / bandwidth;
            }
        }
        let size = traffic / rate;
        flows.insert(&operator.name, rate);
        outputs.insert(
            &operator.name,
            (rate * operator.selectivity.unwrap_or(1.0), size * operator.size_ratio.unwrap_or(1.0)),
        );
        let bytes = operator.memory_bytes + operator.window * size;
        *memory.entry(&host.name).or_insert(0.0) += bytes;
        *busy.entry(&host.name).or_insert(0.0) += rate * operator.cpu_seconds / host.speed() / host.cores();
        require(rate * operator.cpu_seconds / host.speed() < limit && busy[&host.name] < limit, "cpu")?;
        require(memory[&host.name] <= host.memory_bytes(), "memory")?;
        require(
            if operator.pin.is_empty() { host.schedulable != Some(false) } else { operator.pin == host.name },
            "pin",
        )?;
        require(
            operator.allow.is_empty()
                || operator.allow.contains(&host.site)
                || operator.allow.contains(&host.name),
            "allow",
        )?;
        if let Some(home) = scenario.placement.get(&operator.name) {
            let bytes = if operator.paused_state_bytes.is_some() { operator.memory_bytes } else { bytes };
            let pause: f64 =
                route(scenario, home, &host.name)?.iter().map(|hop| hop.1 + 8.0 * bytes / hop.2).sum();
            require(scenario.pause_budget_seconds.is_none_or(|budget| pause <= budget), "downtime")?;
        }
    }
    require(load.values().all(|load| *load < limit), "bandwidth")?;

    let (shared, mut slowest) = (scenario.queueing() != pb::Queueing::Isolated, HashMap::<&str, f64>::new());
    for operator in &scenario.operators {
        let (host, mut arrival) = (node(scenario, &placement[&operator.name]), 0f64);
        for stream in inputs(&operator.name) {
            let (events, size) = outputs[stream.from.as_str()];
            let time = |(hop, latency, bandwidth): &Hop| {
                let send = 8.0 * size / bandwidth;
                latency + send / (1.0 - if shared { load[hop] } else { events * send })
            };
            arrival = arrival.max(
                slowest[stream.from.as_str()]
                    + route(scenario, &placement[&stream.from], &host.name)?.iter().map(time).sum::<f64>(),
            );
        }
        let service = operator.cpu_seconds / host.speed() / host.cores().min(1.0);
        let done = arrival
            + service
                / (1.0 - (flows[&operator.name] * service).max(if shared { busy[&host.name] } else { 0.0 }));
        require(operator.max_latency_seconds.is_none_or(|ceiling| done <= ceiling), "latency")?;
        slowest.insert(&operator.name, done);
    }
    Ok(())
}
