//! Dead letters that an operator is given again. Like other input they are in a checkpoint before they are handled,
//! and their ids stay there until their node has removed them, so that each is handled once.

use std::collections::{HashSet, VecDeque};

use weir_model::{
    catalog::Decoding,
    pipeline::{
        priority,
        replicas::{self, Division},
    },
};
use weir_operators::api::{Cause, clock::Nanos};
use weir_proto::v1::{self as pb, dead_letter::Input};
use weir_record::{
    Record,
    formats::{BadRow, json, message::Message},
};

use super::partition;
use crate::stream::event::Event;

/// Only a redrive that is cut short leaves ids behind.
const MOST_IDS: usize = 50_000;

#[derive(Default)]
pub struct Redriven {
    pub pending: VecDeque<pb::DeadLetter>,
    pub ids: Vec<u64>,
    /// It has been given letters this often, and a safe checkpoint has those of this many times.
    pub given: u64,
    pub safe: u64,
}

pub fn cause_of(letter: &pb::DeadLetter, now: Nanos) -> Cause {
    let millis = letter
        .time
        .map_or(0, |time| time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into()));
    Cause::of_redriven(letter.id, millis, now, priority::rank(letter.priority()))
}

pub fn event_of(letter: &pb::DeadLetter, now: Nanos) -> Result<Event, BadRow> {
    let Cause { origin, offset, born, priority, branch } = cause_of(letter, now);
    let (text, record) = match &letter.input {
        Some(Input::Record(text)) => (text.as_str(), json::parse(text)),
        Some(Input::Text(text)) => (text.as_str(), Err("only a source can read text again".to_owned())),
        None => ("", Err("it is empty".to_owned())),
    };
    let record = record.map_err(|reason| BadRow::new(reason, text.as_bytes()))?;
    Ok(Event { origin, offset, born, priority, branch, record })
}

/// Reads a letter with a source's present settings.
pub fn read(letter: &pb::DeadLetter, decoding: Option<&Decoding>) -> Vec<Result<Record, BadRow>> {
    let (Some(Input::Text(text)), Some(decoding)) = (&letter.input, decoding) else {
        return vec![event_of(letter, 0).map(|event| event.record)];
    };
    let columns = if decoding.columns.is_empty() { &letter.columns } else { &decoding.columns };
    let (decoding, added) =
        (Decoding { columns: columns.clone(), ..decoding.clone() }, json::parse(&letter.added).ok());
    let mut message =
        Message::new(text.clone().into(), &decoding, cause_of(letter, 0).redriven_from(), &mut None);
    let (mut rows, mut records) = (Vec::new(), Vec::new());
    while let Some(row) = message.next(&mut records) {
        let complete = |record: Record| {
            added.iter().fold(record, |record, added| record.with(&added.fields().collect::<Vec<_>>()))
        };
        rows.extend(records.drain(..).map(complete).map(Ok));
        if let Err(mut bad) = row {
            bad.context().added = added.clone();
            rows.push(Err(bad));
        }
    }
    rows
}

impl Redriven {
    pub fn new(snapshot: &mut pb::OperatorSnapshot) -> Redriven {
        let (pending, ids) =
            (std::mem::take(&mut snapshot.to_redrive).into(), std::mem::take(&mut snapshot.redriven));
        Redriven { pending, ids, ..Redriven::default() }
    }

    /// Takes the letters that are new, and whose keys the replica has.
    pub fn accept(
        &mut self,
        pb::Redrive { operator, letters, forget }: pb::Redrive,
        division: Option<&Division>,
    ) {
        let (forget, mut known) =
            (HashSet::<u64>::from_iter(forget), HashSet::<u64>::from_iter(self.ids.iter().copied()));
        self.ids.retain(|id| !forget.contains(id));
        let group = |letter: &pb::DeadLetter| {
            let of_event = |(division, event): (&Division, Event)| {
                partition::group_of(division, &event, &mut Vec::new())
            };
            division.and_then(|division| Some((division, event_of(letter, 0).ok()?))).map_or(0, of_event)
        };
        for letter in letters
            .into_iter()
            .filter(|own| replicas::groups(&operator).contains(&group(own)) && known.insert(own.id))
        {
            self.ids.push(letter.id);
            self.pending.push_back(letter);
        }
        self.ids.drain(..self.ids.len().saturating_sub(MOST_IDS));
        self.given += 1;
    }

    pub fn is_ready(&self) -> bool {
        !self.pending.is_empty() && self.safe == self.given
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty() && self.safe == self.given
    }
}

#[cfg(test)]
mod tests {
    use weir_model::catalog::{Decimal, Format};

    use super::*;

    fn letter(id: u64, input: Input) -> pb::DeadLetter {
        pb::DeadLetter { id, input: Some(input), ..Default::default() }
    }

    #[test]
    fn each_letter_goes_to_one_replica_once_however_often_it_is_offered() {
        let letters: Vec<_> = (0..100)
            .map(|id| letter(id, Input::Record(format!(r#"{{"k":{{"id":{}}}}}"#, id % 10))))
            .collect();
        let division = Division::ByKey(vec!["k.id".into()]);
        let taken = ["n.1of2", "n.2of2"].map(|name| {
            let (mut redriven, request) = (
                Redriven::default(),
                pb::Redrive { operator: name.into(), letters: letters.clone(), forget: vec![] },
            );
            redriven.accept(request.clone(), Some(&division));
            assert!(!redriven.is_ready(), "no checkpoint has them yet");
            let mut snapshot = pb::OperatorSnapshot {
                to_redrive: redriven.pending.into(),
                redriven: redriven.ids,
                ..Default::default()
            };
            let mut restored = Redriven::new(&mut snapshot);
            assert!(restored.is_ready());
            restored.accept(request, Some(&division));
            restored.pending.iter().map(|letter| letter.id % 10).collect::<Vec<_>>()
        });
        assert_eq!(taken[0].len() + taken[1].len(), 100);
        assert!(
            !taken[0].is_empty()
                && !taken[1].is_empty()
                && taken[0].iter().all(|key| !taken[1].contains(key))
        );
    }

    #[test]
    fn a_row_is_read_again_under_its_header_and_with_its_topic() {
        let row = pb::DeadLetter {
            columns: vec!["id".into(), "bar".into()],
            added: r#"{"from":"a/b"}"#.into(),
            ..letter(1, Input::Text("x;1.013".into()))
        };
        let with = |decimal| {
            read(&row, Some(&Decoding { format: Format::Csv, decimal, ..Default::default() })).remove(0)
        };
        assert_eq!(with(Some(Decimal::Point)).unwrap().json(), r#"{"id":"x","bar":1.013,"from":"a/b"}"#);
        let mut again = with(None).unwrap_err();
        assert!(again.context().columns == row.columns && again.context().added.is_some(), "{again:?}");
    }
}
