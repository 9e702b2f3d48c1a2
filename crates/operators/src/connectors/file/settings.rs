//! The settings of a file source.

use std::path::Path;

use weir_model::{
    Problems,
    catalog::{
        Admission, Decoding, FieldUse, Format, Role, Settings,
        formats::decoding,
        settings::{count, flag, number, required_text},
    },
    reader::{Field, Fields},
    units::NUMBER,
};
use weir_proto::v1 as pb;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileSource {
    pub path: String,
    pub decoding: Decoding,
    /// Without a pace, rows are read as fast as the pipeline takes them.
    pub pace: Option<Pace>,
    pub looped: bool,
    /// If this is set, the source waits for more rows at the end of the file.
    pub follow: bool,
    /// The source reads at most this many rows, over all loops.
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Pace {
    /// The rate is in rows per second.
    Rate(f64),
    Trace {
        file: String,
        /// This many seconds of the trace are played in one second.
        speed: f64,
        /// The trace's highest load is scaled to this rate. Without it, loads are rows per second.
        peak: Option<f64>,
    },
}

impl FileSource {
    /// Returns the directory and the pattern for file names, if the path has a wildcard.
    pub fn pattern(&self) -> Option<(&Path, glob::Pattern)> {
        let path = Some(Path::new(&self.path)).filter(|_| self.path.contains(['*', '?']))?;
        // Only `*` and `?` are special.
        let name = path.file_name()?.to_str()?.replace('[', "[[]").replace("**", "*");
        Some((path.parent()?, glob::Pattern::new(&name).ok()?))
    }
}

pub fn file_source(fields: &Fields) -> Option<FileSource> {
    let path = required_text(fields, "path", "in.jsonl");
    let decoding = decoding(fields, Format::of_file(path.as_deref().unwrap_or_default()));
    let rate = fields.get("rate").and_then(|field| match field.quantity(&NUMBER)? {
        rate if (1e-6..=1e9).contains(&rate) => Some(Pace::Rate(rate)),
        rate => {
            field.fail(format!("{rate} is not a rate"), "use rows per second, from 1e-6 to 1e9, or remove it")
        }
    });
    let trace = fields.get("trace").and_then(|field| trace(&field));
    let (looped, follow) = (flag(fields, "loop"), flag(fields, "follow"));
    let limit = fields.get("limit").and_then(count);
    if rate.is_some() {
        fields.refuse("trace", "`rate` and `trace` both set the pace", "scale the trace with its `peak`");
    }
    let pace = rate.or(trace);
    if follow && (looped || pace.is_some()) {
        let fix = "remove `follow`, or else `loop`, `rate` and `trace`";
        fields.refuse("follow", "a file that is followed is read as it grows", fix);
    }
    Some(FileSource { path: path?, decoding, pace, looped, follow, limit })
}

fn trace(field: &Field) -> Option<Pace> {
    field.one_or_mapping(
        |field| Some(Pace::Trace { file: field.text()?, speed: 1.0, peak: None }),
        |fields| {
            let file = required_text(fields, "file", "load.csv");
            let (speed, peak) = (number(fields, "speed", 1e-3..=1e9), number(fields, "peak", 1e-6..=1e9));
            Some(Pace::Trace { file: file?, speed: speed.unwrap_or(1.0), peak })
        },
    )
}

impl Settings for FileSource {
    fn fields(&self) -> FieldUse {
        self.decoding.fields()
    }

    fn decoding(&self) -> Option<&Decoding> {
        Some(&self.decoding)
    }

    fn role(&self) -> Role {
        Role::Source
    }

    fn merges_inputs(&self) -> bool {
        self.pattern().is_some()
    }

    fn path(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        match &self.pace {
            Some(Pace::Trace { file, .. }) => vec![("trace", file)],
            _ => Vec::new(),
        }
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>()
            .is_some_and(|old| (&self.path, self.decoding.format) == (&old.path, old.decoding.format))
    }

    fn validate(&self, at: &str, operator: &pb::Operator, problems: &mut Problems) {
        if operator.rate.is_some() && self.pace.is_none() {
            problems.add(
                format!("{at}.rate"),
                "`rate` here would not pace the source",
                "move it into `config`",
            );
        }
    }

    fn admit(&self, own: &Admission, problems: &mut Problems) {
        let Some((directory, pattern)) = self.pattern() else { return };
        let at = format!("{}.config.path", own.at);
        if directory.to_string_lossy().contains(['*', '?']) {
            problems.add(
                &at,
                "only the file's own name may have `*` and `?`",
                "give each directory a source",
            );
        }
        if self.looped || self.pace.is_some() || self.limit.is_some() {
            let fix = "name one file, or remove `loop`, `rate`, `trace` and `limit`";
            problems.add(&at, "several files are read once, as fast as the pipeline takes them", fix);
        }
        let is_read = |(sink, settings): &&(&pb::Operator, &dyn Settings)| {
            let written = settings.path().filter(|_| settings.role() == Role::Sink);
            let name = written.and_then(|path| Path::new(path).strip_prefix(directory).ok());
            sink.pin == own.operator.pin
                && name.is_some_and(|name| name.iter().count() == 1 && pattern.matches_path(name))
        };
        if let Some((sink, _)) = own.all.iter().find(is_read) {
            let message = format!("`{}` writes such a file, so the pipeline would feed on itself", sink.name);
            problems.add(&at, message, "write to another directory");
        }
    }
}
