//! An `annotate` whose table is the result of a query. The copy in use lies on disk too, and its hash is the state.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio_postgres::{Client, Statement};
use weir_proto::v1 as pb;
use weir_record::formats::json;
use xxhash_rust::xxh3::xxh3_64;

use super::Lookup;
use crate::{
    api::{
        Build, BuildArgs, BuiltOperator, Condition, Input, Operator, Out,
        background::{Job, JobStatus},
        clock::Nanos,
        host::Host,
        probe::{Failure, Probe, within},
    },
    transforms::annotate::{Annotate, LARGEST_TABLE},
};

const QUERY_SECONDS: u64 = 60;
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(5);
/// A checkpoint may name an earlier copy than the latest.
const COPIES_KEPT: usize = 3;

impl Build for Lookup {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let (host, name) = (args.context.host.clone(), &args.spec.name);
        let source = xxh3_64(format!("{} {}", self.database.shown(), self.query).as_bytes());
        let directory = host.scratch.join(format!("{name}.table")).join(format!("{source:016x}"));
        let (fresh, notice) = (Mutex::default(), JobStatus::new(args.context.wake.clone()));
        let shared = Arc::new(Shared { config: self.clone(), host, directory, fresh, notice });
        let refreshing = shared.clone();
        let job = Job::start(async |stop| _ = stop.run_until_cancelled_owned(refreshing.keep_fresh()).await)?;
        shared.notice.wait_for_first_word();
        Ok(BuiltOperator::operator(Refreshed { shared, table: None, _job: job }))
    }

    fn check_on_node(&self, _: &pb::Operator, host: &Host) -> anyhow::Result<()> {
        self.database.credentials(host).map(drop)
    }

    fn probe(&self, host: &Host, _: bool) -> Option<Probe> {
        let (config, host) = (self.clone(), host.clone());
        Some(Box::pin(async move {
            let asked = async {
                let connection = config.database.connect(&host, false).await?;
                config.prepare(&connection.client).await.map(drop)
            };
            asked
                .await
                .map_err(|failure| failure.context(format!("cannot query {}", config.database.shown())))
        }))
    }
}

impl Lookup {
    /// Begins a transaction that cannot write. Returns the names of the query's columns, and the query as JSON.
    async fn prepare(&self, client: &Client) -> Result<(Vec<String>, Statement), Failure> {
        client
            .batch_execute(&format!("BEGIN READ ONLY; SET LOCAL statement_timeout = '{QUERY_SECONDS}s'"))
            .await?;
        let query = self.query.trim_end_matches(|last: char| last == ';' || last.is_whitespace());
        let names = Vec::from_iter(
            client.prepare(query).await?.columns().iter().map(|column| column.name().to_owned()),
        );
        let key = &self.matching.table_key;
        if !names.iter().any(|name| name.eq_ignore_ascii_case(key)) {
            let fix = "name the one to match with `table_key`";
            return Err(Failure::Refused(anyhow!("the `query` has no column `{key}`; {fix}")));
        }
        if let Some(name) =
            names.iter().enumerate().find_map(|(index, name)| names[..index].contains(name).then_some(name))
        {
            return Err(Failure::Refused(anyhow!(
                "the `query` has two columns `{name}`; rename one with AS"
            )));
        }
        // The query may end in a comment, so the bracket has a line of its own.
        let statement =
            client.prepare(&format!("SELECT row_to_json(found.*)::text FROM ({query}\n) found")).await?;
        // Rights are checked only when a statement is planned.
        client.execute(&format!("EXPLAIN {query}"), &[]).await?;
        Ok((names, statement))
    }

    /// Returns JSON lines, of which the first has null in every column. Equal results give equal text.
    async fn fetch(&self, host: &Host) -> Result<String, Failure> {
        let connection = self.database.connect(host, false).await?;
        let (names, statement) = self.prepare(&connection.client).await?;
        let blank: serde_json::Value = names.into_iter().map(|name| (name, ())).collect();
        let (mut lines, mut bytes) = (vec![blank.to_string()], 0);
        let mut rows = pin!(connection.client.query_raw(&statement, [0; 0]).await?);
        while let Some(row) = rows.try_next().await? {
            let line = row.try_get::<_, &str>(0)?.replace(['\n', '\r'], " ");
            bytes += line.len() as u64;
            if bytes > LARGEST_TABLE {
                return Err(anyhow!("its result is larger than 32 MiB").into());
            }
            lines.push(line);
        }
        lines[1..].sort_unstable();
        Ok(lines.join("\n"))
    }

    fn index(&self, text: &str) -> anyhow::Result<Annotate> {
        let mut table = Annotate::empty(self.matching.clone(), "the result of its query".to_owned());
        for line in text.lines() {
            table.add(&json::parse(line).map_err(anyhow::Error::msg)?)?;
        }
        Ok(table.finish())
    }
}

type Copy = (u64, Annotate);

struct Shared {
    config: Lookup,
    host: Arc<Host>,
    directory: PathBuf,
    /// This copy is on disk, and has yet to take effect.
    fresh: Mutex<Option<Copy>>,
    notice: JobStatus,
}

/// Lists a directory's entries, the latest first.
fn by_age(directory: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|file| file.modified()).ok()));
    paths
}

impl Shared {
    fn path(&self, hash: u64) -> PathBuf {
        self.directory.join(format!("{hash:016x}"))
    }

    fn load(&self, path: &Path) -> Option<Copy> {
        let text = fs::read_to_string(path).ok()?;
        let hash = Some(xxh3_64(text.as_bytes())).filter(|hash| self.path(*hash) == path)?;
        Some((hash, self.config.index(&text).ok()?))
    }

    fn save(&self, hash: u64, text: &str) -> io::Result<()> {
        let (path, all_queries) = (self.path(hash), self.directory.parent().unwrap_or(&self.directory));
        fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(text.as_bytes())?;
        self.host.disk.sync(file.as_file())?;
        file.persist(&path)?;
        [&path, &self.directory, all_queries]
            .into_iter()
            .try_for_each(|name| self.host.disk.sync_name(name))?;
        by_age(&self.directory).iter().skip(COPIES_KEPT).try_for_each(fs::remove_file)?;
        // An update may be undone, so the copies of the query before stay too.
        by_age(all_queries)
            .iter()
            .filter(|own| **own != self.directory)
            .skip(1)
            .try_for_each(fs::remove_dir_all)
    }

    async fn refresh(self: &Arc<Self>, known: Option<u64>) -> anyhow::Result<u64> {
        let text = within(QUERY_SECONDS, self.config.fetch(&self.host)).await.map_err(Failure::into_error)?;
        let (hash, shared) = (xxh3_64(text.as_bytes()), self.clone());
        if known != Some(hash) {
            let table = tokio::task::spawn_blocking(move || {
                let table = shared.config.index(&text)?;
                shared.save(hash, &text).context("its result cannot be saved").map(|()| table)
            });
            *self.fresh.lock() = Some((hash, table.await??));
            (self.notice.wake)();
        }
        Ok(hash)
    }

    async fn keep_fresh(self: Arc<Self>) {
        let (interval, mut known) = (Duration::from_secs_f64(self.config.refresh_seconds), None);
        loop {
            let outcome = self.refresh(known).await;
            match &outcome {
                Ok(_) => self.notice.all_is_well(),
                Err(error) => self
                    .notice
                    .trouble(format!("it cannot query {}: {error:#}", self.config.database.shown())),
            }
            let wait = if outcome.is_ok() { interval } else { interval.min(LONGEST_RETRY_WAIT) };
            known = outcome.ok().or(known);
            tokio::time::sleep(wait).await;
        }
    }
}

struct Refreshed {
    shared: Arc<Shared>,
    table: Option<Copy>,
    _job: Job,
}

impl Refreshed {
    fn take_fresh(&mut self) -> bool {
        let known = self.table.as_ref().map(|(hash, _)| *hash);
        let fresh = self.shared.fresh.lock().take().filter(|(hash, _)| Some(*hash) != known);
        fresh.map(|fresh| self.table = Some(fresh)).is_some()
    }
}

impl Operator for Refreshed {
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        self.table.as_mut().ok_or("it has no table yet")?.1.process(input, out)
    }

    /// Timers wait for room, so the first copy takes effect here.
    fn flush(&mut self, out: &mut Out) -> anyhow::Result<()> {
        if self.table.is_none() && self.take_fresh() {
            out.depends_on_time();
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.table.is_some()
    }

    fn next_timer(&self) -> Option<Nanos> {
        self.shared.fresh.lock().is_some().then_some(0)
    }

    fn on_timer(&mut self, _: Nanos, _: &mut Out) -> bool {
        self.take_fresh()
    }

    fn condition(&self) -> Condition {
        match self.shared.notice.condition() {
            Condition { trouble, .. } if self.table.is_some() && !trouble.is_empty() => Condition {
                warning: format!("it goes on with its last copy, since {trouble}"),
                ..Condition::default()
            },
            condition => condition,
        }
    }

    fn state(&mut self) -> Vec<u8> {
        self.table.iter().flat_map(|(hash, _)| hash.to_le_bytes()).collect()
    }

    fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
        let named = state.try_into().ok().map(|hash| self.shared.path(u64::from_le_bytes(hash)));
        self.table =
            named.into_iter().chain(by_age(&self.shared.directory)).find_map(|path| self.shared.load(&path));
        Ok(())
    }
}
