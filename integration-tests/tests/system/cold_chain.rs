//! The cold-chain example, from a real broker to a real database.

use serde_json::{Value, json};

use crate::harness::{Cluster, Postgres, broker::Broker, eventually, free_port, machine, repository, weir};

fn file(name: &str) -> String {
    std::fs::read_to_string(repository().join("examples/cold-chain").join(name)).unwrap()
}

/// Returns the rows of one input of the example's test, as messages.
fn messages(name: &str) -> Vec<String> {
    let text = file(&format!("pipeline.tests/clocks-go-back/{name}.csv"));
    let rows: Vec<Vec<&str>> = text.lines().map(|line| line.split(',').collect()).collect();
    let cell = |text: &&str| text.parse::<f64>().map_or(json!(text), Value::from);
    rows[1..]
        .iter()
        .map(|row| rows[0].iter().copied().zip(row.iter().map(cell)).collect::<Value>().to_string())
        .collect()
}

#[test]
fn its_tests_pass() {
    let answer = weir(&["test", repository().join("examples/cold-chain").to_str().unwrap()]).ok();
    assert_eq!(answer["tests"].as_array().unwrap().len(), 2);
}

#[test]
fn alarms_and_local_days_reach_postgres_and_an_outage_is_no_silence() {
    let _machine = machine();
    let Some((mut broker, postgres)) = Broker::find().zip(Postgres::start(Some(free_port()))) else { return };
    broker.start("");
    postgres.ask(&file("schema.sql")).unwrap();
    let (cluster, peer) = (Cluster::start(), broker.peer("none"));
    let pipeline = file("pipeline.yaml")
        .replace("localhost:1883", &format!("127.0.0.1:{}", broker.port))
        .replace("postgres://weir@localhost:5432/store", &postgres.url());
    cluster.apply(&pipeline).ok();
    cluster.wait_for_problem("cold-chain", None);
    let shows = |query: &str, expected: &str| {
        eventually(&format!("{query} gives {expected}"), || {
            postgres.ask(query).filter(|rows| rows.trim() == expected)
        });
    };
    peer.publish("store/sensors", false, messages("sensors"));
    peer.publish("store/meters", false, messages("meters"));
    shows(
        "SELECT day, hours, kwh, partial FROM energy ORDER BY day",
        "2026-10-24|24|8|t\n2026-10-25|25|100|f",
    );
    let warm = "SELECT sensor, alarm_state, alarm_time AT TIME ZONE 'UTC' FROM alarms WHERE alarm = 'too-warm' ORDER BY 3";
    shows(warm, "freezer-1|raised|2026-10-25 01:02:00\nfreezer-1|cleared|2026-10-25 01:20:00");

    // Nobody waits a quarter of an hour, so the rest has a shorter time.
    cluster.apply(&pipeline.replace("after: 15min", "after: 8s")).ok();
    let silent = "SELECT string_agg(alarm_state, ' ') FROM alarms WHERE alarm = 'silent' AND sensor = 'new'";
    let speak = |broker: &Broker| {
        broker.peer("none").publish("store/sensors", false, [r#"{"sensor":"new","celsius":-20}"#])
    };
    speak(&broker);
    eventually("it has heard", || {
        (cluster.weir(&["state", "cold-chain/silent"]).ok()["keys"] == 3).then_some(())
    });
    broker.kill();
    std::thread::sleep(std::time::Duration::from_secs(12));
    shows(silent, "");
    broker.start("");
    shows(silent, "raised");
    cluster.wait_for_problem("cold-chain", None);
    speak(&broker);
    eventually("it is cleared", || postgres.ask(silent).filter(|states| states.contains("cleared")));
}
