//! Leaves out of a snapshot the queued events that the round before has carried already. Queues move on at one end and
//! grow at the other, so what two rounds share is the start of each list.

use weir_proto::v1 as pb;

#[derive(Default)]
struct Lists<'a> {
    events: Vec<&'a mut Vec<pb::Event>>,
    numbers: Vec<&'a mut Vec<u64>>,
}

/// Both ends pair the lists of two snapshots by their places here. If a stream has come or gone in between, the pairs
/// only have less in common.
fn lists(snapshot: &mut pb::OperatorSnapshot) -> Lists<'_> {
    let mut lists = Lists::default();
    for lane in
        snapshot.inputs.values_mut().chain(snapshot.outputs.values_mut()).flat_map(|stream| &mut stream.lanes)
    {
        lists.events.extend([&mut lane.events, &mut lane.spooled]);
        lists.numbers.extend([&mut lane.recent, &mut lane.repeatable]);
    }
    lists
}

fn trim<T>(new: Vec<&mut Vec<T>>, old: Vec<&mut Vec<T>>, is_same: fn(&T, &T) -> bool) -> Vec<pb::Overlap> {
    let overlap = |(new, old): (&mut Vec<T>, &mut Vec<T>)| {
        let start =
            new.first().and_then(|first| old.iter().position(|own| is_same(own, first))).unwrap_or_default();
        let count = new.iter().zip(&old[start..]).take_while(|(new, old)| is_same(new, old)).count();
        new.drain(..count);
        pb::Overlap { start: start as u64, count: count as u64 }
    };
    new.into_iter().zip(old).map(overlap).collect()
}

/// Takes from `new` what `old` has, and says what that was.
pub fn leave_out(new: &mut pb::OperatorSnapshot, old: &mut pb::OperatorSnapshot) -> Vec<pb::Overlap> {
    let (new, old) = (lists(new), lists(old));
    let is_same = |one: &pb::Event, other: &pb::Event| {
        (one.origin, one.offset, one.priority, one.branch, &one.record)
            == (other.origin, other.offset, other.priority, other.branch, &other.record)
    };
    [trim(new.events, old.events, is_same), trim(new.numbers, old.numbers, u64::eq)].concat()
}

fn fill<'a, T>(
    new: Vec<&mut Vec<T>>,
    old: Vec<&mut Vec<T>>,
    overlaps: &mut impl Iterator<Item = &'a pb::Overlap>,
    age: impl Fn(T) -> T,
) -> Option<()> {
    for ((new, old), pb::Overlap { start, count }) in new.into_iter().zip(old).zip(overlaps) {
        let end = start.checked_add(*count).filter(|end| *end <= old.len() as u64)?;
        new.splice(..0, old.drain(*start as usize..end as usize).map(&age));
    }
    Some(())
}

/// Undoes [`leave_out`]. `old` was taken `elapsed_nanos` before `new`. Returns `None` if it is not the right one.
pub fn put_back(
    new: &mut pb::OperatorSnapshot,
    mut old: pb::OperatorSnapshot,
    overlaps: &[pb::Overlap],
    elapsed_nanos: u64,
) -> Option<()> {
    let (new, old, mut overlaps) = (lists(new), lists(&mut old), overlaps.iter());
    let age =
        |event: pb::Event| pb::Event { age_nanos: event.age_nanos.saturating_add(elapsed_nanos), ..event };
    fill(new.events, old.events, &mut overlaps, age)?;
    fill(new.numbers, old.numbers, &mut overlaps, |number| number)?;
    overlaps.all(|overlap| overlap.count == 0).then_some(())
}
