//! Compares what went into a pipeline with what came out. It shares no code with Weir.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::Value;

/// Rows have a `row` of their own and a `sensor`, and perhaps a `source` and a `priority`. The output adds
/// the running count of the sensor as `n`, and the event's `id`. Each row must be there once.
///
/// Where all rows of a sensor take one path, each has one right count. Where they take several, the
/// order in which they meet is free. Rows of one path stay in order, but with replicas only those of one sensor.
pub fn check(input: &[Value], output: &str, has_replicas: bool) -> Result<(), String> {
    let path = |row: &Value| format!("{}{}", row["source"], row["priority"]);
    let mut sensors: HashMap<&Value, (u64, BTreeSet<String>)> = HashMap::new();
    let mut expected = HashMap::new();
    for row in input {
        let (count, paths) = sensors.entry(&row["sensor"]).or_default();
        *count += 1;
        paths.insert(path(row));
        expected.insert(&row["row"], (row, *count, expected.len()));
    }
    let (mut places, mut ids, mut counts, mut latest) =
        (HashSet::new(), HashSet::new(), HashMap::new(), BTreeMap::new());
    for line in output.split_inclusive('\n') {
        let parsed =
            serde_json::from_str::<serde_json::Map<_, _>>(line).ok().filter(|_| line.ends_with('\n'));
        let mut fields = parsed.ok_or(format!("a torn line: {line}"))?;
        let (n, id) = fields
            .shift_remove("n")
            .zip(fields.shift_remove("id"))
            .ok_or(format!("no count or id: {line}"))?;
        let fields = Value::Object(fields);
        let &(row, count, place) = expected
            .get(&fields["row"])
            .filter(|sent| *sent.0 == fields)
            .ok_or(format!("never sent: {line}"))?;
        if sensors[&row["sensor"]].1.len() == 1 && n != count {
            return Err(format!("its count is not {count}: {line}"));
        }
        counts.entry(&row["sensor"]).or_insert_with(BTreeSet::new).insert(n.as_u64().unwrap_or_default());
        if !places.insert(place) {
            return Err(format!("repeated: {line}"));
        }
        if !ids.insert(id) {
            return Err(format!("an id is not that of one row: {line}"));
        }
        if latest.insert((path(row), has_replicas.then(|| row["sensor"].to_string())), place) > Some(place) {
            return Err(format!("out of order: {line}"));
        }
    }
    if let Some(missing) = (0..input.len()).find(|place| !places.contains(place)) {
        return Err(format!("{} rows are missing, such as {}", input.len() - ids.len(), input[missing]));
    }
    match sensors.iter().find(|(sensor, (count, _))| !counts[**sensor].iter().copied().eq(1..=*count)) {
        Some((sensor, (count, _))) => Err(format!("the counts of {sensor} are not 1 to {count}")),
        None => Ok(()),
    }
}

/// Waits for the last rows, and checks them all.
#[track_caller]
pub fn settle(input: &[Value], output: impl Fn() -> String) {
    settle_with(input, false, output)
}

#[track_caller]
pub fn settle_with(input: &[Value], has_replicas: bool, output: impl Fn() -> String) {
    let mut verdict = Err(String::new());
    for _ in 0..600 {
        verdict = check(input, &output(), has_replicas);
        match &verdict {
            Err(fault) if fault.contains("missing") || fault.contains("torn") => {
                std::thread::sleep(std::time::Duration::from_millis(200))
            }
            _ => break,
        }
    }
    verdict.unwrap()
}

pub fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn it_finds_each_kind_of_fault() {
    let input = parse(
        &[(0, "a"), (1, "a"), (2, "b")]
            .map(|(row, source)| format!(r#"{{"row":{row},"sensor":7,"source":"{source}"}}"#))
            .join("\n"),
    );
    let output = |lines: &[(usize, u8, u8)]| {
        lines
            .iter()
            .map(|(row, n, id)| input[*row].to_string().replace('}', &format!(",\"n\":{n},\"id\":{id}}}\n")))
            .collect::<String>()
    };
    let good = output(&[(0, 1, 0), (2, 2, 2), (1, 3, 1)]);
    assert_eq!(check(&input, &good, false), Ok(()));
    for (output, fault) in [
        (good.trim_end().to_owned(), "torn"),
        (good.replace("\"b\"", "\"c\""), "never sent"),
        (output(&[(0, 1, 0), (2, 2, 2)]), "missing"),
        (output(&[(1, 1, 1), (0, 2, 0), (2, 3, 2)]), "order"),
        (output(&[(0, 1, 0), (1, 2, 1), (2, 4, 2)]), "counts of"),
        (output(&[(0, 1, 0), (0, 1, 0)]), "repeated"),
        (output(&[(0, 1, 0), (1, 2, 0)]), "an id"),
    ] {
        assert!(check(&input, &output, true).unwrap_err().contains(fault), "{fault}");
    }
    assert!(check(&input[..2], &output(&[(0, 2, 0), (1, 1, 1)]), false).unwrap_err().contains("its count"));
}
